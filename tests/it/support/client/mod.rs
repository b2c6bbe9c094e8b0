//! Reads and writes a broker as a bot would: with its ordinary client, not the bridge's code.

mod kafka;
mod nats;
mod rabbitmq;
mod sqlite;

use std::collections::HashMap;

use anyhow::Result;
use async_trait::async_trait;
use bytes::Bytes;
use serde_json::Value;

use super::{Kind, TEST_TIMEOUT, TestBroker, eventually, waiting::CheckResult};

/// A message with the broker's own header names.
#[derive(Clone, Debug, Default)]
pub struct Record {
    /// The record key, `Nats-Msg-Id` or `message_id`.
    pub id: Option<String>,
    /// The partition, subject or routing key.
    pub route: String,
    pub headers: HashMap<String, String>,
    pub body: Bytes,
}

impl Record {
    /// A CloudEvents attribute, under any binding's prefix.
    pub fn attribute(&self, name: &str) -> Option<&str> {
        let spellings = ["ce_", "ce-", "cloudEvents_"].map(|prefix| format!("{prefix}{name}"));
        let found = spellings.iter().find_map(|name| self.headers.get(name));
        found.map(String::as_str)
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

impl<T: ToString> From<&T> for Record {
    /// A record with only a body, such as a JSON value.
    fn from(body: &T) -> Self {
        Self { body: body.to_string().into(), ..Self::default() }
    }
}

#[async_trait]
trait DestinationClient: Send {
    /// Everything that the destination holds now and that was not read before, in order.
    async fn read(&mut self, each: &mut (dyn FnMut(Record) + Send)) -> Result<()>;

    /// Returns once the broker has confirmed them all.
    async fn write(&mut self, records: Vec<Record>) -> Result<()>;
}

/// One destination, which the bridge must have made. On RabbitMQ, reading takes the messages.
pub struct Topic {
    client: Box<dyn DestinationClient>,
    records: Vec<Record>,
}

impl Topic {
    /// `destination` is `events`, `outbound`, `results` or `dead-letters`.
    pub async fn open(broker: &TestBroker, destination: &str) -> Self {
        let (url, name) = (&broker.url, format!("{}.{destination}", broker.prefix));
        let connect = async || {
            anyhow::Ok(match broker.kind {
                Kind::Kafka => {
                    Box::new(kafka::Kafka::connect(url, &name)?) as Box<dyn DestinationClient>
                }
                Kind::Nats => Box::new(nats::Nats::connect(url, &name).await?),
                Kind::RabbitMq => Box::new(rabbitmq::RabbitMq::connect(url, &name).await?),
                Kind::Sqlite => Box::new(sqlite::Sqlite::connect(url, &name)?),
            })
        };
        Self {
            client: eventually("a client's connection", TEST_TIMEOUT, connect).await,
            records: Vec::new(),
        }
    }

    pub async fn publish(&mut self, records: impl IntoIterator<Item = impl Into<Record>>) {
        let records = records.into_iter().map(Into::into).collect();
        self.client.write(records).await.unwrap();
    }

    /// Calls `each` with every record that was not read before, and keeps none in memory.
    pub async fn stream(&mut self, mut each: impl FnMut(Record) + Send) -> Result<()> {
        self.client.read(&mut each).await
    }

    /// Everything up to the present end, from the start.
    pub async fn all(&mut self) -> &[Record] {
        self.until("the end of the destination", |_| true).await
    }

    /// Like `all`, once there are at least `count`.
    pub async fn at_least(&mut self, count: usize) -> &[Record] {
        let enough =
            |records: &[Record]| (records.len() >= count).then_some(()).ok_or(records.len());
        self.until(&format!("{count} records"), enough).await
    }

    pub async fn until<P: CheckResult>(
        &mut self,
        what: &str,
        done: impl Fn(&[Record]) -> P,
    ) -> &[Record] {
        eventually(what, TEST_TIMEOUT, async || {
            let read = self.client.read(&mut |record| self.records.push(record)).await;
            read.map_err(|error| error.to_string())?;
            done(&self.records).into_result()
        })
        .await;
        &self.records
    }
}
