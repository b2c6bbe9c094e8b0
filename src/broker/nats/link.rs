//! A session's connection: an ordered queue of writes, each with the server's answer.
//!
//! The client's own acknowledged publish costs a timer and a random inbox per message, starts only
//! when polled, and cannot be called off. This one is a counter and a channel.

use std::time::Duration;

use async_nats::client::traits::Publisher;
use async_nats::jetstream::Error as Rejection;
use async_nats::message::OutboundMessage;
use async_nats::{Client, HeaderMap, StatusCode, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::PATIENCE;
use super::dial::dial;
use crate::broker::ending::Ending;
use crate::broker::{BrokerError, Removals, Result};
use crate::config::BrokerConfig;

pub const LOST: &str = "the connection to NATS was lost";

/// Marks the reply subject of an acknowledgement, the only write that is answered with nothing.
const ACK: &str = "a";

/// How long a server has to itself before the next one is tried as well.
const HEAD_START: Duration = Duration::from_millis(250);

/// The sequence that a message was stored at (zero for none), or why it was not.
pub type Answer = std::result::Result<u64, Rejection>;

struct Write {
    message: OutboundMessage,
    answer: Option<oneshot::Sender<Result<Answer>>>,
}

/// The connection ends with the session, or with the last clone.
#[derive(Clone)]
pub struct Link {
    pub client: Client,
    pub ending: Ending,
    pub removals: Removals,
    writes: mpsc::UnboundedSender<Write>,
}

impl Link {
    /// Connects to the first server, in a random order, whose JetStream answers.
    pub async fn open(config: &BrokerConfig) -> Result<Self> {
        let mut servers: Vec<_> = config.servers.iter().collect();
        fastrand::shuffle(&mut servers);
        let mut attempts = FuturesUnordered::new();
        for (turn, server) in (0..).zip(servers) {
            attempts.push(async move {
                let attempt = async {
                    sleep(HEAD_START * turn).await;
                    Self::open_at(config, server).await
                };
                let silent = |_| BrokerError::Unavailable(format!("{server} does not answer"));
                timeout(PATIENCE, attempt).await.map_err(silent)?
            });
        }
        let mut failure = BrokerError::unavailable("no server is configured");
        while let Some(attempt) = attempts.next().await {
            match attempt {
                Ok(link) => return Ok(link),
                Err(_) if matches!(failure, BrokerError::Setup(_)) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn open_at(config: &BrokerConfig, server: &str) -> Result<Self> {
        let ending = Ending::default();
        let client = dial(config, server, &ending).await?;
        let (writes, queue) = mpsc::unbounded_channel();
        tokio::spawn(serve(client.clone(), ending.clone(), queue));
        let link = Self {
            client,
            ending,
            removals: Removals::default(),
            writes,
        };
        link.call::<IgnoredAny>("INFO", json!({})).await?;
        Ok(link)
    }

    /// Queues a message now, and waits for as long as the session lasts.
    pub fn write(
        &self,
        subject: String,
        headers: Option<HeaderMap>,
        payload: Bytes,
    ) -> impl Future<Output = Result<Answer>> + use<> {
        let (answer, answered) = oneshot::channel();
        self.enqueue(subject, headers, payload, Some(answer));
        let ending = self.ending.clone();
        async move {
            let answer = answered.await;
            answer
                .unwrap_or_else(|_| Err(BrokerError::unavailable(LOST)))
                .map_err(|cause| ending.end(cause))
        }
    }

    pub fn write_and_forget(&self, subject: String, headers: Option<HeaderMap>, payload: Bytes) {
        self.enqueue(subject, headers, payload, None);
    }

    fn enqueue(
        &self,
        subject: String,
        headers: Option<HeaderMap>,
        payload: Bytes,
        answer: Option<oneshot::Sender<Result<Answer>>>,
    ) {
        let message = OutboundMessage {
            subject: subject.into(),
            reply: None,
            payload,
            headers,
        };
        self.writes.send(Write { message, answer }).ok();
    }

    pub async fn subscribe(&self, subject: String) -> Result<Subscriber> {
        subscribe(&self.client, &self.ending, subject).await
    }
}

/// Bounds the wait for a write that no caller bounds: a cluster may drop one in an election.
pub async fn in_time<T>(answer: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = timeout(PATIENCE, answer).await;
    answer.map_err(|_| BrokerError::unavailable("NATS did not confirm a write in time"))?
}

async fn subscribe(client: &Client, ending: &Ending, subject: String) -> Result<Subscriber> {
    let subscribed = async {
        client
            .subscribe(subject)
            .await
            .map_err(BrokerError::unavailable)
    };
    ending.guard(subscribed).await
}

async fn serve(client: Client, ending: Ending, mut queue: mpsc::UnboundedReceiver<Write>) {
    let mut waiting = foldhash::HashMap::default();
    let exchange = async {
        let inbox = client.new_inbox();
        let mut answers = subscribe(&client, &ending, format!("{inbox}.*")).await?;
        let mut sent = 0_u64;
        loop {
            tokio::select! {
                biased;
                answer = answers.next() => {
                    let answer = answer.ok_or_else(|| BrokerError::unavailable(LOST))?;
                    if let Some((number, answer)) = read_answer(&answer)
                        && let Some(sender) = waiting.remove(&number)
                    {
                        oneshot::Sender::send(sender, answer).ok();
                    }
                }
                write = queue.recv() => {
                    let Some(Write { mut message, answer }) = write else { return Ok(()) };
                    if let Some(answer) = answer {
                        sent += 1;
                        let kind = if message.subject.starts_with("$JS.ACK.") { ACK } else { "" };
                        message.reply = Some(format!("{inbox}.{kind}{sent}").into());
                        waiting.insert(sent, answer);
                    }
                    client.publish_message(message).await.map_err(BrokerError::unavailable)?;
                }
            }
        }
    };
    // The end is looked at first, so that nothing more is sent after it.
    tokio::select! {
        biased;
        _ = ending.ended() => {}
        outcome = exchange => drop(outcome.map_err(|cause| ending.end(cause))),
    }
    ending.close();
    drop((waiting, queue));
    // The client has no `close`; after `dial`, this is one.
    client.force_reconnect().await.ok();
}

/// `None` for what is no answer of JetStream's: any subscriber to the subject may reply too.
fn read_answer(message: &async_nats::Message) -> Option<(u64, Result<Answer>)> {
    #[derive(Deserialize)]
    struct Acknowledgement {
        seq: Option<u64>,
        error: Option<Rejection>,
    }

    let token = message.subject.rsplit('.').next()?;
    let number = token.trim_start_matches(ACK).parse().ok()?;
    let answer = if message.status == Some(StatusCode::NO_RESPONDERS) {
        Err(BrokerError::unavailable(
            "a NATS stream or consumer is gone, or is choosing a leader",
        ))
    } else if token.starts_with(ACK) {
        Ok(Ok(0))
    } else {
        let Acknowledgement { seq, error } = serde_json::from_slice(&message.payload).ok()?;
        Ok(error.map(Err).or(seq.map(Ok))?)
    };
    Some((number, answer))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::broker::nats::api::confirmation;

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
        read_answer(&message).map(|(_, answer)| answer.and_then(confirmation))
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
