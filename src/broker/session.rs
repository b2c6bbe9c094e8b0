//! A broker with deadlines, a fence, and a memory of its first failure.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::coop::consume_budget;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::ending::Ending;
use super::{
    Acknowledger, Broker, BrokerError, Delivery, DeliveryTag, Destination, Detail, Mark, Message,
    Messages, Moment, Receipt, Result, Stored,
};

/// The longest that a broker may take to answer before its session counts as dead.
pub const ANSWER_WITHIN: Duration = Duration::from_secs(10);

/// After one failure every call fails, so nothing can overtake a write that ended in doubt.
#[derive(Clone)]
pub struct Session(Arc<Shared>);

struct Shared {
    broker: Arc<dyn Broker>,
    ending: Ending,
    lease_ends: Mutex<Option<Instant>>,
    unsettled_writes: AtomicUsize,
}

impl Session {
    pub fn new(broker: Arc<dyn Broker>) -> Self {
        Self(Arc::new(Shared {
            broker,
            ending: Ending::default(),
            lease_ends: Mutex::new(None),
            unsettled_writes: AtomicUsize::new(0),
        }))
    }

    pub fn broker(&self) -> &dyn Broker {
        &*self.0.broker
    }

    /// From now on the session fails by itself at `instant`, unless this is called again first.
    pub fn hold_until(&self, instant: Instant) {
        *self.0.lease_ends.lock() = Some(instant);
    }

    /// Whether this process may still act. It reads the clock, because after a freeze other work
    /// can run before any timer does.
    pub fn check(&self) -> Result<()> {
        if (self.0.lease_ends.lock()).is_some_and(|end| Instant::now() >= end) {
            self.fail(lease_ran_out());
        }
        self.0.ending.check()
    }

    /// Ends the session. The first cause is the one that is kept.
    pub fn fail(&self, cause: BrokerError) {
        self.0.ending.end(cause);
    }

    /// Resolves with the cause when the session ends.
    pub async fn failed(&self) -> BrokerError {
        tokio::select! {
            biased;
            cause = self.0.ending.ended() => cause,
            cause = self.0.broker.broken() => self.0.ending.end(cause),
        }
    }

    /// Runs one call to the broker, under the fence and the deadline.
    pub async fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.check()?;
        let silence = || BrokerError::unavailable(format!("no answer in {ANSWER_WITHIN:?}"));
        let answer = timeout(ANSWER_WITHIN, call).await;
        self.note(answer.unwrap_or_else(|_| Err(silence())))
    }

    /// Ends the session if `answer` is a failure of more than one message.
    pub fn note<T>(&self, answer: Result<T>) -> Result<T> {
        match &answer {
            Ok(_) | Err(BrokerError::Refused(_)) => {}
            Err(cause) => self.fail(cause.clone()),
        }
        answer
    }

    /// Starts the write at once, so that the order of the calls is the order of the writes.
    pub fn publish(
        &self,
        destination: Destination,
        message: Message,
    ) -> impl Future<Output = Result<Receipt>> + use<> {
        let session = self.clone();
        // Any replica may write to the inbox at any time, so no successor need wait for that.
        let fenced = usize::from(destination != Destination::Inbox);
        let pending = self.check().map(|()| {
            self.0.unsettled_writes.fetch_add(fenced, Ordering::Relaxed);
            self.0.broker.publish(destination, message)
        });
        async move {
            let answer = session.call(pending?).await;
            if matches!(answer, Ok(_) | Err(BrokerError::Refused(_))) {
                session
                    .0
                    .unsettled_writes
                    .fetch_sub(fenced, Ordering::Relaxed);
            }
            answer
        }
    }

    /// Whether the outcome of every write is known, so that a successor need not wait.
    pub fn is_settled(&self) -> bool {
        self.0.unsettled_writes.load(Ordering::Relaxed) == 0
    }

    /// Where `moment` lies in `destination`. Empty on a broker that keeps no log.
    pub async fn mark(&self, destination: Destination, moment: Moment) -> Result<Mark> {
        match self.0.broker.log() {
            Some(log) => self.call(log.mark(destination, moment)).await,
            None => Ok(Mark::default()),
        }
    }

    /// Shows `each` the messages between two marks, and returns how many there were.
    pub async fn read(
        &self,
        destination: Destination,
        (from, until): (&Mark, &Mark),
        detail: Detail,
        mut each: impl FnMut(Stored),
    ) -> Result<u64> {
        let Some(log) = self.0.broker.log().filter(|_| !from.reaches(until)) else {
            return Ok(0);
        };
        let mut messages = self
            .call(log.read(destination, from, until, detail))
            .await?;
        let mut count = 0;
        while let Some(stored) = self
            .call(async { messages.next().await.transpose() })
            .await?
        {
            each(stored);
            count += 1;
            // The lease is renewed on this thread too.
            consume_budget().await;
        }
        Ok(count)
    }

    /// The next message of a watch, or why there will be none. Cancel-safe.
    pub async fn next_of(&self, watched: &mut Messages) -> Result<Stored> {
        tokio::select! {
            biased;
            next = watched.next() => next.unwrap_or_else(subscription_ended),
            cause = self.failed() => Err(cause),
        }
    }

    pub async fn consume(
        &self,
        destination: Destination,
        window: usize,
    ) -> Result<(Deliveries, Commits)> {
        let subscription = self
            .call(self.0.broker.consume(destination, window))
            .await?;
        let commits = Commits {
            session: self.clone(),
            acks: subscription.acks,
            acked: Notify::new(),
        };
        Ok((Deliveries(subscription.deliveries), commits))
    }
}

pub fn lease_ran_out() -> BrokerError {
    BrokerError::unavailable("the lease could not be renewed in time")
}

fn subscription_ended<T>() -> Result<T> {
    Err(BrokerError::unavailable("the subscription has ended"))
}

pub struct Deliveries(BoxStream<'static, Result<Delivery>>);

impl Deliveries {
    /// Cancel-safe.
    pub async fn next(&mut self) -> Result<Delivery> {
        self.0.next().await.unwrap_or_else(subscription_ended)
    }
}

/// A subscription's acknowledgements, confirmed in batches.
pub struct Commits {
    session: Session,
    acks: Arc<dyn Acknowledger>,
    acked: Notify,
}

impl Commits {
    const GATHER_FOR: Duration = Duration::from_millis(50);
    /// Kafka forgets offsets that nobody commits.
    const WHEN_IDLE: Duration = Duration::from_secs(120);

    pub fn ack(&self, tag: DeliveryTag, receipt: Receipt) {
        self.acks.ack(tag, receipt);
        self.acked.notify_one();
    }

    /// Waits until a commit is worth making, or returns false at `stop`.
    pub async fn due(&self, stop: &CancellationToken) -> bool {
        let due = async {
            timeout(Self::WHEN_IDLE, self.acked.notified()).await.ok();
            sleep(Self::GATHER_FOR).await;
        };
        stop.run_until_cancelled(due).await.is_some()
    }

    pub async fn commit(&self) -> Result<Mark> {
        self.session.call(self.acks.commit()).await
    }
}
