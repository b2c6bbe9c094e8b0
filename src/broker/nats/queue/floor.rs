//! Where consuming resumes. It is in the bucket, because a consumer's own record goes with it.

use async_nats::jetstream::stream::RetentionPolicy;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::tally::Tally;
use crate::broker::nats::api::Raw;
use crate::broker::nats::bucket::Bucket;
use crate::broker::nats::link::Link;
use crate::broker::nats::plan::upper_case;
use crate::broker::nats::streams::Stream;
use crate::broker::{BrokerError, Result};

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Floor {
    /// No earlier message is unfinished.
    pub sequence: u64,
    /// Of the newest delivered message.
    pub time: Timestamp,
    pub tally: Option<Tally>,
}

impl Floor {
    fn key(stream: &Stream) -> String {
        format!("floor.{}", upper_case(&stream.subject))
    }

    pub async fn load(bucket: &Bucket, stream: &Stream) -> Result<Self> {
        let saved = bucket.get(&Self::key(stream)).await?;
        let saved = saved.and_then(|(_, json)| serde_json::from_slice(&json).ok());
        Ok(saved.unwrap_or_default())
    }

    pub async fn save(&self, bucket: &Bucket, stream: &Stream) -> Result<()> {
        let json = serde_json::to_vec(self).map_err(BrokerError::unavailable)?;
        bucket.put(&Self::key(stream), json.into()).await
    }

    /// Fits a saved floor to the stream as it is now, and gives it a tally if it has none.
    pub async fn fit(&mut self, link: &Link, stream: &Stream) -> Result<()> {
        let state = link.subject_info(&stream.name, &stream.filter).await?.state;
        let end = state.last_seq.saturating_add(1);
        let afresh = if stream.retention == RetentionPolicy::WorkQueue {
            let oldest = first_from(link, stream, state.first_seq).await?;
            self.sequence = oldest.map_or(end, |oldest| oldest.sequence);
            let owed = state.subjects.values().sum();
            Tally { next: end, owed }
        } else {
            let new = self.first_new(link, stream, end).await?;
            if new < self.sequence {
                tracing::warn!(
                    stream = stream.name,
                    finished_until = self.sequence,
                    resuming_at = new,
                    "a stream has lost its newest messages, or was recreated"
                );
                (self.sequence, self.tally) = (new, None);
            }
            let next = self.sequence.max(state.first_seq).max(1);
            Tally { next, owed: 0 }
        };
        let tally = self.tally.get_or_insert(afresh);
        tally.next = tally.next.min(end);
        Ok(())
    }

    /// The floor, unless a message before it is newer than all that were delivered: the stream has
    /// then lost its end, and has given those sequences out again.
    async fn first_new(&self, link: &Link, stream: &Stream, end: u64) -> Result<u64> {
        let limit = self.sequence.min(end);
        let (mut low, mut high) = (limit.min(1), limit);
        // Nearly always the last finished message settles it.
        let mut probe = high.saturating_sub(1);
        while low < high {
            match first_from(link, stream, probe).await? {
                Some(old) if old.time <= self.time => low = old.sequence.max(probe) + 1,
                _ => high = probe,
            }
            probe = low.midpoint(high);
        }
        // What lies between may have expired, or belong to other subjects.
        let new = first_from(link, stream, high).await?;
        Ok(new.map_or(limit, |new| new.sequence.min(limit)))
    }
}

async fn first_from(link: &Link, stream: &Stream, sequence: u64) -> Result<Option<Raw>> {
    let first = json!({"seq": sequence.max(1), "next_by_subj": stream.filter});
    link.get(&stream.name, first).await
}
