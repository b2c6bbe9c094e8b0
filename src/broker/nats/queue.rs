//! Consuming commands and the inbox.
//!
//! A consumer hands a successor the new messages first, and its predecessor's only after the ack
//! wait. So each leader replaces the consumer, and starts the new one at the oldest unfinished.

mod acks;
mod floor;
mod tally;

use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::stream::RetentionPolicy;
use async_stream::try_stream;
use bytes::Bytes;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use self::acks::Acks;
use self::floor::Floor;
use super::api::rejected;
use super::bucket::Bucket;
use super::link::Link;
use super::plan::upper_case;
use super::pull::Pull;
use super::streams::Stream;
use super::unreadable;
use crate::broker::{BrokerError, Delivery, DeliveryTag, Destination, Result, Subscription};

const NEVER: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);
/// For a question whose answer only serves the tally, while a delivery may be waiting.
const BRIEFLY: Duration = Duration::from_millis(500);

pub async fn subscribe(
    bucket: Bucket,
    stream: &Stream,
    destination: Destination,
    window: usize,
) -> Result<Subscription> {
    if stream.retention == RetentionPolicy::Interest {
        return Err(BrokerError::setup(
            format!(
                "stream {} has interest retention, so a takeover would empty it",
                stream.name
            ),
            "Create it anew with work-queue retention.",
        ));
    }
    let (link, stream) = (bucket.link.clone(), stream.clone());
    let keeps_finished = stream.retention == RetentionPolicy::Limits;
    let name = format!("relay-bridge-{}", upper_case(&stream.subject));
    let mut config = json!({
        "durable_name": name,
        "description": "Saves its floor in the bucket before it acknowledges",
        "deliver_policy": "all",
        "ack_policy": "explicit",
        "ack_wait": NEVER.as_nanos(),
        "max_deliver": -1,
        "max_ack_pending": window.max(1),
    });
    let mut floor = Floor::load(&bucket, &stream).await?;
    if floor.tally.is_some()
        && !keeps_finished
        && is_foreign(&link, &stream, &name, &config).await?
    {
        floor.tally = None;
    }
    delete_consumer(&link, &stream, &name).await?;
    floor.fit(&link, &stream).await?;
    floor.save(&bucket, &stream).await?;
    let moved = unreadable::move_aside(&link, &stream).await?;
    let start = if keeps_finished { floor.sequence } else { 0 };
    if start > 0 {
        config["deliver_policy"] = "by_start_sequence".into();
        config["opt_start_seq"] = start.into();
    }
    let mut pull = Pull::create(&link, &stream, &name, config).await?;

    let source = (stream.clone(), destination);
    let acks = Arc::new(Acks::new(bucket, source, window, floor, moved.into()));
    let (tracker, committer, stop) = (acks.clone(), acks.clone(), CancellationToken::new());
    let stop_committing = stop.clone().drop_guard();
    tokio::spawn(async move { committer.commit_when_urgent(stop).await });
    let deliveries = link.ending.clone().guard_stream(try_stream! {
        let (_stop_committing, mut is_settled) = (stop_committing, false);
        loop {
            let Some(mut pulled) = pull.next().await? else {
                // No later delivery may come to show that the last messages are gone.
                if !is_settled
                    && let Ok(Ok(info)) = timeout(BRIEFLY, link.stream_info(&stream.name)).await
                {
                    tracker.pass(info.state.first_seq);
                    is_settled = info.state.first_seq > info.state.last_seq;
                }
                continue;
            };
            is_settled = false;
            // A replica that is behind starts a consumer earlier than it was told to.
            if pulled.sequence < start {
                drop(link.write(pulled.ack_subject.into_string(), None, "+ACK".into()));
                continue;
            }
            // A slice would keep the client's whole read buffer for as long as the command waits.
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

/// Whether the consumer has other settings, and so may have acknowledged what the tally does not
/// know of. Creating it again says so, and takes no further permission.
async fn is_foreign(link: &Link, stream: &Stream, name: &str, config: &Value) -> Result<bool> {
    let mut request = Pull::creation(stream, name, config.clone());
    request["action"] = "create".into();
    let operation = format!("CONSUMER.CREATE.{}.{name}", stream.name);
    let answer = link.try_call::<IgnoredAny>(&operation, request).await?;
    Ok(answer.is_err())
}

async fn delete_consumer(link: &Link, stream: &Stream, name: &str) -> Result<()> {
    let operation = format!("CONSUMER.DELETE.{}.{name}", stream.name);
    match link.try_call::<IgnoredAny>(&operation, json!({})).await? {
        Err(rejection) if rejection.kind() != ErrorCode::CONSUMER_NOT_FOUND => {
            Err(rejected(&operation, &rejection))
        }
        _ => Ok(()),
    }
}
