//! Publishes copies of results to senders that wait on a `reply_to` queue.

use std::sync::Arc;

use lapin::Channel;
use lapin::options::BasicPublishOptions;
use tokio::sync::Mutex;

use super::amqp_connection::AmqpConnection;
use super::client::AmqpClient;
use super::wire;
use crate::broker::{BrokerError, ReplyTo, Result};
use crate::model::message::Message;

/// Anyone who can send a command chooses the address, so replies have a connection of their own,
/// opened at the first one: whatever the server makes of an address, the session goes on.
#[derive(Default)]
pub struct ReplyPublisher(Mutex<Option<(Arc<AmqpConnection>, Channel)>>);

impl ReplyPublisher {
    pub async fn send(&self, client: &AmqpClient, to: &ReplyTo, message: &Message) -> Result<()> {
        let illegal = || BrokerError::Refused("the address is no queue name".into());
        let queue = wire::short_string(&to.address).ok_or_else(illegal)?;
        let mut properties = wire::properties(message, client.size_limits())?;
        if let Some(id) = to.correlation_id.as_ref().and_then(wire::short_string) {
            properties = properties.with_correlation_id(id);
        }
        let channel = self.channel(client).await?;
        let options = BasicPublishOptions::default();
        channel.basic_publish("".into(), queue, options, &message.body, properties).await?;
        Ok(())
    }

    async fn channel(&self, client: &AmqpClient) -> Result<Channel> {
        let mut open = self.0.lock().await;
        let connection = match &*open {
            Some((_, channel)) if channel.status().connected() => return Ok(channel.clone()),
            Some((connection, _)) if connection.inner.status().connected() => {
                Arc::clone(connection)
            }
            _ => client.connect_auxiliary("replies").await?,
        };
        let channel = connection.channel().await?;
        *open = Some((connection, channel.clone()));
        Ok(channel)
    }
}
