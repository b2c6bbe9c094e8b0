//! What the clients of one session share: its end, and a way to make blocking calls that respects it.

use std::ops::Deref;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::error::KafkaResult;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::failure::{classify, is_unanswered};
use crate::broker::ending::Ending;
use crate::broker::{BrokerError, Removals, Result};
use crate::config::BrokerConfig;

/// Long enough for a cluster to notice a dead node (9 s by default) and elect new leaders.
pub const FAILOVER: Duration = Duration::from_secs(15);

/// The timeout of one blocking request.
pub const ATTEMPT: Duration = Duration::from_secs(2);

const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(50);

pub struct Session {
    pub config: BrokerConfig,
    pub ending: Ending,
    pub removals: Removals,
    /// librdkafka's calls only time out; the reason comes separately.
    trouble: Mutex<Option<(Instant, String)>>,
}

impl Session {
    pub fn new(config: &BrokerConfig) -> Arc<Self> {
        Arc::new(Self {
            config: config.clone(),
            ending: Ending::default(),
            removals: Removals::default(),
            trouble: Mutex::default(),
        })
    }

    pub fn note_trouble(&self, reason: &str) {
        *self.trouble.lock() = Some((Instant::now(), reason.to_owned()));
    }

    /// Runs `work` until it finishes, `patience` runs out or the session ends.
    pub async fn within<T>(
        &self,
        patience: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let limited = async { timeout(patience, work).await.map_err(|_| self.silence())? };
        self.ending.guard(limited).await
    }

    /// Makes a blocking request to do `action`, again and again while a failover may explain its failure.
    pub async fn ask<T: Send + 'static>(
        self: &Arc<Self>,
        action: &str,
        patience: Duration,
        mut request: impl FnMut() -> KafkaResult<T> + Send + 'static,
    ) -> Result<T> {
        let (session, action) = (self.clone(), action.to_owned());
        let give_up = Instant::now() + patience;
        let attempts = move || loop {
            session.ending.check()?;
            let error = match request() {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            match classify(&error, &action) {
                BrokerError::Unavailable(_) if is_unanswered(&error) => {}
                BrokerError::Unavailable(cause) => session.note_trouble(&cause),
                lasting => return Err(lasting),
            }
            thread::sleep(BETWEEN_ATTEMPTS);
            if Instant::now() >= give_up {
                return Err(session.silence());
            }
        };
        self.within(patience, off_runtime(attempts)).await
    }

    fn silence(&self) -> BrokerError {
        BrokerError::unavailable(match &*self.trouble.lock() {
            Some((at, reason)) if at.elapsed() < 2 * FAILOVER => reason,
            _ => "Kafka did not answer in time",
        })
    }
}

/// Runs blocking work on a thread of its own. tokio's pool will not do: the runtime waits for it
/// at exit, and some of librdkafka's calls take no deadline.
pub async fn off_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (done, outcome) = oneshot::channel();
    spawn(move || drop(done.send(work()))).map_err(BrokerError::unavailable)?;
    outcome.await.map_err(BrokerError::unavailable)?
}

fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let builder = thread::Builder::new().name("kafka-call".into());
    builder.spawn(work).map(drop)
}

/// A librdkafka client. Destroying one blocks, so that happens on another thread.
pub struct Handle<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> Handle<T> {
    pub fn new(client: T) -> Arc<Self> {
        Arc::new(Self(Some(client)))
    }
}

impl<T: Send + 'static> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes the client")
    }
}

impl<T: Send + 'static> Drop for Handle<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        spawn(move || drop(client)).ok();
    }
}
