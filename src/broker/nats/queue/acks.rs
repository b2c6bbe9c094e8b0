//! Acknowledgements. Each is saved in the floor before the server hears of it: a work queue removes
//! what is acknowledged, and the next leader must not take that for a loss.

use std::collections::BTreeMap;

use async_nats::Subject;
use async_trait::async_trait;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::floor::Floor;
use super::tally::Tally;
use crate::broker::nats::api::rejected;
use crate::broker::nats::bucket::Bucket;
use crate::broker::nats::link::in_time;
use crate::broker::nats::pull::Pulled;
use crate::broker::nats::streams::Stream;
use crate::broker::{Acknowledger, DeliveryTag, Destination, Mark, Receipt, Result};

pub struct Acks {
    bucket: Bucket,
    stream: Stream,
    destination: Destination,
    window: usize,
    progress: Mutex<Progress>,
    /// Held for the length of a commit.
    saved: tokio::sync::Mutex<Floor>,
    urgent: Notify,
}

struct Progress {
    unfinished: BTreeMap<u64, Subject>,
    /// Since the last commit began.
    finished: Vec<Subject>,
    /// The floor, were every delivery finished.
    delivered: Floor,
    /// Messages that the bridge has removed itself, and the tally has yet to miss.
    excused: u64,
}

impl Acks {
    pub fn new(
        bucket: Bucket,
        (stream, destination): (Stream, Destination),
        window: usize,
        floor: Floor,
        excused: u64,
    ) -> Self {
        let progress = Progress {
            unfinished: BTreeMap::new(),
            finished: Vec::new(),
            delivered: floor,
            excused,
        };
        Self {
            bucket,
            stream,
            destination,
            window,
            progress: Mutex::new(progress),
            saved: floor.into(),
            urgent: Notify::new(),
        }
    }

    pub fn deliver(&self, pulled: &Pulled) {
        let mut progress = self.progress.lock();
        (progress.unfinished).insert(pulled.sequence, pulled.ack_subject.clone());
        let floor = &mut progress.delivered;
        floor.sequence = floor.sequence.max(pulled.sequence.saturating_add(1));
        floor.time = floor.time.max(pulled.stored.time.unwrap_or_default());
        self.count(&mut progress, Tally::deliver, pulled.sequence);
    }

    /// The stream holds nothing before `sequence`.
    pub fn pass(&self, sequence: u64) {
        self.count(&mut self.progress.lock(), Tally::pass, sequence);
    }

    fn count(&self, progress: &mut Progress, step: fn(&mut Tally, u64, bool) -> u64, at: u64) {
        let tally = progress.delivered.tally.as_mut();
        let gone = tally.map_or(0, |tally| step(tally, at, self.stream.is_shared()));
        if gone > 0 {
            let lost = gone.saturating_sub(std::mem::take(&mut progress.excused));
            self.bucket.link.removals.report(self.destination, lost);
            self.urgent.notify_one();
        }
    }

    /// Commits when that should not wait for the caller, until `stop` or a failure.
    pub async fn commit_when_urgent(&self, stop: CancellationToken) {
        while (stop.run_until_cancelled(self.urgent.notified()).await).is_some() {
            if let Err(cause) = self.commit().await {
                return drop(self.bucket.link.ending.end(cause));
            }
        }
    }
}

#[async_trait]
impl Acknowledger for Acks {
    fn ack(&self, tag: DeliveryTag, _: Receipt) {
        let mut progress = self.progress.lock();
        let subject = progress.unfinished.remove(&tag.0);
        progress.finished.extend(subject);
        // The server counts both against the window.
        if progress.finished.len() >= (self.window - progress.unfinished.len().min(self.window)) / 2
        {
            self.urgent.notify_one();
        }
    }

    async fn commit(&self) -> Result<Mark> {
        let (link, mut saved) = (&self.bucket.link, self.saved.lock().await);
        link.ending.check()?;
        let (finished, floor) = {
            let mut progress = self.progress.lock();
            let mut floor = progress.delivered;
            floor.sequence = *progress.unfinished.keys().next().unwrap_or(&floor.sequence);
            if let Some(tally) = &mut floor.tally {
                tally.owed += progress.unfinished.len() as u64;
            }
            (std::mem::take(&mut progress.finished), floor)
        };
        if floor != *saved {
            floor.save(&self.bucket, &self.stream).await?;
            *saved = floor;
        }
        let acks = finished.into_iter().map(|subject| {
            let answer = link.write(subject.into_string(), None, "+ACK".into());
            async {
                (answer.await?).map_err(|rejection| rejected("an acknowledgement", &rejection))
            }
        });
        in_time(try_join_all(acks)).await?;
        Ok(Mark::single(floor.sequence))
    }
}
