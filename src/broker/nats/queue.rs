//! Consuming commands and the inbox.
//!
//! A consumer hands a successor the new messages first, and its predecessor's only after the ack
//! wait. So each leader replaces the consumer, and starts the new one at the oldest unfinished.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_nats::Subject;
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::stream::RetentionPolicy;
use async_stream::try_stream;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::api::rejected;
use super::bucket::Bucket;
use super::link::{Answer, Link, in_time};
use super::plan::upper_case;
use super::pull::Pull;
use super::streams::Stream;
use super::unreadable;
use crate::broker::{
    Acknowledger, BrokerError, Delivery, DeliveryTag, Mark, Receipt, Result, Subscription,
};

const NEVER: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

/// Where to resume in a stream that keeps finished messages. It is in the bucket, because the
/// consumer's own record goes with the consumer.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Floor {
    sequence: u64,
    /// Of the newest delivered message. A stream that starts later has been created anew.
    time: Timestamp,
}

pub async fn subscribe(bucket: Bucket, stream: &Stream, window: usize) -> Result<Subscription> {
    let link = bucket.link.clone();
    let name = format!("relay-bridge-{}", upper_case(&stream.subject));
    let floor_key = match stream.retention {
        RetentionPolicy::WorkQueue => None,
        RetentionPolicy::Limits => Some(format!("floor.{}", upper_case(&stream.subject))),
        RetentionPolicy::Interest => {
            return Err(BrokerError::setup(
                format!(
                    "stream {} has interest retention, so a takeover would empty it",
                    stream.name
                ),
                "Create it anew with work-queue retention.",
            ));
        }
    };
    let mut config = json!({
        "durable_name": name,
        "deliver_policy": "all",
        "ack_policy": "explicit",
        "ack_wait": NEVER.as_nanos(),
        "max_deliver": -1,
        "max_ack_pending": window.max(1),
    });
    let mut floor = Floor::default();
    if let Some(key) = &floor_key
        && let Some(saved) = saved_floor(&bucket, key, stream).await?
    {
        floor = saved;
        config["deliver_policy"] = "by_start_sequence".into();
        config["opt_start_seq"] = floor.sequence.max(1).into();
    }
    delete_consumer(&link, stream, &name).await?;
    unreadable::move_aside(&link, stream).await?;
    let mut pull = Pull::create(&link, stream, &name, config).await?;

    let progress = Progress {
        delivered: floor,
        saved: floor,
        ..Progress::default()
    };
    let acks = Arc::new(Acks {
        bucket,
        floor_key,
        progress: Mutex::new(progress),
    });
    let tracker = acks.clone();
    let deliveries = link.ending.guard_stream(try_stream! {
        loop {
            let Some(mut pulled) = pull.next().await? else { continue };
            // A slice would keep the client's whole read buffer for as long as the command waits.
            pulled.stored.message.body = Bytes::copy_from_slice(&pulled.stored.message.body);
            tracker.deliver(pulled.sequence, pulled.stored.time, pulled.ack_subject);
            // A replica that is behind starts a consumer earlier than it was told to.
            if pulled.sequence < floor.sequence {
                tracker.ack(DeliveryTag(pulled.sequence), Receipt::already_stored());
                continue;
            }
            yield Delivery {
                stored: pulled.stored,
                tag: DeliveryTag(pulled.sequence),
                redelivered: true,
            };
        }
    });
    Ok(Subscription { deliveries, acks })
}

async fn saved_floor(bucket: &Bucket, key: &str, stream: &Stream) -> Result<Option<Floor>> {
    let saved = bucket.get(key).await?;
    let saved = saved.and_then(|(_, json)| serde_json::from_slice::<Floor>(&json).ok());
    let state = bucket.link.stream_info(&stream.name).await?.state;
    Ok(saved.filter(|floor| {
        state.first_ts <= floor.time && floor.sequence.saturating_sub(1) <= state.last_seq
    }))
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

struct Acks {
    bucket: Bucket,
    /// `None` on a work queue, which removes what is finished.
    floor_key: Option<String>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    unfinished: BTreeMap<u64, Subject>,
    unconfirmed: Vec<BoxFuture<'static, Result<Answer>>>,
    /// Just past the newest delivery.
    delivered: Floor,
    saved: Floor,
}

impl Acks {
    fn deliver(&self, sequence: u64, time: Option<Timestamp>, ack_subject: Subject) {
        let mut progress = self.progress.lock();
        progress.unfinished.insert(sequence, ack_subject);
        progress.delivered = Floor {
            sequence: progress.delivered.sequence.max(sequence.saturating_add(1)),
            time: progress.delivered.time.max(time.unwrap_or_default()),
        };
    }
}

#[async_trait]
impl Acknowledger for Acks {
    fn ack(&self, tag: DeliveryTag, _: Receipt) {
        let mut progress = self.progress.lock();
        if let Some(subject) = progress.unfinished.remove(&tag.0) {
            let answer = self
                .bucket
                .link
                .write(subject.into_string(), None, "+ACK".into());
            progress.unconfirmed.push(answer.boxed());
        }
    }

    async fn commit(&self) -> Result<Mark> {
        self.bucket.link.ending.check()?;
        let (unconfirmed, floor, saved) = {
            let mut progress = self.progress.lock();
            let mut floor = progress.delivered;
            floor.sequence = *progress.unfinished.keys().next().unwrap_or(&floor.sequence);
            (
                std::mem::take(&mut progress.unconfirmed),
                floor,
                progress.saved,
            )
        };
        for answer in unconfirmed {
            let answer = in_time(answer).await?;
            answer.map_err(|rejection| rejected("an acknowledgement", &rejection))?;
        }
        if let Some(key) = &self.floor_key
            && floor.sequence != saved.sequence
        {
            let json = serde_json::to_vec(&floor).map_err(BrokerError::unavailable)?;
            self.bucket.put(key, json.into()).await?;
            self.progress.lock().saved = floor;
        }
        Ok(Mark::single(floor.sequence))
    }
}
