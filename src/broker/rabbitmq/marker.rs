//! The queue that keeps the marker of the last batch of acknowledgements.
//!
//! A transaction is not atomic if the server crashes, and a marker must not outlast acks that were
//! lost. So it is a transient message in a classic queue on the node that takes the acks.

use std::sync::Arc;
use std::time::Duration;

use lapin::options::{
    BasicGetOptions, BasicPublishOptions, QueueDeclareOptions, QueueDeleteOptions,
    QueuePurgeOptions,
};
use lapin::{BasicProperties, Channel};
use serde_json::json;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use super::client::AmqpClient;
use super::declare::{Arguments, QUEUE_TYPE, bind, field_table};
use super::error::if_found;
use super::permissions::may_publish;
use super::topology::Topology;
use super::wire::name;
use crate::broker::{BrokerError, Result};
use crate::model::destination::Destination;

/// The `type` property of a marker. Like a probe it has no content type, so watchers skip it.
const MARKER_TYPE: &str = "relay-bridge-marker";
const TRANSIENT: u8 = 1;
/// A call to a queue whose node has vanished can hang for a minute.
const GIVE_UP_AFTER: Duration = Duration::from_secs(3);

pub struct MarkerQueue {
    client: Arc<AmqpClient>,
    queue: String,
    exchange: String,
    key: String,
    writable: OnceCell<bool>,
}

impl MarkerQueue {
    /// Uses only names that the permissions of every release cover.
    pub fn new(client: &Arc<AmqpClient>, topology: &Topology, commands: &Destination) -> Self {
        let key = topology.qualify("marker", commands);
        Self {
            client: Arc::clone(client),
            queue: format!("{}{key}", topology.temporary_prefix),
            exchange: topology.copies_exchange.clone(),
            key,
            writable: OnceCell::new(),
        }
    }

    /// Leaves the marker in the queue. `None` if there is none, or it cannot be read.
    pub async fn read(&self) -> Option<u64> {
        let read = async {
            // Some failures close the connection, so this has its own.
            let connection = self.client.connect_auxiliary("marker").await?;
            let channel = connection.channel().await?;
            let get = channel.basic_get(name(&self.queue)?, BasicGetOptions::default());
            let got = if_found(get.await)?.flatten();
            // That gives the message back.
            connection.close().await;
            Ok(got)
        };
        let got = self.attempt("read", read).await??.delivery;
        got.properties.kind().as_ref().filter(|kind| kind.as_str() == MARKER_TYPE)?;
        str::from_utf8(&got.data).ok()?.parse().ok()
    }

    /// Whether this session can leave markers. The first call moves the queue to its node.
    pub async fn is_writable(&self) -> bool {
        let move_here = async || {
            self.attempt("deleted", self.delete()).await.is_some()
                && self.attempt("created", self.create()).await.is_some()
        };
        *self.writable.get_or_init(move_here).await
    }

    async fn delete(&self) -> Result<()> {
        let connection = self.client.connect_auxiliary("marker").await?;
        let channel = connection.channel().await?;
        channel.queue_delete(name(&self.queue)?, QueueDeleteOptions::default()).await?;
        connection.close().await;
        Ok(())
    }

    async fn create(&self) -> Result<()> {
        let arguments = [
            (QUEUE_TYPE, json!("classic")),
            ("x-queue-leader-locator", json!("client-local")),
            ("x-max-length", json!(1)),
            // A policy that rejects the publish would fail the transaction.
            ("x-overflow", json!("drop-head")),
        ];
        let arguments = Arguments::from(arguments.map(|(key, value)| (key.to_owned(), value)));
        let (durable, arguments) = (QueueDeclareOptions::durable(), field_table(&arguments, &[]));
        // Behind a load balancer, only this connection is sure to reach the node of the acks.
        let channel = self.client.consuming.channel().await?;
        channel.queue_declare(name(&self.queue)?, durable, arguments).await?;
        bind(&channel, &self.queue, &self.exchange, std::slice::from_ref(&self.key)).await?;
        may_publish(&self.client, &self.exchange, &self.key).await
    }

    /// Adds the marker to the channel's transaction.
    pub async fn publish(&self, channel: &Channel, marker: u64) -> Result<()> {
        let properties =
            BasicProperties::default().with_type(MARKER_TYPE.into()).with_delivery_mode(TRANSIENT);
        let (exchange, key) = (name(&self.exchange)?, name(&self.key)?);
        let (options, body) = (BasicPublishOptions::default(), marker.to_string());
        channel.basic_publish(exchange, key, options, body.as_bytes(), properties).await?;
        Ok(())
    }

    pub async fn withdraw(&self) {
        let purge = async {
            let channel = self.client.publishing.channel().await?;
            Ok(channel.queue_purge(name(&self.queue)?, QueuePurgeOptions::default()).await?)
        };
        self.attempt("emptied", purge).await;
    }

    /// The bridge can work without markers, so a failure is only logged.
    async fn attempt<T>(&self, action: &str, work: impl Future<Output = Result<T>>) -> Option<T> {
        let outcome = timeout(GIVE_UP_AFTER, work).await;
        let outcome = outcome.unwrap_or_else(|_| Err(BrokerError::unavailable("no answer")));
        let warn = |error: &BrokerError| {
            tracing::warn!(
                queue = self.queue,
                %error,
                "the marker's queue could not be {action}, so after a crash a command with no key \
                 and no message_id may be taken for an equal one that was sent"
            );
        };
        outcome.inspect_err(warn).ok()
    }
}
