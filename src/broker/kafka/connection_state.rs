//! What the clients of one connection share, and how they make librdkafka's blocking calls.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::error::KafkaResult;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::error::{classify, is_unreachable};
use crate::broker::failure_latch::FailureLatch;
use crate::broker::{BrokerError, Result};
use crate::config::BrokerConfig;

/// Long enough for a cluster to notice a dead node (9 s by default) and elect new leaders.
pub const FAILOVER_TIMEOUT: Duration = Duration::from_secs(15);

/// The timeout of one blocking call. It is short because such a call cannot be cancelled.
pub const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);

const RETRY_DELAY: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct KafkaContext {
    pub config: Arc<BrokerConfig>,
    pub latch: FailureLatch,
    /// Explains a timeout: librdkafka reports the cause separately from the call that it delays.
    last_error: Arc<Mutex<Option<(Instant, String)>>>,
}

impl KafkaContext {
    pub fn new(config: &BrokerConfig) -> Self {
        Self {
            config: Arc::new(config.clone()),
            latch: FailureLatch::default(),
            last_error: Arc::default(),
        }
    }

    pub fn record_error(&self, reason: &str) {
        *self.last_error.lock() = Some((Instant::now(), reason.to_owned()));
    }

    /// Runs `work` until it finishes, `limit` has passed or the connection fails.
    pub async fn with_timeout<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let limited = async { timeout(limit, work).await.map_err(|_| self.timeout_error())? };
        self.latch.guard(limited).await
    }

    /// Makes a blocking call, and repeats it for up to `limit` while a failover may explain its
    /// error. `action` names the call in errors.
    pub async fn request<T: Send + 'static>(
        &self,
        action: &str,
        limit: Duration,
        call: impl Fn() -> KafkaResult<T> + Send + Sync + 'static,
    ) -> Result<T> {
        let call = Arc::new(call);
        let attempts = async {
            loop {
                self.latch.check()?;
                let call = call.clone();
                let error = match run_blocking(move || call()).await? {
                    Ok(answer) => return Ok(answer),
                    Err(error) => error,
                };
                match classify(&error, action) {
                    BrokerError::Unavailable(_) if is_unreachable(&error) => {}
                    BrokerError::Unavailable(cause) => self.record_error(&cause),
                    lasting => return Err(lasting),
                }
                sleep(RETRY_DELAY).await;
            }
        };
        self.with_timeout(limit, attempts).await
    }

    fn timeout_error(&self) -> BrokerError {
        BrokerError::unavailable(match &*self.last_error.lock() {
            Some((at, reason)) if at.elapsed() < 2 * FAILOVER_TIMEOUT => reason,
            _ => "Kafka did not answer in time",
        })
    }
}

pub async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    spawn_blocking(work).await.map_err(BrokerError::unavailable)
}
