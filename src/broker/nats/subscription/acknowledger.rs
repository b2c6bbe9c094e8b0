//! Acknowledges deliveries, after saving the committed offset that accounts for them.
//!
//! A work queue removes what is acknowledged, and the next leader must not take that for a loss.

use std::collections::BTreeMap;

use async_nats::Subject;
use async_trait::async_trait;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::committed_offset::CommittedOffset;
use super::loss_counter::LossCounter;
use crate::broker::nats::bucket::Bucket;
use crate::broker::nats::consumer::PulledMessage;
use crate::broker::nats::error::rejected;
use crate::broker::nats::provision::ResolvedStream;
use crate::broker::nats::write_queue::with_write_timeout;
use crate::broker::{Acknowledger, DeliveryTag, Offsets, Result};

/// Hears how many messages were removed before they were delivered.
pub type LossListener = Box<dyn Fn(u64) + Send + Sync>;

pub struct NatsAcknowledger {
    bucket: Bucket,
    stream: ResolvedStream,
    window: usize,
    report_lost: LossListener,
    progress: Mutex<AckProgress>,
    /// Locked for the length of a commit.
    saved: tokio::sync::Mutex<CommittedOffset>,
    urgent: Notify,
}

#[derive(Default)]
struct AckProgress {
    /// Ack subjects, by sequence.
    unfinished: BTreeMap<u64, Subject>,
    /// The ack subjects of what has finished since the last commit began.
    finished: Vec<Subject>,
    /// What the committed offset would be if every delivery were finished.
    delivered: CommittedOffset,
    /// Messages that the bridge has deleted itself. The loss counter will find them missing.
    own_deletions: u64,
}

impl NatsAcknowledger {
    pub fn new(
        bucket: Bucket,
        stream: ResolvedStream,
        window: usize,
        committed: CommittedOffset,
        own_deletions: u64,
        report_lost: LossListener,
    ) -> Self {
        let progress =
            AckProgress { delivered: committed, own_deletions, ..AckProgress::default() };
        Self {
            bucket,
            stream,
            window,
            report_lost,
            progress: Mutex::new(progress),
            saved: committed.into(),
            urgent: Notify::new(),
        }
    }

    pub fn deliver(&self, pulled: &PulledMessage) {
        let mut progress = self.progress.lock();
        progress.unfinished.insert(pulled.sequence, pulled.ack_subject.clone());
        let delivered = &mut progress.delivered;
        delivered.sequence = delivered.sequence.max(pulled.sequence.saturating_add(1));
        delivered.time = delivered.time.max(pulled.stored.time.unwrap_or_default());
        self.count_losses(&mut progress, LossCounter::deliver, pulled.sequence);
    }

    /// Notes that the stream holds nothing before `sequence`.
    pub fn skip_to(&self, sequence: u64) {
        self.count_losses(&mut self.progress.lock(), LossCounter::skip_to, sequence);
    }

    fn count_losses(
        &self,
        progress: &mut AckProgress,
        step: fn(&mut LossCounter, u64, bool) -> u64,
        sequence: u64,
    ) {
        let counter = progress.delivered.losses.as_mut();
        let gone = counter.map_or(0, |counter| step(counter, sequence, self.stream.is_shared()));
        if gone > 0 {
            (self.report_lost)(gone.saturating_sub(std::mem::take(&mut progress.own_deletions)));
            self.urgent.notify_one();
        }
    }

    /// Makes the commits that cannot wait for the caller's next one, until `stop` or a failure.
    pub async fn commit_when_urgent(&self, stop: CancellationToken) {
        while stop.run_until_cancelled(self.urgent.notified()).await.is_some() {
            if let Err(cause) = self.commit().await {
                return drop(self.bucket.client.latch.fail(cause));
            }
        }
    }
}

#[async_trait]
impl Acknowledger for NatsAcknowledger {
    fn ack(&self, tag: DeliveryTag) {
        let mut progress = self.progress.lock();
        let subject = progress.unfinished.remove(&tag.0);
        progress.finished.extend(subject);
        // Until the commit, the server counts finished messages against the window too.
        if progress.finished.len() >= self.window.saturating_sub(progress.unfinished.len()) / 2 {
            self.urgent.notify_one();
        }
    }

    async fn commit(&self) -> Result<Offsets> {
        let (client, mut saved) = (&self.bucket.client, self.saved.lock().await);
        client.latch.check()?;
        let (finished, offset) = {
            let mut progress = self.progress.lock();
            let mut offset = progress.delivered;
            offset.sequence = *progress.unfinished.keys().next().unwrap_or(&offset.sequence);
            if let Some(counter) = &mut offset.losses {
                counter.unacked += progress.unfinished.len() as u64;
            }
            (std::mem::take(&mut progress.finished), offset)
        };
        if offset != *saved {
            offset.save(&self.bucket, &self.stream).await?;
            *saved = offset;
        }
        let acks = finished.into_iter().map(|subject| {
            let reply = client.writes.ack(subject);
            async { (reply.await?).map_err(|cause| rejected("an acknowledgement", &cause)) }
        });
        with_write_timeout(try_join_all(acks)).await?;
        Ok(Offsets::single(offset.sequence))
    }
}
