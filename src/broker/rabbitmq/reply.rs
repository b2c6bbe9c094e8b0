//! Copies of results for senders that wait on a `reply_to` queue.

use std::sync::Arc;

use lapin::Channel;
use lapin::options::BasicPublishOptions;
use tokio::sync::Mutex;

use super::link::Link;
use super::session::Session;
use super::wire;
use crate::broker::{BrokerError, Message, ReplyTo, Result};

/// Anyone who can send a command chooses the address, so replies have a connection of their own,
/// opened at the first one: whatever the server makes of an address, the session goes on.
#[derive(Default)]
pub struct Replier(Mutex<Option<(Arc<Link>, Channel)>>);

impl Replier {
    pub async fn send(&self, session: &Session, to: &ReplyTo, message: &Message) -> Result<()> {
        let illegal = || BrokerError::Refused("the address is no queue name".into());
        let queue = wire::short(&to.address).ok_or_else(illegal)?;
        let mut properties = wire::properties(message, session.limits())?;
        if let Some(id) = to.correlation_id.as_ref().and_then(wire::short) {
            properties = properties.with_correlation_id(id);
        }
        let channel = self.channel(session).await?;
        let options = BasicPublishOptions::default();
        channel
            .basic_publish("".into(), queue, options, &message.body, properties)
            .await?;
        Ok(())
    }

    async fn channel(&self, session: &Session) -> Result<Channel> {
        let mut open = self.0.lock().await;
        let link = match &*open {
            Some((_, channel)) if channel.status().connected() => return Ok(channel.clone()),
            Some((link, _)) if link.connection.status().connected() => Arc::clone(link),
            _ => session.side_link("replies").await?,
        };
        let channel = link.connection.create_channel().await?;
        *open = Some((link, channel.clone()));
        Ok(channel)
    }
}
