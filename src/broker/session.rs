//! One use of a broker, from connecting until the first failure. Calls made through it get a
//! deadline, and are refused once the lease runs out.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::task::coop::consume_budget;
use tokio::time::{Instant, timeout};

use super::blobs::BlobStorage;
use super::connection::{Broker, Connector};
use super::consume::Consumer;
use super::dead_letters::DeadLetterStore;
use super::error::{BrokerError, Result};
use super::failure_latch::FailureLatch;
use super::lease::Election;
use super::log::{Detail, Observer, SeekPosition};
use super::offsets::Offsets;
use super::publish::Publisher;
use super::receipt::Receipt;
use super::state::StateStore;
use super::stored_message::{Messages, Stored};
use crate::model::destination::{Destination, DestinationKind};
use crate::model::message::Message;
use crate::util::problem::Problem;

/// The longest that a broker may take to answer before its session counts as dead.
const ANSWER_WITHIN: Duration = Duration::from_secs(10);

/// After one failure every call fails, so nothing can overtake a write that ended in doubt.
#[derive(Clone)]
pub struct Session(Arc<Shared>);

struct Shared {
    broker: Arc<dyn Broker>,
    latch: FailureLatch,
    lease_ends: Mutex<Option<Instant>>,
    unsettled_writes: AtomicUsize,
}

impl Session {
    /// Connects and prepares `destinations`. Also returns the settings that break a guarantee.
    pub async fn open(
        connector: &dyn Connector,
        destinations: &[Destination],
    ) -> Result<(Self, Vec<Problem>)> {
        let connection = connector.connect().await?;
        let prepared = with_deadline(connection.prepare(destinations)).await?;
        Ok((Self::new(prepared.broker), prepared.warnings))
    }

    pub fn new(broker: Arc<dyn Broker>) -> Self {
        Self(Arc::new(Shared {
            broker,
            latch: FailureLatch::default(),
            lease_ends: Mutex::new(None),
            unsettled_writes: AtomicUsize::new(0),
        }))
    }

    pub fn publisher(&self) -> &dyn Publisher {
        &*self.0.broker
    }

    pub fn consumer(&self) -> &dyn Consumer {
        &*self.0.broker
    }

    pub fn observer(&self) -> &dyn Observer {
        &*self.0.broker
    }

    pub fn dead_letters(&self) -> &dyn DeadLetterStore {
        &*self.0.broker
    }

    pub fn blob_storage(&self) -> &dyn BlobStorage {
        &*self.0.broker
    }

    pub fn election(&self) -> &dyn Election {
        &*self.0.broker
    }

    pub fn state_store(&self) -> &dyn StateStore {
        &*self.0.broker
    }

    /// Whether the broker keeps what has been consumed, so that it can be read back.
    pub fn has_log(&self) -> bool {
        self.0.broker.log().is_some()
    }

    /// Whether the session was opened with this destination.
    pub fn serves(&self, destination: &Destination) -> bool {
        self.0.broker.size_limit(destination).is_ok()
    }

    /// From now on the session fails by itself at `instant`, unless this is called again first.
    pub fn set_lease_end(&self, instant: Instant) {
        *self.0.lease_ends.lock() = Some(instant);
    }

    /// Whether this process may still act. It reads the clock, because after a freeze other work
    /// can run before any timer does.
    pub fn check(&self) -> Result<()> {
        if self.0.lease_ends.lock().is_some_and(|end| Instant::now() >= end) {
            self.fail(lease_ran_out());
        }
        self.0.latch.check()
    }

    /// Ends the session. The first cause is the one that is kept.
    pub fn fail(&self, cause: BrokerError) {
        self.0.latch.fail(cause);
    }

    /// Resolves with the cause when the session ends.
    pub async fn failed(&self) -> BrokerError {
        tokio::select! {
            biased;
            cause = self.0.latch.failed() => cause,
            cause = self.0.broker.failed() => self.0.latch.fail(cause),
        }
    }

    /// Ends the session and closes its connection.
    pub async fn close(&self) {
        self.0.latch.close();
        self.0.broker.close().await;
    }

    /// Runs one call to the broker, unless the session has ended. A failure ends the session.
    pub async fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.check()?;
        self.fail_on_error(with_deadline(call).await)
    }

    /// Ends the session on any error but the refusal of one message.
    pub fn fail_on_error<T>(&self, answer: Result<T>) -> Result<T> {
        match &answer {
            Ok(_) | Err(BrokerError::Refused(_)) => {}
            Err(cause) => self.fail(cause.clone()),
        }
        answer
    }

    /// Starts the write at once, so that the order of the calls is the order of the writes.
    pub fn publish(
        &self,
        destination: &Destination,
        message: Message,
    ) -> impl Future<Output = Result<Receipt>> + use<> {
        let session = self.clone();
        // Any replica may write to the inbox at any time, so no successor need wait for that.
        let counted = usize::from(destination.kind() != DestinationKind::Inbox);
        let pending = self.check().map(|()| {
            self.0.unsettled_writes.fetch_add(counted, Ordering::Relaxed);
            self.0.broker.publish(destination, message)
        });
        async move {
            let answer = session.call(pending?).await;
            if matches!(answer, Ok(_) | Err(BrokerError::Refused(_))) {
                session.0.unsettled_writes.fetch_sub(counted, Ordering::Relaxed);
            }
            answer
        }
    }

    /// Whether the outcome of every write is known, so that a successor need not wait.
    pub fn is_settled(&self) -> bool {
        self.0.unsettled_writes.load(Ordering::Relaxed) == 0
    }

    /// The offsets of `position` in `destination`. Empty on a broker that keeps no log.
    pub async fn offsets(
        &self,
        destination: &Destination,
        position: SeekPosition,
    ) -> Result<Offsets> {
        match self.0.broker.log() {
            Some(log) => self.call(log.offsets(destination, position)).await,
            None => Ok(Offsets::default()),
        }
    }

    /// Calls `each` with the messages in a range of offsets, and returns how many there were.
    pub async fn read(
        &self,
        destination: &Destination,
        (from, until): (&Offsets, &Offsets),
        detail: Detail,
        mut each: impl FnMut(Stored),
    ) -> Result<u64> {
        let Some(log) = self.0.broker.log().filter(|_| !from.reaches(until)) else {
            return Ok(0);
        };
        let mut messages = self.call(log.read(destination, from, until, detail)).await?;
        let mut count = 0;
        while let Some(stored) = self.call(async { messages.next().await.transpose() }).await? {
            each(stored);
            count += 1;
            // The lease is renewed on this thread too.
            consume_budget().await;
        }
        Ok(count)
    }

    /// The next message of a watch, or why there will be none. Cancel-safe.
    pub async fn next_watched(&self, watched: &mut Messages) -> Result<Stored> {
        tokio::select! {
            biased;
            next = watched.next() => next.unwrap_or_else(subscription_ended),
            cause = self.failed() => Err(cause),
        }
    }
}

/// Gives a call to the broker its deadline.
pub async fn with_deadline<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = timeout(ANSWER_WITHIN, call).await;
    answer.map_err(|_| BrokerError::unavailable(format!("no answer in {ANSWER_WITHIN:?}")))?
}

pub fn lease_ran_out() -> BrokerError {
    BrokerError::unavailable("the lease could not be renewed in time")
}

pub(super) fn subscription_ended<T>() -> Result<T> {
    Err(BrokerError::unavailable("the subscription has ended"))
}
