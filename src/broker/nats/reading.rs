//! Reading without consuming: by position, as a watcher, and through the dead letters.

use std::ops::Range;
use std::time::Duration;

use async_stream::try_stream;
use async_trait::async_trait;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::Nats;
use super::link::Link;
use super::pull::{Pull, Pulled};
use super::streams::Stream;
use crate::broker::{
    Browser, DeliveryTag, Destination, Detail, Log, Mark, Messages, Moment, Removals, Result,
    Stored,
};

/// The server removes the consumer of a reader that has been killed, or has paused, for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

const REMOVALS_AT_ONCE: usize = 64;

async fn reader(link: &Link, stream: &Stream, mut config: Value) -> Result<Pull> {
    config["ack_policy"] = "none".into();
    config["mem_storage"] = true.into();
    config["num_replicas"] = 1.into();
    config["inactive_threshold"] = json!(ABANDONED_AFTER.as_nanos());
    let name = format!("relay-bridge-reader-{}", uuid::Uuid::new_v4().simple());
    Pull::create(link, stream, &name, config).await
}

async fn reader_from(link: &Link, stream: &Stream, sequence: u64, detail: Detail) -> Result<Pull> {
    let config = json!({
        "deliver_policy": "by_start_sequence",
        "opt_start_seq": sequence.max(1),
        "headers_only": detail == Detail::Headers,
    });
    reader(link, stream, config).await
}

pub async fn end(link: &Link, stream: &Stream) -> Result<u64> {
    let info = link.stream_info(&stream.name).await?;
    Ok(info.state.last_seq.saturating_add(1))
}

/// Whether the stream's leader holds a message in `range`.
async fn holds_any(link: &Link, stream: &Stream, range: &Range<u64>) -> Result<bool> {
    if range.is_empty() {
        return Ok(false);
    }
    let first = json!({"seq": range.start.max(1), "next_by_subj": stream.filter});
    let first = link.get(&stream.name, first).await?;
    Ok(first.is_some_and(|first| first.sequence < range.end))
}

/// The consumer may sit on a replica that is behind, so only the leader's word ends the reading.
pub fn between(
    link: &Link,
    stream: &Stream,
    mut range: Range<u64>,
    detail: Detail,
) -> BoxStream<'static, Result<Pulled>> {
    let (ending, link, stream) = (&link.ending, link.clone(), stream.clone());
    ending.guard_stream(try_stream! {
        if !holds_any(&link, &stream, &range).await? {
            return;
        }
        let mut pull = reader_from(&link, &stream, range.start, detail).await?;
        while pull.next_sequence < range.end {
            let pulled = pull.next().await?;
            let caught_up = pulled.as_ref().is_none_or(|pulled| pulled.last);
            if let Some(pulled) = pulled.filter(|pulled| range.contains(&pulled.sequence)) {
                range.start = pulled.sequence + 1;
                yield pulled;
            }
            if caught_up && !holds_any(&link, &stream, &range).await? {
                break;
            }
        }
    })
}

pub async fn watch(link: &Link, stream: &Stream) -> Result<Messages> {
    let start = end(link, stream).await?;
    let mut pull = reader_from(link, stream, start, Detail::Whole).await?;
    Ok(link.ending.guard_stream(try_stream! {
        loop {
            if let Some(pulled) = pull.next().await?.filter(|pulled| pulled.sequence >= start) {
                yield pulled.stored;
            }
        }
    }))
}

#[async_trait]
impl Log for Nats {
    async fn mark(&self, destination: Destination, moment: Moment) -> Result<Mark> {
        let stream = self.stream(destination)?;
        let state = self.link.stream_info(&stream.name).await?.state;
        let end = state.last_seq.saturating_add(1);
        Ok(Mark::single(match moment {
            Moment::End => end,
            Moment::At(time) if time > state.last_ts => end,
            Moment::At(time) if time > state.first_ts => {
                let config = json!({"deliver_policy": "by_start_time", "opt_start_time": time});
                reader(&self.link, stream, config)
                    .await?
                    .next_sequence
                    .min(end)
            }
            Moment::Start | Moment::At(_) => state.first_seq.max(1),
        }))
    }

    async fn read(
        &self,
        destination: Destination,
        from: &Mark,
        until: &Mark,
        detail: Detail,
    ) -> Result<Messages> {
        let range = from.offset(0)..until.offset(0);
        let found = between(&self.link, self.stream(destination)?, range, detail);
        Ok(found.map_ok(|pulled| pulled.stored).boxed())
    }

    fn removals(&self) -> Option<&Removals> {
        Some(&self.link.removals)
    }
}

pub struct DeadLetters {
    link: Link,
    stream: String,
    letters: BoxStream<'static, Result<Pulled>>,
}

impl DeadLetters {
    pub async fn new(link: &Link, stream: &Stream) -> Result<Self> {
        Ok(Self {
            link: link.clone(),
            stream: stream.name.clone(),
            letters: between(link, stream, 0..end(link, stream).await?, Detail::Whole),
        })
    }
}

#[async_trait]
impl Browser for DeadLetters {
    async fn next(&mut self) -> Result<Option<(DeliveryTag, Stored)>> {
        let letter = self.letters.try_next().await?;
        Ok(letter.map(|letter| (DeliveryTag(letter.sequence), letter.stored)))
    }

    async fn remove(&mut self, tags: &[DeliveryTag]) -> Result<()> {
        let remove = |DeliveryTag(sequence)| self.link.remove(&self.stream, sequence);
        let tags = stream::iter(tags.to_vec()).map(Ok);
        tags.try_for_each_concurrent(REMOVALS_AT_ONCE, remove).await
    }
}
