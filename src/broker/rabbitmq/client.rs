//! A session's connections to one server, and the latch that stops all work on them.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{Stream, StreamExt};
use lapin::Event;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::amqp_connection::AmqpConnection;
use super::error::named_size_limit;
use super::wire::SizeLimits;
use crate::broker::failure_latch::FailureLatch;
use crate::broker::{BrokerError, Result};
use crate::config::BrokerConfig;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// RabbitMQ 4's default `max_message_size`.
const ASSUMED_SIZE_LIMIT: usize = 16 * 1024 * 1024;

/// Smaller limits, by `broker.url`'s servers. A server tells its limit only by closing a channel,
/// which ends the session, so this has to outlive sessions.
static LEARNT_SIZE_LIMITS: Mutex<BTreeMap<Vec<String>, usize>> = Mutex::new(BTreeMap::new());

pub struct AmqpClient {
    pub config: BrokerConfig,
    /// During a resource alarm the server stops reading from this one, so consumers have their own.
    pub publishing: Arc<AmqpConnection>,
    pub consuming: Arc<AmqpConnection>,
    pub latch: FailureLatch,
    server: String,
    auxiliary: Mutex<Vec<Weak<AmqpConnection>>>,
}

impl AmqpClient {
    /// Tries the servers in turn.
    pub async fn connect(config: &BrokerConfig) -> Result<Arc<Self>> {
        let time_each = CONNECT_TIMEOUT.div_f64(config.servers.len().max(1) as f64);
        let mut outages = Vec::new();
        let mut refusal = None;
        for server in &config.servers {
            match timeout(time_each, Self::connect_to(config, server)).await {
                Ok(Ok(client)) => return Ok(client),
                Ok(Err(BrokerError::Unavailable(why))) => outages.push(format!("{server}: {why}")),
                Ok(Err(error)) => refusal = Some(error),
                Err(_) => outages.push(format!("{server}: no answer")),
            }
        }
        Err(refusal.unwrap_or_else(|| BrokerError::unavailable(outages.join("; "))))
    }

    async fn connect_to(config: &BrokerConfig, server: &str) -> Result<Arc<Self>> {
        let open = |purpose| AmqpConnection::open(config, server, purpose);
        let client = Arc::new(Self {
            config: config.clone(),
            publishing: Arc::new(open("publishing").await?),
            consuming: Arc::new(open("consuming").await?),
            latch: FailureLatch::default(),
            server: server.to_owned(),
            auxiliary: Mutex::default(),
        });
        for connection in [&client.publishing, &client.consuming] {
            client.latch.spawn(first_fatal_event(connection.inner.events_listener()));
        }
        Ok(client)
    }

    /// A further connection to the same server. Its failure does not end the session.
    pub async fn connect_auxiliary(&self, purpose: &str) -> Result<Arc<AmqpConnection>> {
        let opening = AmqpConnection::open(&self.config, &self.server, purpose);
        let opened = timeout(CONNECT_TIMEOUT, opening).await;
        let connection = Arc::new(opened.map_err(|_| BrokerError::unavailable("no answer"))??);
        let mut auxiliary = self.auxiliary.lock();
        auxiliary.retain(|connection| connection.strong_count() > 0);
        auxiliary.push(Arc::downgrade(&connection));
        Ok(connection)
    }

    /// Runs `work`, but not past the end of the session.
    pub async fn run<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        // If the session has failed, its cause says more than the error that `work` ran into.
        let outcome = self.latch.guard(work).await;
        outcome.or_else(|error| self.latch.check().and(Err(error)))
    }

    /// A graceful close would first send the publishes that lapin still holds, so unless `idle`
    /// the publishing connection is aborted.
    pub async fn close(&self, idle: bool) {
        self.latch.close();
        if !idle {
            self.publishing.abort();
        }
        let all = self.connections();
        join_all(all.iter().map(|connection| connection.close())).await;
    }

    pub fn abort(&self) {
        self.latch.close();
        self.connections().iter().for_each(|each| each.abort());
    }

    fn connections(&self) -> Vec<Arc<AmqpConnection>> {
        let auxiliary = self.auxiliary.lock();
        let mut all = Vec::from_iter(auxiliary.iter().filter_map(Weak::upgrade));
        all.extend([self.publishing.clone(), self.consuming.clone()]);
        all
    }

    pub fn size_limits(&self) -> SizeLimits {
        let learnt = LEARNT_SIZE_LIMITS.lock().get(&self.config.servers).copied();
        SizeLimits {
            message: learnt.unwrap_or(ASSUMED_SIZE_LIMIT),
            frame: self.publishing.inner.configuration().frame_max() as usize,
        }
    }

    pub fn learn_size_limit(&self, error: &lapin::Error) {
        if let Some(limit) = named_size_limit(error) {
            let servers = self.config.servers.clone();
            LEARNT_SIZE_LIMITS.lock().insert(servers, limit);
        }
    }
}

async fn first_fatal_event(events: impl Stream<Item = Event>) -> Result<()> {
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
