//! Where consuming resumes. It is saved in the bucket, because each leader replaces the consumer.

use async_nats::jetstream::stream::RetentionPolicy;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::loss_counter::LossCounter;
use crate::broker::Result;
use crate::broker::nats::api::timestamp;
use crate::broker::nats::bucket::Bucket;
use crate::broker::nats::client::NatsClient;
use crate::broker::nats::provision::ResolvedStream;
use crate::broker::nats::stream_spec::resource_name;
use crate::util::json;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct CommittedOffset {
    /// Every earlier message is finished.
    pub sequence: u64,
    /// When the newest delivered message was stored.
    pub time: Timestamp,
    #[serde(rename = "tally")]
    pub losses: Option<LossCounter>,
}

impl CommittedOffset {
    fn key(stream: &ResolvedStream) -> String {
        format!("floor.{}", resource_name(&stream.subject))
    }

    pub async fn load(bucket: &Bucket, stream: &ResolvedStream) -> Result<Self> {
        let saved = bucket.get(&Self::key(stream)).await?;
        let saved = saved.and_then(|(_, json)| serde_json::from_slice(&json).ok());
        Ok(saved.unwrap_or_default())
    }

    pub async fn save(&self, bucket: &Bucket, stream: &ResolvedStream) -> Result<()> {
        bucket.put(&Self::key(stream), json::to_bytes(self)).await
    }

    /// Fits a saved offset to the stream as it is now, and starts a loss counter if it has none.
    pub async fn fit_to_stream(
        &mut self,
        client: &NatsClient,
        stream: &ResolvedStream,
    ) -> Result<()> {
        let ResolvedStream { name, filter, .. } = stream;
        let (state, waiting) = client.api.state_and_count(name, filter).await?;
        let end = state.last_sequence.saturating_add(1);
        let fresh_counter = if stream.retention == RetentionPolicy::WorkQueue {
            let oldest = client.api.first_message(name, filter, state.first_sequence).await?;
            self.sequence = oldest.map_or(end, |oldest| oldest.sequence);
            LossCounter { next: end, unacked: waiting }
        } else {
            let new = self.first_unseen(client, stream, end).await?;
            if new < self.sequence {
                tracing::warn!(
                    stream = stream.name,
                    finished_until = self.sequence,
                    resuming_at = new,
                    "a stream has lost its newest messages, or was recreated"
                );
                (self.sequence, self.losses) = (new, None);
            }
            let next = self.sequence.max(state.first_sequence).max(1);
            LossCounter { next, unacked: 0 }
        };
        let counter = self.losses.get_or_insert(fresh_counter);
        counter.next = counter.next.min(end);
        Ok(())
    }

    /// The committed sequence, or that of the first earlier message that is newer than all that were
    /// delivered. Such a message shows that the stream has lost its end, and has reused sequences.
    async fn first_unseen(
        &self,
        client: &NatsClient,
        stream: &ResolvedStream,
        end: u64,
    ) -> Result<u64> {
        let first_from =
            |sequence| client.api.first_message(&stream.name, &stream.filter, sequence);
        let limit = self.sequence.min(end);
        let (mut low, mut high) = (limit.min(1), limit);
        // A binary search, which nearly always ends at its first probe: the last finished message.
        let mut probe = high.saturating_sub(1);
        while low < high {
            match first_from(probe).await? {
                Some(old) if timestamp(old.time) <= self.time => low = old.sequence.max(probe) + 1,
                _ => high = probe,
            }
            probe = low.midpoint(high);
        }
        // The messages just before it may have expired, or belong to other subjects.
        let new = first_from(high).await?;
        Ok(new.map_or(limit, |new| new.sequence.min(limit)))
    }
}
