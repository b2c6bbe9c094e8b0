//! Reads a stream without consuming it: by sequence, or from its end on.

use std::ops::Range;
use std::time::Duration;

use async_nats::datetime;
use async_nats::jetstream::consumer::{self, AckPolicy, DeliverPolicy};
use async_stream::try_stream;
use futures_util::stream::BoxStream;

use super::api::timestamp;
use super::client::NatsClient;
use super::consumer::{PullConsumer, PulledMessage};
use super::provision::ResolvedStream;
use crate::broker::{BrokerError, Detail, Messages, Result, SeekPosition};

/// The server deletes the consumer of a reader that has been dead or paused for this long.
const INACTIVE_THRESHOLD: Duration = Duration::from_secs(600);

pub type PulledMessages = BoxStream<'static, Result<PulledMessage>>;

async fn ephemeral_consumer(
    client: &NatsClient,
    stream: &ResolvedStream,
    deliver_policy: DeliverPolicy,
    detail: Detail,
) -> Result<PullConsumer> {
    let config = consumer::Config {
        name: Some(format!("relay-bridge-reader-{}", uuid::Uuid::new_v4().simple())),
        filter_subject: stream.filter.clone(),
        deliver_policy,
        headers_only: detail == Detail::Headers,
        ack_policy: AckPolicy::None,
        memory_storage: true,
        num_replicas: 1,
        inactive_threshold: INACTIVE_THRESHOLD,
        ..consumer::Config::default()
    };
    PullConsumer::create(client, stream, config).await
}

fn starting_at(sequence: u64) -> DeliverPolicy {
    let start_sequence = sequence.max(1);
    DeliverPolicy::ByStartSequence { start_sequence }
}

/// The sequence at `position`.
pub async fn seek(
    client: &NatsClient,
    stream: &ResolvedStream,
    position: SeekPosition,
) -> Result<u64> {
    let state = client.api.stream_info(&stream.name).await?.state;
    let end = state.last_sequence.saturating_add(1);
    Ok(match position {
        SeekPosition::End => end,
        SeekPosition::At(time) if time > timestamp(state.last_timestamp) => end,
        SeekPosition::At(time) if time > timestamp(state.first_timestamp) => {
            let start_time =
                datetime::from_nanos(time.as_nanosecond()).map_err(BrokerError::unavailable)?;
            let policy = DeliverPolicy::ByStartTime { start_time };
            let consumer = ephemeral_consumer(client, stream, policy, Detail::Whole).await?;
            consumer.next_sequence.min(end)
        }
        SeekPosition::Start | SeekPosition::At(_) => state.first_sequence.max(1),
    })
}

/// Whether the stream's leader holds a message in `range`.
async fn holds_any(
    client: &NatsClient,
    stream: &ResolvedStream,
    range: &Range<u64>,
) -> Result<bool> {
    if range.is_empty() {
        return Ok(false);
    }
    let first = client.api.first_message(&stream.name, &stream.filter, range.start);
    Ok(first.await?.is_some_and(|first| first.sequence < range.end))
}

/// The consumer may be on a replica that is behind, so only the stream's leader can say that
/// nothing is left in `range`.
pub fn read(
    client: &NatsClient,
    stream: &ResolvedStream,
    mut range: Range<u64>,
    detail: Detail,
) -> PulledMessages {
    let (latch, client, stream) = (&client.latch, client.clone(), stream.clone());
    latch.guard_stream(try_stream! {
        if !holds_any(&client, &stream, &range).await? {
            return;
        }
        let policy = starting_at(range.start);
        let mut consumer = ephemeral_consumer(&client, &stream, policy, detail).await?;
        while consumer.next_sequence < range.end {
            let pulled = consumer.next().await?;
            let caught_up = pulled.as_ref().is_none_or(|pulled| pulled.is_last);
            if let Some(pulled) = pulled.filter(|pulled| range.contains(&pulled.sequence)) {
                range.start = pulled.sequence + 1;
                yield pulled;
            }
            if caught_up && !holds_any(&client, &stream, &range).await? {
                break;
            }
        }
    })
}

/// The messages that exist now.
pub async fn read_all(
    client: &NatsClient,
    stream: &ResolvedStream,
    detail: Detail,
) -> Result<PulledMessages> {
    let end = seek(client, stream, SeekPosition::End).await?;
    Ok(read(client, stream, 0..end, detail))
}

pub async fn watch(client: &NatsClient, stream: &ResolvedStream) -> Result<Messages> {
    let start = seek(client, stream, SeekPosition::End).await?;
    let mut consumer =
        ephemeral_consumer(client, stream, starting_at(start), Detail::Whole).await?;
    Ok(client.latch.guard_stream(try_stream! {
        loop {
            if let Some(pulled) = consumer.next().await?.filter(|pulled| pulled.sequence >= start) {
                yield pulled.stored;
            }
        }
    }))
}
