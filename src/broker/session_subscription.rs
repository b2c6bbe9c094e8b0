//! A subscription within a [`Session`].

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::consume::{Acknowledger, Delivery, DeliveryTag};
use super::error::Result;
use super::offsets::Offsets;
use super::receipt::Settlement;
use super::session::{Session, subscription_ended};
use crate::model::destination::Destination;

/// Up to `window` deliveries may be unacknowledged at once.
pub async fn subscribe(
    session: &Session,
    destination: &Destination,
    window: usize,
) -> Result<(Deliveries, Commits)> {
    let consume = session.consumer().consume(destination, window);
    let subscription = session.call(consume).await?;
    let commits =
        Commits { session: session.clone(), acks: subscription.acks, acked: Notify::new() };
    Ok((Deliveries(subscription.deliveries), commits))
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
    const LINGER: Duration = Duration::from_millis(50);
    /// Kafka forgets offsets that nobody commits.
    const IDLE_COMMIT_EVERY: Duration = Duration::from_secs(120);

    pub fn ack(&self, tag: DeliveryTag, _: Settlement) {
        self.acks.ack(tag);
        self.acked.notify_one();
    }

    /// See [`Acknowledger::ack_with_marker`].
    pub async fn ack_with_marker(
        &self,
        settled: Vec<(DeliveryTag, Settlement)>,
        marker: u64,
    ) -> Result<()> {
        let tags = Vec::from_iter(settled.into_iter().map(|(tag, _)| tag));
        self.session.call(self.acks.ack_with_marker(&tags, marker)).await
    }

    pub async fn last_marker(&self) -> Result<Option<u64>> {
        self.session.call(self.acks.last_marker()).await
    }

    /// Waits until a commit is worth making, or returns false at `stop`.
    pub async fn due(&self, stop: &CancellationToken) -> bool {
        let due = async {
            timeout(Self::IDLE_COMMIT_EVERY, self.acked.notified()).await.ok();
            sleep(Self::LINGER).await;
        };
        stop.run_until_cancelled(due).await.is_some()
    }

    pub async fn commit(&self) -> Result<Offsets> {
        self.session.call(self.acks.commit()).await
    }
}
