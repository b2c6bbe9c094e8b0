//! A pull consumer that fetches a megabyte at a time, and notices a lost or repeated message.
//!
//! The library's pull stream recovers from what it can and goes on. Here, anything that might have
//! cost a message is an error.

use std::str::FromStr;
use std::time::Duration;

use async_nats::jetstream::consumer::{self, pull::BatchConfig};
use async_nats::{StatusCode, Subject, Subscriber};
use futures_util::{FutureExt, StreamExt};
use jiff::Timestamp;
use tokio::task::unconstrained;
use tokio::time::{sleep, timeout};

use super::client::NatsClient;
use super::error::{connection_lost, rejected};
use super::provision::ResolvedStream;
use super::{unreadable_headers, wire};
use crate::broker::{BrokerError, Position, Result, Stored};

const BATCH_MESSAGES: usize = 4096;
const BATCH_BYTES: usize = 1 << 20;
const BATCH_EXPIRY: Duration = Duration::from_secs(30);
const HEARTBEAT: Duration = Duration::from_secs(2);

/// In a cluster, a new consumer takes a moment to become known to every server.
const STARTUP_ATTEMPTS: u64 = 20;
const STARTUP_RETRY_DELAY: Duration = Duration::from_millis(50);

pub struct PullConsumer {
    client: NatsClient,
    stream: ResolvedStream,
    /// `<stream>.<consumer>`, which is how the API's subjects end.
    path: String,
    ephemeral: bool,
    inbox: String,
    messages: Subscriber,
    requests: u64,
    batch_bytes: usize,
    /// What the open pull request may still bring, in messages and bytes.
    batch_left: Option<(usize, usize)>,
    received: u64,
    /// How many messages the last heartbeat said were sent.
    announced: u64,
    /// The stream sequence that the consumer continues from.
    pub next_sequence: u64,
}

pub struct PulledMessage {
    pub stored: Stored,
    pub subject: Subject,
    pub sequence: u64,
    pub ack_subject: Subject,
    /// The consumer knows of no later message.
    pub is_last: bool,
}

impl PullConsumer {
    /// Creates the consumer on the server.
    pub async fn create(
        client: &NatsClient,
        stream: &ResolvedStream,
        config: consumer::Config,
    ) -> Result<Self> {
        let path = format!("{}.{}", stream.name, config.name.as_deref().unwrap_or_default());
        let inbox = client.core.new_inbox();
        let messages = client.subscribe(format!("{inbox}.*")).await?;
        let created = client.api.create_consumer(&stream.name, &config, false).await?;
        let info = created.map_err(|cause| rejected(&format!("CONSUMER.CREATE.{path}"), &cause))?;
        Ok(Self {
            client: client.clone(),
            stream: stream.clone(),
            path,
            ephemeral: config.durable_name.is_none(),
            inbox,
            messages,
            requests: 0,
            batch_bytes: BATCH_BYTES,
            batch_left: None,
            received: 0,
            announced: 0,
            next_sequence: info.delivered.stream_sequence.saturating_add(1),
        })
    }

    /// The next message, or `None` every few seconds while there is none. An error ends the session.
    pub async fn next(&mut self) -> Result<Option<PulledMessage>> {
        let pulled = self.receive().await;
        pulled.map_err(|cause| self.client.latch.fail(cause))
    }

    async fn receive(&mut self) -> Result<Option<PulledMessage>> {
        loop {
            if self.batch_left.is_none() {
                self.request_batch().await?;
            }
            let message = timeout(HEARTBEAT * 3, self.messages.next()).await;
            let message = message.map_err(|_| self.failure("has gone silent"))?;
            let mut message = message.ok_or_else(connection_lost)?;
            if let Some(ack_subject) = message.reply.take() {
                return self.accept(message, ack_subject).map(Some);
            }
            if message.subject.as_str() == self.reply_subject()
                && self.handle_status(&message).await?
            {
                return Ok(None);
            }
        }
    }

    fn reply_subject(&self) -> String {
        format!("{}.{}", self.inbox, self.requests)
    }

    async fn request_batch(&mut self) -> Result<()> {
        self.requests += 1;
        self.batch_left = Some((BATCH_MESSAGES, self.batch_bytes));
        let subject = format!("$JS.API.CONSUMER.MSG.NEXT.{}", self.path);
        let batch = serde_json::to_vec(&BatchConfig {
            batch: BATCH_MESSAGES,
            max_bytes: self.batch_bytes,
            expires: Some(BATCH_EXPIRY),
            idle_heartbeat: HEARTBEAT,
            ..BatchConfig::default()
        });
        let batch = batch.map_err(BrokerError::unavailable)?.into();
        let sent = self.client.core.publish_with_reply(subject, self.reply_subject(), batch);
        sent.await.map_err(|_| connection_lost())
    }

    fn accept(
        &mut self,
        message: async_nats::Message,
        ack_subject: Subject,
    ) -> Result<PulledMessage> {
        let Some([sequence, count, nanoseconds, pending]) = parse_ack_subject(&ack_subject) else {
            return Err(self.failure("sent a message without a position"));
        };
        if count != self.received + 1 || sequence < self.next_sequence {
            return Err(self.failure("skipped or repeated a message"));
        }
        (self.received, self.next_sequence) = (count, sequence.saturating_add(1));
        self.deduct_from_batch(1, message.length);
        let subject = message.subject.clone();
        let stored = Stored {
            position: Some(Position { partition: 0, offset: sequence }),
            time: Timestamp::from_nanosecond(nanoseconds.into()).ok(),
            ..wire::decode(message, &self.stream.id_scope)
        };
        Ok(PulledMessage { stored, subject, sequence, ack_subject, is_last: pending == 0 })
    }

    /// Handles a status message about the open pull request, and returns whether it is a heartbeat.
    ///
    /// A replicated consumer holds messages back until its replicas know of them, so a status can
    /// overtake the messages that it counts.
    async fn handle_status(&mut self, status: &async_nats::Message) -> Result<bool> {
        if status.status == Some(StatusCode::IDLE_HEARTBEAT) {
            let sent = numeric_header(status, "Nats-Last-Consumer").unwrap_or_default();
            return match std::mem::replace(&mut self.announced, sent) > self.received {
                true => Err(self.failure("sent a message that did not arrive")),
                false => Ok(true),
            };
        }
        let unused = numeric_header(status, "Nats-Pending-Messages").unwrap_or(BATCH_MESSAGES);
        // These share their status codes with reasons that are fatal, so only the text tells.
        match status.description.as_deref().unwrap_or("no answer") {
            "Message Size Exceeds MaxBytes" if unused == BATCH_MESSAGES => {
                self.batch_bytes = self.batch_bytes.saturating_mul(2);
            }
            "Message Size Exceeds MaxBytes" | "Batch Completed" | "Request Timeout" => {}
            _ if status.status == Some(StatusCode::NO_RESPONDERS)
                && self.received == 0
                && self.requests < STARTUP_ATTEMPTS =>
            {
                sleep(STARTUP_RETRY_DELAY).await;
            }
            reason => return Err(self.failure(&format!("has stopped: {reason}"))),
        }
        self.deduct_from_batch(unused, 0);
        Ok(false)
    }

    fn deduct_from_batch(&mut self, messages: usize, bytes: usize) {
        self.batch_left = self
            .batch_left
            .map(|left| (left.0.saturating_sub(messages), left.1.saturating_sub(bytes)))
            .filter(|&(messages, bytes)| messages > 0 && bytes > 0);
    }

    fn failure(&self, what: &str) -> BrokerError {
        BrokerError::Unavailable(format!("consumer {} {what}", self.path))
    }
}

impl Drop for PullConsumer {
    fn drop(&mut self) {
        if self.ephemeral {
            // The server ignores an API request that asks for no answer.
            let subject = format!("$JS.API.CONSUMER.DELETE.{}", self.path);
            drop(self.client.writes.write(subject, None, Default::default()));
            return;
        }
        // Messages that wait in the subscriber were parsed, so an unreadable one comes after them.
        while let Some(Some(unread)) = unconstrained(self.messages.next()).now_or_never() {
            if let Some([sequence, ..]) = unread.reply.as_deref().and_then(parse_ack_subject) {
                self.next_sequence = sequence.saturating_add(1);
            }
        }
        unreadable_headers::note_stop(&self.stream, self.next_sequence);
    }
}

fn numeric_header<T: FromStr>(status: &async_nats::Message, header: &str) -> Option<T> {
    status.headers.as_ref()?.get(header)?.as_str().parse().ok()
}

/// The stream's sequence, the consumer's, the time, and how many messages are left, from
/// `$JS.ACK.[<domain>.<account>.]<stream>.<consumer>.<deliveries>.…`.
///
/// The library parses this only for a message that owns a clone of the JetStream context.
fn parse_ack_subject(ack_subject: &str) -> Option<[u64; 4]> {
    let short = ack_subject.bytes().filter(|byte| *byte == b'.').count() == 8;
    let mut tokens = ack_subject.split('.').skip(if short { 5 } else { 7 });
    let mut number = || tokens.next()?.parse().ok();
    Some([number()?, number()?, number()?, number()?])
}

#[cfg(test)]
mod tests {
    use super::parse_ack_subject;

    #[test]
    fn both_forms_of_an_ack_subject_are_read() {
        for start in ["$JS.ACK.S.C", "$JS.ACK._.hash.S.C"] {
            assert_eq!(parse_ack_subject(&format!("{start}.1.2.3.4.5")), Some([2, 3, 4, 5]));
        }
        assert_eq!(parse_ack_subject("_INBOX.x"), None);
    }
}
