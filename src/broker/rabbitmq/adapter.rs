//! The broker contract, implemented on RabbitMQ.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{self, try_join_all};
use tokio::time::{Instant, timeout};

use super::blob_store::QueueBlobStore;
use super::client::AmqpClient;
use super::dead_letters::RabbitMqBrowser;
use super::declare::queue_status;
use super::lease::StateQueue;
use super::marker::MarkerQueue;
use super::observer::{self, CopyPublisher};
use super::publisher::ExchangePublisher;
use super::reply::ReplyPublisher;
use super::topology::Topology;
use super::{inspect, provision, subscription};
use crate::broker::destination_map::DestinationMap;
use crate::broker::{
    BlobStorage, BlobStore, BrokerError, Browser, Check, Connection, Consumer, DeadLetterStore,
    Election, Lease, Lifecycle, Log, Messages, Observer, Pending, Prepared, Publisher, Receipt,
    ReplyTo, Result, SavedState, StateStore, Subscription, with_deadline,
};
use crate::config::BrokerConfig;
use crate::model::destination::{Destination, DestinationKind};
use crate::model::message::Message;

const REPLY_TIMEOUT: Duration = Duration::from_secs(2);
/// The server reports zero messages for a quorum queue that takes longer than this to answer.
const SERVER_COUNT_TIMEOUT: Duration = Duration::from_millis(250);

pub async fn connect(config: &BrokerConfig) -> Result<Box<dyn Connection>> {
    Ok(Box::new(RabbitMqConnection(AmqpClient::connect(config).await?)))
}

/// Dropping it aborts the client, which background tasks would otherwise keep alive.
struct RabbitMqConnection(Arc<AmqpClient>);

impl Drop for RabbitMqConnection {
    fn drop(&mut self) {
        self.0.abort();
    }
}

#[async_trait]
impl Connection for RabbitMqConnection {
    async fn inspect(&self, destinations: &[Destination]) -> Result<Vec<Check>> {
        let topology = Topology::new(&self.0.config, destinations);
        self.0.run(inspect::inspect(&self.0, &topology)).await
    }

    async fn prepare(self: Box<Self>, destinations: &[Destination]) -> Result<Prepared> {
        let client = &Arc::clone(&self.0);
        let topology = Arc::new(Topology::new(&client.config, destinations));
        let prepared = client.run(async {
            let found = provision::provision(client, &topology).await?;
            let channels = destinations.iter().map(|destination| async {
                let name = destination.name();
                let copies = match destination.kind() {
                    DestinationKind::Events | DestinationKind::Results => {
                        Some(CopyPublisher::open(client, &topology, destination).await?)
                    }
                    _ => None,
                };
                let patterns = found.direct_exchanges.get(name).cloned();
                let channel = DestinationChannel {
                    publisher: ExchangePublisher::open(client, name, patterns, copies).await?,
                    shared_queue: found.shared_queues.contains(name),
                    last_count: AtomicU64::new(0),
                };
                Ok::<_, BrokerError>((destination.clone(), channel))
            });
            let channels = try_join_all(channels).await?;
            let patterns = found.direct_exchanges.get(&client.config.state_name).cloned();
            Ok((channels, StateQueue::open(client, patterns).await?, found))
        });
        let (channels, state, found) = match prepared.await {
            Ok(prepared) => prepared,
            Err(error) => {
                client.close(true).await;
                return Err(error);
            }
        };
        let monitor = provision::monitor_topology;
        client.latch.spawn(monitor(client.clone(), topology.clone(), found.command_exchanges));
        let broker = Arc::new(RabbitMqBroker {
            client: client.clone(),
            topology,
            channels: channels.into_iter().collect(),
            state,
            replies: ReplyPublisher::default(),
            _abort_on_drop: self,
        });
        Ok(Prepared { broker, warnings: found.warnings })
    }
}

struct RabbitMqBroker {
    client: Arc<AmqpClient>,
    topology: Arc<Topology>,
    channels: DestinationMap<DestinationChannel>,
    state: Arc<StateQueue>,
    replies: ReplyPublisher,
    _abort_on_drop: Box<RabbitMqConnection>,
}

struct DestinationChannel {
    publisher: Arc<ExchangePublisher>,
    /// Whether its queue is known to serve several consumers at once.
    shared_queue: bool,
    /// The latest count of its dead letters.
    last_count: AtomicU64,
}

impl RabbitMqBroker {
    /// The counts of the destination's queue, and how long the server took to give them.
    async fn queue_status(&self, destination: &Destination) -> Result<(lapin::Queue, Duration)> {
        self.channels.get(destination)?;
        let status = async {
            // A failure closes the channel, so each call has its own.
            let channel = self.client.consuming.channel().await?;
            let asked = Instant::now();
            Ok((queue_status(&channel, destination.name()).await?, asked.elapsed()))
        };
        self.client.run(status).await
    }
}

#[async_trait]
impl Publisher for RabbitMqBroker {
    fn publish(&self, destination: &Destination, message: Message) -> Pending {
        match self.channels.get(destination) {
            Ok(channel) => channel.publisher.publish(message),
            Err(error) => future::err(error).boxed(),
        }
    }

    fn pipelines_in_order(&self) -> bool {
        false
    }

    fn size_limit(&self, destination: &Destination) -> Result<usize> {
        self.channels.get(destination)?;
        Ok(self.client.size_limits().message)
    }

    fn routes(&self, destination: &Destination, event_type: &str) -> bool {
        self.topology.routes(destination.name(), event_type)
    }

    async fn reply(&self, to: &ReplyTo, message: Message) {
        if self.topology.owns_queue(&to.address) {
            return;
        }
        let send = self.replies.send(&self.client, to, &message);
        if let Ok(Err(error)) = timeout(REPLY_TIMEOUT, self.client.run(send)).await {
            tracing::debug!(%error, "a result was not copied to its sender");
        }
    }
}

#[async_trait]
impl Consumer for RabbitMqBroker {
    async fn consume(&self, destination: &Destination, window: usize) -> Result<Subscription> {
        let shared = self.channels.get(destination)?.shared_queue;
        let markers = (destination.kind() == DestinationKind::Commands)
            .then(|| MarkerQueue::new(&self.client, &self.topology, destination));
        let subscribe =
            subscription::consume(&self.client, destination.name(), shared, markers, window);
        self.client.run(subscribe).await
    }

    async fn count_waiting(&self, destination: &Destination) -> Result<u64> {
        let (status, _) = self.queue_status(destination).await?;
        Ok(status.message_count().into())
    }
}

#[async_trait]
impl Observer for RabbitMqBroker {
    async fn watch(&self, destination: &Destination) -> Result<Messages> {
        self.channels.get(destination)?;
        let watch = observer::watch(&self.client, &self.topology, destination);
        self.client.run(watch).await
    }

    fn log(&self) -> Option<&dyn Log> {
        None
    }
}

#[async_trait]
impl DeadLetterStore for RabbitMqBroker {
    async fn browse_dead_letters(&self, destination: &Destination) -> Result<Box<dyn Browser>> {
        self.channels.get(destination)?;
        let open = RabbitMqBrowser::open(&self.client, &self.topology, destination);
        Ok(Box::new(self.client.run(open).await?))
    }

    async fn count_dead_letters(&self, destination: &Destination) -> Result<u64> {
        let last_count = &self.channels.get(destination)?.last_count;
        let (status, took) = self.queue_status(destination).await?;
        let mut count = u64::from(status.message_count());
        let timed_out = count == 0 && took >= SERVER_COUNT_TIMEOUT;
        // The server does not count what a browser holds.
        if status.consumer_count() > 0 || timed_out {
            count = count.max(last_count.load(Ordering::Relaxed));
        }
        last_count.store(count, Ordering::Relaxed);
        Ok(count)
    }
}

#[async_trait]
impl BlobStorage for RabbitMqBroker {
    async fn open_blobs(&self, destination: &Destination) -> Result<Arc<dyn BlobStore>> {
        let publisher = &self.channels.get(destination)?.publisher;
        let open = QueueBlobStore::open(&self.client, publisher, destination.name());
        Ok(Arc::new(self.client.run(with_deadline(open)).await?))
    }
}

#[async_trait]
impl Election for RabbitMqBroker {
    async fn lease(&self, holder: &str) -> Result<Box<dyn Lease>> {
        Ok(Box::new(self.state.lease(holder)))
    }
}

#[async_trait]
impl StateStore for RabbitMqBroker {
    async fn load_state(&self) -> Result<SavedState> {
        Ok(SavedState { values: self.state.load()?, receipt: Receipt::confirmed() })
    }

    async fn save_state(&self, key: &str, value: Bytes) -> Result<()> {
        self.state.save(key, value).await
    }
}

#[async_trait]
impl Lifecycle for RabbitMqBroker {
    async fn failed(&self) -> BrokerError {
        self.client.latch.failed().await
    }

    async fn close(&self) {
        let idle = self.channels.values().all(|each| each.publisher.is_idle());
        self.client.close(idle && self.state.is_idle()).await;
    }
}
