//! RabbitMQ, over AMQP 0-9-1. `docs/rabbitmq.md` describes what it keeps on the server.

mod browser;
mod exchange;
mod failure;
mod inspect;
mod lease;
mod ledger;
mod link;
mod provision;
mod publisher;
mod reactor;
mod reader;
mod reply;
mod session;
mod settings;
mod sieve;
mod subscription;
mod tags;
mod tenure;
mod topic;
mod topology;
mod watch;
mod wire;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{self, try_join_all};
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout};

use self::browser::DeadLetters;
use self::lease::StateQueue;
use self::provision::Findings;
use self::publisher::Publisher;
use self::reply::Replier;
use self::session::Session;
use self::topology::Topology;
use self::watch::Copier;
use super::{
    Broker, BrokerError, Browser, Check, Destination, Lease, Log, Message, Messages, Pending,
    ReplyTo, Result, Subscription,
};
use crate::config::BrokerConfig;
use crate::problem::Problem;

const REPLY_WITHIN: Duration = Duration::from_secs(2);
/// The server answers zero for a quorum queue that takes longer than this.
const COUNT_PATIENCE: Duration = Duration::from_millis(250);

pub async fn connect(config: &BrokerConfig) -> Result<Arc<dyn Broker>> {
    Ok(Arc::new(RabbitMq {
        session: Session::open(config).await?,
        topology: Arc::new(Topology::of(config)),
        prepared: OnceCell::new(),
        replier: Replier::default(),
        dead_letters: AtomicU64::new(0),
    }))
}

pub fn requirements(config: &BrokerConfig) -> String {
    format!("{:#}\n", Topology::of(config).definitions(config))
}

struct RabbitMq {
    session: Arc<Session>,
    topology: Arc<Topology>,
    prepared: OnceCell<Prepared>,
    replier: Replier,
    /// The latest count.
    dead_letters: AtomicU64,
}

struct Prepared {
    publishers: HashMap<Destination, Arc<Publisher>>,
    state: Arc<StateQueue>,
    shared: HashSet<String>,
}

impl RabbitMq {
    fn prepared(&self) -> Result<&Prepared> {
        let unprepared = || BrokerError::unavailable("the session is not prepared");
        self.prepared.get().ok_or_else(unprepared)
    }

    async fn open_channels(
        &self,
        Findings {
            shared, commands, ..
        }: Findings,
    ) -> Result<Prepared> {
        let Self {
            session, topology, ..
        } = self;
        let publishers = Destination::ALL.map(|destination| self.open_publisher(destination));
        let publishers = try_join_all(publishers).await?;
        session.spawn(provision::patrol(
            Arc::clone(session),
            Arc::clone(topology),
            commands,
        ));
        Ok(Prepared {
            publishers: Destination::ALL.into_iter().zip(publishers).collect(),
            state: StateQueue::open(session).await?,
            shared,
        })
    }

    async fn open_publisher(&self, destination: Destination) -> Result<Arc<Publisher>> {
        let copier = match destination {
            Destination::Events | Destination::Results => {
                Some(Copier::open(&self.session, &self.topology, destination).await?)
            }
            _ => None,
        };
        let exchange = self.session.config.names.of(destination);
        Publisher::open(&self.session, exchange, copier).await
    }
}

#[async_trait]
impl Broker for RabbitMq {
    async fn prepare(&self) -> Result<Vec<Problem>> {
        let prepare = async {
            let mut findings = provision::provision(&self.session, &self.topology).await?;
            let problems = std::mem::take(&mut findings.problems);
            let open = || self.open_channels(findings);
            self.prepared.get_or_try_init(open).await?;
            Ok(problems)
        };
        self.session.run(prepare).await
    }

    async fn inspect(&self) -> Result<Vec<Check>> {
        let inspect = inspect::inspect(&self.session, &self.topology);
        self.session.run(inspect).await
    }

    fn pipelines_in_order(&self) -> bool {
        false
    }

    fn size_limit(&self, _destination: Destination) -> usize {
        self.session.limits().message
    }

    fn publish(&self, destination: Destination, message: Message) -> Pending {
        match self.prepared() {
            Ok(prepared) => prepared.publishers[&destination].publish(message),
            Err(error) => future::err(error).boxed(),
        }
    }

    fn routes(&self, event_type: &str) -> bool {
        self.topology.routes(event_type)
    }

    async fn reply(&self, to: &ReplyTo, message: Message) {
        if self.topology.owns_queue(&to.address) {
            return;
        }
        let send = self
            .session
            .run(self.replier.send(&self.session, to, &message));
        if let Ok(Err(error)) = timeout(REPLY_WITHIN, send).await {
            tracing::debug!(%error, "a result was not copied to its sender");
        }
    }

    async fn consume(&self, destination: Destination, window: usize) -> Result<Subscription> {
        let queue = self.session.config.names.of(destination);
        let shared = self.prepared()?.shared.contains(queue);
        let subscribe = subscription::subscribe(&self.session, queue, shared, window);
        self.session.run(subscribe).await
    }

    async fn count_commands(&self) -> Result<u64> {
        let queue = self.session.config.names.of(Destination::Commands);
        let look = async {
            let channel = self.session.consuming.connection.create_channel().await?;
            Ok(provision::look_at(&channel, queue).await?)
        };
        Ok(self.session.run(look).await?.message_count().into())
    }

    async fn watch(&self, destination: Destination) -> Result<Messages> {
        let watch = watch::watch(&self.session, &self.topology, destination);
        self.session.run(watch).await
    }

    fn log(&self) -> Option<&dyn Log> {
        None
    }

    async fn browse_dead_letters(&self) -> Result<Box<dyn Browser>> {
        let open = DeadLetters::open(&self.session, &self.topology);
        Ok(Box::new(self.session.run(open).await?))
    }

    async fn count_dead_letters(&self) -> Result<u64> {
        let queue = &self.session.config.names.dead_letters;
        let look = async {
            // A failure closes the channel, so each count has its own.
            let channel = self.session.consuming.connection.create_channel().await?;
            Ok((Instant::now(), provision::look_at(&channel, queue).await?))
        };
        let (asked, found) = self.session.run(look).await?;
        let mut count = u64::from(found.message_count());
        let gave_up = count == 0 && asked.elapsed() >= COUNT_PATIENCE;
        // The server does not count what a browser holds.
        if found.consumer_count() > 0 || gave_up {
            count = count.max(self.dead_letters.load(Ordering::Relaxed));
        }
        self.dead_letters.store(count, Ordering::Relaxed);
        Ok(count)
    }

    async fn lease(&self, holder: &str) -> Result<Box<dyn Lease>> {
        Ok(Box::new(self.prepared()?.state.lease(holder)))
    }

    async fn load_state(&self) -> Result<HashMap<String, Bytes>> {
        self.prepared()?.state.load()
    }

    async fn save_state(&self, key: &str, value: Bytes) -> Result<()> {
        self.prepared()?.state.save(key, value).await
    }

    async fn broken(&self) -> BrokerError {
        self.session.ending.ended().await
    }

    async fn close(&self) {
        let idle = self.prepared.get().is_none_or(|prepared| {
            prepared.state.is_idle() && prepared.publishers.values().all(|each| each.is_idle())
        });
        self.session.close(idle).await;
    }
}

impl Drop for RabbitMq {
    fn drop(&mut self) {
        self.session.sever();
    }
}
