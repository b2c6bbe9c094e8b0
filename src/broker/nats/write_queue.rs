//! Sends a session's writes in order, and pairs each with the server's reply.
//!
//! The library's acknowledged publish costs a timer and a random inbox per message, starts only
//! when polled, and cannot be cancelled. This one costs a counter and a channel.

use async_nats::client::traits::Publisher;
use async_nats::jetstream::Error as Rejection;
use async_nats::message::OutboundMessage;
use async_nats::{Client, HeaderMap, StatusCode, Subject};
use bytes::Bytes;
use futures_util::StreamExt;
use serde::Deserialize;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::api::REQUEST_TIMEOUT;
use super::error::{Reply, connection_lost, rejected};
use crate::broker::failure_latch::FailureLatch;
use crate::broker::{BrokerError, Result};

/// Marks the reply subject of an acknowledgement, the only write whose reply is empty.
const ACK_MARKER: &str = "a";

/// The sequence that a message was stored at (zero for none), or why it was rejected.
pub type WriteReply = Reply<u64>;

struct QueuedWrite {
    message: OutboundMessage,
    reply: Option<oneshot::Sender<Result<WriteReply>>>,
}

#[derive(Clone)]
pub struct WriteQueue {
    sender: mpsc::UnboundedSender<QueuedWrite>,
    latch: FailureLatch,
}

impl WriteQueue {
    /// Closes the connection when `latch` fails, or when the queue's last clone is dropped.
    pub fn spawn(client: Client, latch: FailureLatch) -> Self {
        let (sender, queue) = mpsc::unbounded_channel();
        tokio::spawn(run(client, latch.clone(), queue));
        Self { sender, latch }
    }

    /// Queues a message now. The future waits for the reply for as long as the session lasts.
    pub fn write(
        &self,
        subject: String,
        headers: Option<HeaderMap>,
        payload: Bytes,
    ) -> impl Future<Output = Result<WriteReply>> + use<> {
        let (sender, reply) = oneshot::channel();
        self.enqueue(subject, headers, payload, Some(sender));
        let latch = self.latch.clone();
        async move {
            let reply = reply.await.unwrap_or_else(|_| Err(connection_lost()));
            reply.map_err(|cause| latch.fail(cause))
        }
    }

    pub fn ack(&self, subject: Subject) -> impl Future<Output = Result<WriteReply>> + use<> {
        self.write(subject.into_string(), None, "+ACK".into())
    }

    pub fn write_and_forget(&self, subject: String, headers: Option<HeaderMap>, payload: Bytes) {
        self.enqueue(subject, headers, payload, None);
    }

    fn enqueue(
        &self,
        subject: String,
        headers: Option<HeaderMap>,
        payload: Bytes,
        reply: Option<oneshot::Sender<Result<WriteReply>>>,
    ) {
        let message = OutboundMessage { subject: subject.into(), reply: None, payload, headers };
        self.sender.send(QueuedWrite { message, reply }).ok();
    }
}

/// The sequence of a publish, if the reply proves that it is stored.
pub fn stored_sequence(reply: WriteReply) -> Result<u64> {
    match reply {
        // A replicated stream calls a message a duplicate as soon as it has seen its id.
        Ok(0) => {
            Err(BrokerError::unavailable("NATS has not yet stored an earlier copy of a message"))
        }
        Ok(sequence) => Ok(sequence),
        Err(rejection) => Err(rejected("a publish", &rejection)),
    }
}

/// For writes whose caller sets no deadline: a cluster may drop a write during an election.
pub async fn with_write_timeout<T>(write: impl Future<Output = Result<T>>) -> Result<T> {
    let reply = timeout(REQUEST_TIMEOUT, write).await;
    reply.map_err(|_| BrokerError::unavailable("NATS did not confirm a write in time"))?
}

async fn run(client: Client, latch: FailureLatch, mut queue: mpsc::UnboundedReceiver<QueuedWrite>) {
    let mut waiting = foldhash::HashMap::default();
    let send_and_receive = async {
        let inbox = client.new_inbox();
        let replies = client.subscribe(format!("{inbox}.*")).await;
        let mut replies = replies.map_err(BrokerError::unavailable)?;
        let mut sent = 0_u64;
        loop {
            tokio::select! {
                biased;
                reply = replies.next() => {
                    if let Some((number, reply)) = parse_reply(&reply.ok_or_else(connection_lost)?)
                        && let Some(sender) = waiting.remove(&number)
                    {
                        oneshot::Sender::send(sender, reply).ok();
                    }
                }
                write = queue.recv() => {
                    let Some(QueuedWrite { mut message, reply }) = write else { return Ok(()) };
                    if let Some(reply) = reply {
                        sent += 1;
                        let is_ack = message.subject.starts_with("$JS.ACK.");
                        let marker = if is_ack { ACK_MARKER } else { "" };
                        message.reply = Some(format!("{inbox}.{marker}{sent}").into());
                        waiting.insert(sent, reply);
                    }
                    client.publish_message(message).await.map_err(BrokerError::unavailable)?;
                }
            }
        }
    };
    // The latch is polled first, so that nothing is sent after a failure.
    tokio::select! {
        biased;
        _ = latch.failed() => {}
        outcome = send_and_receive => drop(outcome.map_err(|cause| latch.fail(cause))),
    }
    latch.close();
    drop((waiting, queue));
    // The library has no `close`. This is one, since `connect_once` left it no server to go to.
    client.force_reconnect().await.ok();
}

/// The write's number and its reply. `None` if the reply is not JetStream's: any subscriber to the
/// write's subject may reply too.
fn parse_reply(message: &async_nats::Message) -> Option<(u64, Result<WriteReply>)> {
    /// The library's `Response<PublishAck>` would buffer and allocate for every message.
    #[derive(Deserialize)]
    struct PublishAck {
        seq: Option<u64>,
        error: Option<Rejection>,
    }

    let token = message.subject.rsplit('.').next()?;
    let number = token.trim_start_matches(ACK_MARKER).parse().ok()?;
    let reply = if message.status == Some(StatusCode::NO_RESPONDERS) {
        Err(BrokerError::unavailable("a NATS stream or consumer is gone, or is choosing a leader"))
    } else if token.starts_with(ACK_MARKER) {
        Ok(Ok(0))
    } else {
        let PublishAck { seq, error } = serde_json::from_slice(&message.payload).ok()?;
        Ok(error.map(Err).or(seq.map(Ok))?)
    };
    Some((number, reply))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(payload: &'static str) -> Option<Result<u64>> {
        let message = async_nats::Message {
            subject: "_INBOX.x.1".into(),
            reply: None,
            payload: payload.into(),
            headers: None,
            status: None,
            description: None,
            length: 0,
        };
        parse_reply(&message).map(|(_, reply)| reply.and_then(stored_sequence))
    }

    #[test]
    fn only_a_stored_message_is_confirmed() {
        let repeat = outcome(r#"{"stream":"S","seq":7,"duplicate":true}"#);
        assert!(matches!(repeat, Some(Ok(7))));
        for in_doubt in [
            r#"{"stream":"S","seq":0,"duplicate":true}"#,
            r#"{"error":{"code":409,"err_code":10158,"description":"in process"},"seq":0}"#,
        ] {
            let outcome = outcome(in_doubt);
            assert!(matches!(outcome, Some(Err(BrokerError::Unavailable(_)))));
        }
    }

    #[test]
    fn a_reply_from_a_subscriber_is_no_answer() {
        assert!(outcome("").is_none());
        assert!(outcome("thanks").is_none());
        assert!(outcome(r#"{"text":"hi"}"#).is_none());
    }
}
