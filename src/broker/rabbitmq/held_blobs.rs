//! The blobs that this leader has taken from the queue, and holds unacknowledged without their bodies.
//!
//! A queue gives out only its first message. But one that is given back goes before all that were
//! never taken, so a held blob can be read again without passing those.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use bytes::Bytes;
use lapin::Channel;
use lapin::options::{BasicGetOptions, BasicNackOptions};
use lapin::types::ShortString;
use tokio::time::Instant;

use super::consumer::{ack, flush_acks};
use super::declare::queue_status;
use super::wire::{self, name};
use crate::broker::{Result, with_deadline};

/// Well within RabbitMQ's default consumer timeout of 30 minutes. AMQP cannot ask for the real one.
const HOLD_FOR: Duration = Duration::from_secs(10 * 60);

pub struct HeldBlobs {
    channel: Channel,
    queue: ShortString,
    tags: HashMap<String, u64>,
    /// By tag, and so the oldest first: each id, and when it was taken.
    taken: BTreeMap<u64, (String, Instant)>,
    has_removed: bool,
}

/// What the server's counts say of the messages that are not held here.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Others {
    None,
    /// None are counted, but a queue that is busy or not a quorum queue reports the same.
    NoneCounted,
    /// Some wait or are held elsewhere. Those that were held through a node that is now down count
    /// until it is back, although the queue has taken them back.
    Counted,
}

impl HeldBlobs {
    pub fn new(channel: Channel, queue: &str) -> Result<Self> {
        Ok(Self {
            channel,
            queue: name(queue)?,
            tags: HashMap::new(),
            taken: BTreeMap::new(),
            has_removed: false,
        })
    }

    pub fn queue(&self) -> &str {
        self.queue.as_str()
    }

    pub fn ids(&self) -> Vec<String> {
        self.taken.values().map(|(id, _)| id.clone()).collect()
    }

    /// The blob that has been held longest, and when to give it back: the consumer timeout
    /// applies to `basic.get` too.
    pub fn oldest(&self) -> Option<(&str, Instant)> {
        let (_, (id, since)) = self.taken.first_key_value()?;
        Some((id, *since + HOLD_FOR))
    }

    /// Takes the queue's first blob, and removes whatever else has strayed before it.
    pub async fn take_next(&mut self) -> Result<Option<(String, Bytes)>> {
        loop {
            let get = self.channel.basic_get(self.queue.clone(), BasicGetOptions::default());
            let Some(got) = with_deadline(async { Ok(get.await?) }).await? else {
                return Ok(None);
            };
            let tag = got.delivery.delivery_tag;
            let message = wire::decode(got.delivery).message;
            let Some(id) = message.id.filter(|id| is_blob_id(id)) else {
                ack(&self.channel, tag);
                continue;
            };
            // Of two deliveries the newer stays, because the queue may have taken the older back.
            self.remove(&id);
            self.tags.insert(id.clone(), tag);
            self.taken.insert(tag, (id.clone(), Instant::now()));
            return Ok(Some((id, message.body)));
        }
    }

    /// Returns whether the blob was held.
    pub async fn give_back(&mut self, id: &str) -> Result<bool> {
        let Some(tag) = self.forget(id) else { return Ok(false) };
        let requeue = BasicNackOptions { requeue: true, multiple: false };
        with_deadline(async { Ok(self.channel.basic_nack(tag, requeue).await?) }).await?;
        Ok(true)
    }

    /// Returns whether the blob was held.
    pub fn remove(&mut self, id: &str) -> bool {
        let Some(tag) = self.forget(id) else { return false };
        ack(&self.channel, tag);
        self.has_removed = true;
        true
    }

    fn forget(&mut self, id: &str) -> Option<u64> {
        let tag = self.tags.remove(id)?;
        self.taken.remove(&tag);
        Some(tag)
    }

    /// A quorum queue counts each message that `basic.get` holds as one consumer.
    pub async fn others(&self) -> Result<Others> {
        let status = queue_status(&self.channel, self.queue());
        let status = with_deadline(async { Ok(status.await?) }).await?;
        let (held, ours) = (status.consumer_count() as usize, self.tags.len());
        Ok(if status.message_count() > 0 || held > ours {
            Others::Counted
        } else if held == ours && held > 0 {
            Others::None
        } else {
            Others::NoneCounted
        })
    }

    /// Gives all back, once the queue has applied the removals.
    pub async fn close(&self) -> Result<()> {
        with_deadline(async {
            if self.has_removed {
                flush_acks(&self.channel, self.queue()).await?;
            }
            Ok(self.channel.close(200, "OK".into()).await?)
        })
        .await
    }
}

fn is_blob_id(id: &str) -> bool {
    let legal = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
    (1..=64).contains(&id.len()) && id.bytes().all(legal)
}
