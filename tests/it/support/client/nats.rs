//! Reads and writes one destination in NATS JetStream, through async-nats.

use std::time::Duration;

use anyhow::{Context as _, Result, anyhow};
use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, pull};
use async_nats::jetstream::{self, Context};
use async_nats::{HeaderMap, ServerAddr};
use async_trait::async_trait;
use futures_util::StreamExt;

use super::{DestinationClient, Record};

pub struct Nats {
    jetstream: Context,
    subject: String,
    next: u64,
}

impl Nats {
    pub async fn connect(url: &str, subject: &str) -> Result<Self> {
        let servers = url.trim_start_matches("nats://").split(',').map(str::parse);
        let client = async_nats::connect(servers.collect::<Result<Vec<ServerAddr>, _>>()?).await?;
        Ok(Self { jetstream: jetstream::new(client), subject: subject.into(), next: 1 })
    }
}

#[async_trait]
impl DestinationClient for Nats {
    async fn read(&mut self, each: &mut (dyn FnMut(Record) + Send)) -> Result<()> {
        let name = self.subject.to_uppercase().replace(['.', '-'], "_");
        let stream = self.jetstream.get_stream(name).await?;
        if stream.cached_info().state.last_sequence < self.next {
            return Ok(());
        }
        let consumer = stream.create_consumer(pull::Config {
            deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: self.next },
            ack_policy: AckPolicy::None,
            memory_storage: true,
            inactive_threshold: Duration::from_secs(60),
            ..pull::Config::default()
        });
        let consumer = consumer.await?;
        // A server drops a client that has 64 MiB on the way.
        let batches = consumer.stream().max_bytes_per_batch(16 << 20);
        let mut messages = batches.max_messages_per_batch(500).messages().await?;
        for _ in 0..consumer.cached_info().num_pending {
            let message = tokio::time::timeout(Duration::from_secs(20), messages.next()).await?;
            let message = message.context("the consumer ended")??;
            self.next = message.info().map_err(|error| anyhow!(error))?.stream_sequence + 1;
            let headers = message.headers.iter().flat_map(HeaderMap::iter);
            let mut record = Record {
                id: None,
                route: message.subject.to_string(),
                headers: (headers.map(|(name, values)| (name.to_string(), values[0].to_string())))
                    .collect(),
                body: message.payload.clone(),
            };
            record.id = record.headers.get("Nats-Msg-Id").cloned();
            each(record);
        }
        Ok(())
    }

    async fn write(&mut self, records: Vec<Record>) -> Result<()> {
        for batch in records.chunks(500) {
            let mut acks = Vec::new();
            for record in batch {
                let mut headers = HeaderMap::new();
                let id = record.id.iter().map(|id| ("Nats-Msg-Id", id));
                for (name, value) in id.chain(record.headers.iter().map(|(n, v)| (n.as_str(), v))) {
                    headers.insert(name, value.as_str());
                }
                let (subject, body) = (self.subject.clone(), record.body.clone());
                acks.push(self.jetstream.publish_with_headers(subject, headers, body).await?);
            }
            for ack in acks {
                ack.await?;
            }
        }
        Ok(())
    }
}
