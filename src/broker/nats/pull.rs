//! Pulling from a consumer, a megabyte at a time, with nothing lost or repeated unnoticed.
//!
//! The client's own pull stream mends what it can and goes on. Here, whatever might have cost a
//! message is an error.

use std::time::Duration;

use async_nats::{StatusCode, Subject, Subscriber};
use futures_util::{FutureExt, StreamExt};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::unconstrained;
use tokio::time::{sleep, timeout};

use super::link::{LOST, Link};
use super::streams::Stream;
use super::{unreadable, wire};
use crate::broker::{BrokerError, Position, Result, Stored};

const BATCH_MESSAGES: u64 = 4096;
const BATCH_BYTES: usize = 1 << 20;
const EXPIRY: Duration = Duration::from_secs(30);
const HEARTBEAT: Duration = Duration::from_secs(2);

/// In a cluster, word of a new consumer takes a moment to reach every server.
const FIRST_TRIES: u64 = 20;
const FIRST_TRIES_APART: Duration = Duration::from_millis(50);

pub struct Pull {
    link: Link,
    stream: Stream,
    /// `<stream>.<consumer>`, as the API's subjects end.
    path: String,
    temporary: bool,
    inbox: String,
    messages: Subscriber,
    requests: u64,
    batch_bytes: usize,
    /// What the open request may still bring, in messages and bytes.
    open: Option<(u64, usize)>,
    received: u64,
    /// How many messages the last heartbeat said were sent.
    announced: u64,
    /// The stream's sequence that the consumer goes on from.
    pub next_sequence: u64,
}

pub struct Pulled {
    pub stored: Stored,
    pub subject: Subject,
    pub sequence: u64,
    pub ack_subject: Subject,
    /// The consumer knows of no later message.
    pub last: bool,
}

impl Pull {
    /// The request that creates the consumer `name`.
    pub fn creation(stream: &Stream, name: &str, mut config: Value) -> Value {
        config["name"] = name.into();
        config["filter_subject"] = stream.filter.as_str().into();
        json!({"stream_name": stream.name, "config": config})
    }

    /// Creates the consumer `name`, starting at `config`'s delivery policy.
    pub async fn create(link: &Link, stream: &Stream, name: &str, config: Value) -> Result<Self> {
        #[derive(Deserialize)]
        struct Created {
            delivered: Delivered,
        }
        #[derive(Deserialize)]
        struct Delivered {
            stream_seq: u64,
        }

        let temporary = config["durable_name"].is_null();
        let path = format!("{}.{name}", stream.name);
        let inbox = link.client.new_inbox();
        let messages = link.subscribe(format!("{inbox}.*")).await?;
        let request = Self::creation(stream, name, config);
        let created: Created = link
            .call(&format!("CONSUMER.CREATE.{path}"), request)
            .await?;
        Ok(Self {
            link: link.clone(),
            stream: stream.clone(),
            path,
            temporary,
            inbox,
            messages,
            requests: 0,
            batch_bytes: BATCH_BYTES,
            open: None,
            received: 0,
            announced: 0,
            next_sequence: created.delivered.stream_seq.saturating_add(1),
        })
    }

    /// The next message, or `None` every few seconds while there is none. An error ends the session.
    pub async fn next(&mut self) -> Result<Option<Pulled>> {
        let pulled = self.receive().await;
        pulled.map_err(|cause| self.link.ending.end(cause))
    }

    async fn receive(&mut self) -> Result<Option<Pulled>> {
        loop {
            if self.open.is_none() {
                self.request().await?;
            }
            let message = timeout(HEARTBEAT * 3, self.messages.next()).await;
            let message = message.map_err(|_| self.failure("has gone silent"))?;
            let mut message = message.ok_or_else(|| BrokerError::unavailable(LOST))?;
            if let Some(ack_subject) = message.reply.take() {
                return self.accept(message, ack_subject).map(Some);
            }
            if message.subject.as_str() == self.reply_subject() && self.is_idle(&message).await? {
                return Ok(None);
            }
        }
    }

    fn reply_subject(&self) -> String {
        format!("{}.{}", self.inbox, self.requests)
    }

    async fn request(&mut self) -> Result<()> {
        self.requests += 1;
        self.open = Some((BATCH_MESSAGES, self.batch_bytes));
        let subject = format!("$JS.API.CONSUMER.MSG.NEXT.{}", self.path);
        let request = json!({
            "batch": BATCH_MESSAGES,
            "max_bytes": self.batch_bytes,
            "expires": EXPIRY.as_nanos(),
            "idle_heartbeat": HEARTBEAT.as_nanos(),
        });
        let (client, request) = (&self.link.client, request.to_string().into());
        let sent = client.publish_with_reply(subject, self.reply_subject(), request);
        sent.await.map_err(|_| BrokerError::unavailable(LOST))
    }

    fn accept(&mut self, message: async_nats::Message, ack_subject: Subject) -> Result<Pulled> {
        let Some([sequence, count, nanoseconds, pending]) = numbers(&ack_subject) else {
            return Err(self.failure("sent a message without a position"));
        };
        if count != self.received + 1 || sequence < self.next_sequence {
            return Err(self.failure("skipped or repeated a message"));
        }
        (self.received, self.next_sequence) = (count, sequence.saturating_add(1));
        self.count_off(1, message.length);
        let subject = message.subject.clone();
        let stored = Stored {
            position: Some(Position {
                partition: 0,
                offset: sequence,
            }),
            time: Timestamp::from_nanosecond(nanoseconds.into()).ok(),
            ..wire::stored(message, &self.stream.ids)
        };
        Ok(Pulled {
            stored,
            subject,
            sequence,
            ack_subject,
            last: pending == 0,
        })
    }

    /// Takes in a status message about the open request. A replicated consumer holds messages back
    /// until its replicas know of them, so a status can overtake the messages that it counts.
    async fn is_idle(&mut self, status: &async_nats::Message) -> Result<bool> {
        if status.status == Some(StatusCode::IDLE_HEARTBEAT) {
            let sent = number_in(status, "Nats-Last-Consumer").unwrap_or_default();
            return match std::mem::replace(&mut self.announced, sent) > self.received {
                true => Err(self.failure("sent a message that did not arrive")),
                false => Ok(true),
            };
        }
        let unused = number_in(status, "Nats-Pending-Messages").unwrap_or(BATCH_MESSAGES);
        match status.description.as_deref().unwrap_or("no answer") {
            "Message Size Exceeds MaxBytes" if unused == BATCH_MESSAGES => {
                self.batch_bytes = self.batch_bytes.saturating_mul(2);
            }
            "Message Size Exceeds MaxBytes" | "Batch Completed" | "Request Timeout" => {}
            _ if status.status == Some(StatusCode::NO_RESPONDERS)
                && self.received == 0
                && self.requests < FIRST_TRIES =>
            {
                sleep(FIRST_TRIES_APART).await;
            }
            reason => return Err(self.failure(&format!("has stopped: {reason}"))),
        }
        self.count_off(unused, 0);
        Ok(false)
    }

    fn count_off(&mut self, messages: u64, bytes: usize) {
        self.open = (self.open)
            .map(|open| {
                (
                    open.0.saturating_sub(messages),
                    open.1.saturating_sub(bytes),
                )
            })
            .filter(|(messages, bytes)| *messages > 0 && *bytes > 0);
    }

    fn failure(&self, what: &str) -> BrokerError {
        BrokerError::Unavailable(format!("consumer {} {what}", self.path))
    }
}

impl Drop for Pull {
    fn drop(&mut self) {
        if self.temporary {
            // The server ignores an API request that asks for no answer.
            let subject = format!("$JS.API.CONSUMER.DELETE.{}", self.path);
            drop(self.link.write(subject, None, Default::default()));
            return;
        }
        while let Some(Some(unread)) = unconstrained(self.messages.next()).now_or_never() {
            if let Some([sequence, ..]) = unread.reply.as_deref().and_then(numbers) {
                self.next_sequence = sequence.saturating_add(1);
            }
        }
        unreadable::note_stop(&self.stream, self.next_sequence);
    }
}

fn number_in(status: &async_nats::Message, header: &str) -> Option<u64> {
    status.headers.as_ref()?.get(header)?.as_str().parse().ok()
}

/// The stream's sequence, the consumer's, the time, and how many messages are left, from
/// `$JS.ACK.[<domain>.<account>.]<stream>.<consumer>.<deliveries>.…`.
fn numbers(ack_subject: &str) -> Option<[u64; 4]> {
    let short = ack_subject.bytes().filter(|byte| *byte == b'.').count() == 8;
    let mut tokens = ack_subject.split('.').skip(if short { 5 } else { 7 });
    let mut number = || tokens.next()?.parse().ok();
    Some([number()?, number()?, number()?, number()?])
}

#[cfg(test)]
mod tests {
    use super::numbers;

    #[test]
    fn both_forms_of_an_ack_subject_are_read() {
        for start in ["$JS.ACK.S.C", "$JS.ACK._.hash.S.C"] {
            assert_eq!(numbers(&format!("{start}.1.2.3.4.5")), Some([2, 3, 4, 5]));
        }
        assert_eq!(numbers("_INBOX.x"), None);
    }
}
