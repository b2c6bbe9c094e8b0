//! Consumes commands and the inbox.
//!
//! A consumer would give a new leader the new messages first, and those that the old leader left
//! unfinished only after the ack wait. So each leader replaces the consumer with one that starts
//! at the oldest unfinished message.

mod acknowledger;
mod committed_offset;
mod loss_counter;

use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::consumer::{self, AckPolicy, DeliverPolicy};
use async_nats::jetstream::stream::RetentionPolicy;
use async_stream::try_stream;
use bytes::Bytes;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use self::acknowledger::{LossListener, NatsAcknowledger};
use self::committed_offset::CommittedOffset;
use super::bucket::Bucket;
use super::consumer::PullConsumer;
use super::provision::ResolvedStream;
use super::stream_spec::resource_name;
use super::unreadable_headers;
use crate::broker::{BrokerError, Delivery, DeliveryTag, Result, Subscription};

/// So long that the server never redelivers within a session.
const ACK_WAIT: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);
/// Short, because the reply only serves to count losses, while a delivery may be waiting.
const IDLE_CHECK_TIMEOUT: Duration = Duration::from_millis(500);

pub async fn consume(
    bucket: Bucket,
    stream: ResolvedStream,
    window: usize,
    report_lost: LossListener,
) -> Result<Subscription> {
    if stream.retention == RetentionPolicy::Interest {
        return Err(BrokerError::setup(
            format!("stream {} has interest retention, so a takeover would empty it", stream.name),
            "Create it anew with work-queue retention.",
        ));
    }
    let client = bucket.client.clone();
    let keeps_finished = stream.retention == RetentionPolicy::Limits;
    let name = format!("relay-bridge-{}", resource_name(&stream.subject));
    // A change to any of these, even the description, makes the next leader distrust its count.
    let mut config = consumer::Config {
        name: Some(name.clone()),
        durable_name: Some(name.clone()),
        description: Some("Saves its floor in the bucket before it acknowledges".into()),
        filter_subject: stream.filter.clone(),
        ack_policy: AckPolicy::Explicit,
        ack_wait: ACK_WAIT,
        max_deliver: -1,
        max_ack_pending: i64::try_from(window.max(1)).unwrap_or(i64::MAX),
        ..consumer::Config::default()
    };
    let mut committed = CommittedOffset::load(&bucket, &stream).await?;
    // A consumer with other settings may have acknowledged messages that the loss counter still
    // expects. Creating it again reveals one, and needs no further permission.
    if committed.losses.is_some()
        && !keeps_finished
        && (client.api.create_consumer(&stream.name, &config, true).await?).is_err()
    {
        committed.losses = None;
    }
    client.api.delete_consumer(&stream.name, &name).await?;
    committed.fit_to_stream(&client, &stream).await?;
    committed.save(&bucket, &stream).await?;
    let moved = unreadable_headers::move_to_end(&client, &stream).await?;
    let start_sequence = if keeps_finished { committed.sequence } else { 0 };
    if start_sequence > 0 {
        config.deliver_policy = DeliverPolicy::ByStartSequence { start_sequence };
    }
    let mut consumer = PullConsumer::create(&client, &stream, config).await?;

    let acks =
        NatsAcknowledger::new(bucket, stream.clone(), window, committed, moved.into(), report_lost);
    let acks = Arc::new(acks);
    let (tracker, committer, stop) = (acks.clone(), acks.clone(), CancellationToken::new());
    let stop_committing = stop.clone().drop_guard();
    tokio::spawn(async move { committer.commit_when_urgent(stop).await });
    let deliveries = client.latch.clone().guard_stream(try_stream! {
        let (_stop_committing, mut known_empty) = (stop_committing, false);
        loop {
            let Some(mut pulled) = consumer.next().await? else {
                // If the last messages were removed, no later delivery may come to show it.
                let info = timeout(IDLE_CHECK_TIMEOUT, client.api.stream_info(&stream.name));
                if !known_empty && let Ok(Ok(info)) = info.await {
                    tracker.skip_to(info.state.first_sequence);
                    known_empty = info.state.first_sequence > info.state.last_sequence;
                }
                continue;
            };
            known_empty = false;
            // A replica that is behind starts a consumer earlier than it was told to.
            if pulled.sequence < start_sequence {
                drop(client.writes.ack(pulled.ack_subject));
                continue;
            }
            // A slice would keep the library's whole read buffer for as long as the command waits.
            pulled.stored.message.body = Bytes::copy_from_slice(&pulled.stored.message.body);
            tracker.deliver(&pulled);
            yield Delivery {
                stored: pulled.stored,
                tag: DeliveryTag(pulled.sequence),
                redelivered: true,
            };
        }
    });
    Ok(Subscription { deliveries, acks })
}
