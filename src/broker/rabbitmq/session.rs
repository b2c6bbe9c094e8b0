//! The connections of one session, and its end, which everything in the session obeys.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{Stream, StreamExt};
use lapin::Event;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::failure::named_size_limit;
use super::link::Link;
use super::wire::Limits;
use crate::broker::ending::Ending;
use crate::broker::{BrokerError, Result};
use crate::config::BrokerConfig;

const CONNECT_WITHIN: Duration = Duration::from_secs(5);

/// RabbitMQ 4's default `max_message_size`.
const ASSUMED_SIZE_LIMIT: usize = 16 * 1024 * 1024;

/// Smaller limits, by `broker.url`'s servers. A server tells its limit only by closing a channel,
/// which ends the session, so this has to outlive sessions.
static LEARNT_SIZE_LIMITS: Mutex<BTreeMap<Vec<String>, usize>> = Mutex::new(BTreeMap::new());

pub struct Session {
    pub config: BrokerConfig,
    /// An alarm stops the server reading from this one, so consumers have their own.
    pub publishing: Link,
    pub consuming: Link,
    pub ending: Ending,
    /// The exchanges that were found to be of type `direct`, each with its queues' patterns.
    pub direct_exchanges: Mutex<BTreeMap<String, Vec<String>>>,
    server: String,
    side_links: Mutex<Vec<Weak<Link>>>,
}

impl Session {
    /// Tries the servers in turn.
    pub async fn open(config: &BrokerConfig) -> Result<Arc<Self>> {
        let share = CONNECT_WITHIN.div_f64(config.servers.len().max(1) as f64);
        let mut outages = Vec::new();
        let mut refusal = None;
        for server in &config.servers {
            match timeout(share, Self::open_at(config, server)).await {
                Ok(Ok(session)) => return Ok(session),
                Ok(Err(BrokerError::Unavailable(why))) => outages.push(format!("{server}: {why}")),
                Ok(Err(error)) => refusal = Some(error),
                Err(_) => outages.push(format!("{server}: no answer")),
            }
        }
        Err(refusal.unwrap_or_else(|| BrokerError::unavailable(outages.join("; "))))
    }

    async fn open_at(config: &BrokerConfig, server: &str) -> Result<Arc<Self>> {
        let session = Arc::new(Self {
            config: config.clone(),
            publishing: Link::open(config, server, "publishing").await?,
            consuming: Link::open(config, server, "consuming").await?,
            ending: Ending::default(),
            direct_exchanges: Mutex::default(),
            server: server.to_owned(),
            side_links: Mutex::default(),
        });
        for link in [&session.publishing, &session.consuming] {
            session.spawn(first_fatal(link.connection.events_listener()));
        }
        Ok(session)
    }

    /// A further connection to the same server. Its failure is not the session's.
    pub async fn side_link(&self, purpose: &str) -> Result<Arc<Link>> {
        let opened = timeout(
            CONNECT_WITHIN,
            Link::open(&self.config, &self.server, purpose),
        )
        .await;
        let link = Arc::new(opened.map_err(|_| BrokerError::unavailable("no answer"))??);
        let mut links = self.side_links.lock();
        links.retain(|link| link.strong_count() > 0);
        links.push(Arc::downgrade(&link));
        Ok(link)
    }

    /// Runs `work`, but not past the end of the session.
    pub async fn run<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        // Where the end made `work` fail, the end's cause says more.
        let outcome = self.ending.guard(work).await;
        outcome.or_else(|error| self.ending.check().and(Err(error)))
    }

    /// Runs `work` in the background. Its failure ends the session.
    pub fn spawn(self: &Arc<Self>, work: impl Future<Output = Result<()>> + Send + 'static) {
        let session = Arc::clone(self);
        tokio::spawn(async move {
            if let Err(cause) = session.run(work).await {
                session.ending.end(cause);
            }
        });
    }

    /// A goodbye would first send the publishes that lapin still holds, so it needs `idle`.
    pub async fn close(&self, idle: bool) {
        self.ending.close();
        if !idle {
            self.publishing.sever();
        }
        let side = self.side_links();
        join_all(self.links(&side).map(Link::close)).await;
    }

    pub fn sever(&self) {
        self.ending.close();
        self.links(&self.side_links()).for_each(Link::sever);
    }

    fn side_links(&self) -> Vec<Arc<Link>> {
        let links = self.side_links.lock();
        links.iter().filter_map(Weak::upgrade).collect()
    }

    fn links<'a>(&'a self, side: &'a [Arc<Link>]) -> impl Iterator<Item = &'a Link> {
        let side = side.iter().map(Arc::as_ref);
        side.chain([&self.publishing, &self.consuming])
    }

    pub fn limits(&self) -> Limits {
        let learnt = LEARNT_SIZE_LIMITS.lock().get(&self.config.servers).copied();
        Limits {
            message: learnt.unwrap_or(ASSUMED_SIZE_LIMIT),
            frame: self.publishing.connection.configuration().frame_max() as usize,
        }
    }

    pub fn learn_from(&self, error: &lapin::Error) {
        if let Some(limit) = named_size_limit(error) {
            let servers = self.config.servers.clone();
            LEARNT_SIZE_LIMITS.lock().insert(servers, limit);
        }
    }
}

async fn first_fatal(events: impl Stream<Item = Event>) -> Result<()> {
    let mut events = pin!(events);
    while let Some(event) = events.next().await {
        match event {
            Event::ConnectionBlocked(alarm) => {
                let cause = format!("RabbitMQ blocks publishers: {alarm}");
                return Err(BrokerError::unavailable(cause));
            }
            // A soft error closes one channel, whose user hears of it and may have expected it.
            Event::Error(error) if !error.is_amqp_soft_error() => return Err(error.into()),
            _ => {}
        }
    }
    Err(BrokerError::unavailable("the connection is closed"))
}
