//! A session's one connection, to whichever server answers first.

use std::time::Duration;

use async_nats::Subscriber;
use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryFutureExt};
use tokio::time::{sleep, timeout};

use super::api::JetStreamApi;
use super::connect::{REQUEST_TIMEOUT, connect_once};
use super::write_queue::WriteQueue;
use crate::broker::failure_latch::FailureLatch;
use crate::broker::{BrokerError, Result};
use crate::config::BrokerConfig;

/// How long one server is tried alone before the next is tried as well.
const CONNECT_STAGGER: Duration = Duration::from_millis(250);

/// The connection closes when `latch` fails, or when the last clone is dropped.
#[derive(Clone)]
pub struct NatsClient {
    pub core: async_nats::Client,
    pub api: JetStreamApi,
    pub writes: WriteQueue,
    pub latch: FailureLatch,
}

impl NatsClient {
    /// Connects to the first server, in a random order, whose JetStream answers.
    pub async fn connect(config: &BrokerConfig) -> Result<Self> {
        let mut servers: Vec<_> = config.servers.iter().collect();
        fastrand::shuffle(&mut servers);
        let mut attempts = FuturesUnordered::new();
        for (turn, server) in (0..).zip(servers) {
            attempts.push(async move {
                let attempt = async {
                    sleep(CONNECT_STAGGER * turn).await;
                    Self::connect_to(config, server).await
                };
                let silent = |_| BrokerError::Unavailable(format!("{server} does not answer"));
                timeout(REQUEST_TIMEOUT, attempt).await.map_err(silent)?
            });
        }
        let mut failure = BrokerError::unavailable("no server is configured");
        while let Some(attempt) = attempts.next().await {
            match attempt {
                Ok(client) => return Ok(client),
                Err(_) if matches!(failure, BrokerError::Setup(_)) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn connect_to(config: &BrokerConfig, server: &str) -> Result<Self> {
        let latch = FailureLatch::default();
        let core = connect_once(config, server, latch.clone()).await?;
        let client = Self {
            api: JetStreamApi::new(core.clone(), latch.clone()),
            writes: WriteQueue::spawn(core.clone(), latch.clone()),
            core,
            latch,
        };
        client.api.ping().await?;
        Ok(client)
    }

    pub async fn subscribe(&self, subject: String) -> Result<Subscriber> {
        let subscribed = self.core.subscribe(subject).map_err(BrokerError::unavailable);
        self.latch.guard(subscribed).await
    }
}
