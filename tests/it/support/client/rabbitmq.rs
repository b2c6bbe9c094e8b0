//! Reads and writes one destination in RabbitMQ, through lapin.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use futures_util::StreamExt;
use lapin::options::{BasicAckOptions, BasicPublishOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Confirmation, Connection, ConnectionProperties, Consumer};

use super::{DestinationClient, Record};

pub struct RabbitMq {
    connection: Connection,
    channel: Channel,
    name: String,
    consumer: Option<Consumer>,
}

impl RabbitMq {
    pub async fn connect(url: &str, name: &str) -> Result<Self> {
        let (start, hosts) = url.rsplit_once('@').context("no credentials in the URL")?;
        let mut connection = Err(anyhow!("no host"));
        for host in hosts.split(',') {
            if connection.is_err() {
                let url = format!("{start}@{host}");
                connection = Ok(Connection::connect(&url, ConnectionProperties::default()).await)
                    .and_then(|connected| Ok(connected?));
            }
        }
        let connection = connection?;
        let channel = open_channel(&connection).await?;
        Ok(Self { connection, name: name.into(), consumer: None, channel })
    }

    async fn waiting(&self) -> Result<u32> {
        let passive = QueueDeclareOptions { passive: true, ..QueueDeclareOptions::default() };
        let queue =
            self.channel.queue_declare(self.name.as_str().into(), passive, FieldTable::default());
        Ok(queue.await?.message_count())
    }
}

#[async_trait]
impl DestinationClient for RabbitMq {
    async fn read(&mut self, each: &mut (dyn FnMut(Record) + Send)) -> Result<()> {
        // A queue that is still recovering refuses a consumer by closing the channel.
        if !self.channel.status().connected() {
            (self.channel, self.consumer) = (open_channel(&self.connection).await?, None);
        }
        if self.consumer.is_none() {
            let (queue, tag) = (self.name.as_str().into(), "".into());
            let consume =
                self.channel.basic_consume(queue, tag, Default::default(), FieldTable::default());
            self.consumer = Some(consume.await?);
        }
        // The queue's count leaves out deliveries in flight, but they arrive before the count does.
        // So one more round after a count of zero reads them all.
        let mut last_round = false;
        loop {
            let consumer = self.consumer.as_mut().unwrap();
            let mut last = None;
            while let Ok(delivery) =
                tokio::time::timeout(Duration::from_millis(20), consumer.next()).await
            {
                let delivery = delivery.context("the consumer ended")??;
                each(record(&delivery));
                last = Some(delivery);
            }
            if let Some(delivery) = &last {
                delivery.ack(BasicAckOptions { multiple: true }).await?;
            } else if last_round {
                return Ok(());
            }
            last_round = self.waiting().await? == 0;
        }
    }

    async fn write(&mut self, records: Vec<Record>) -> Result<()> {
        let mandatory = BasicPublishOptions { mandatory: true, ..BasicPublishOptions::default() };
        for batch in records.chunks(1000) {
            let mut confirms = Vec::new();
            for record in batch {
                let mut headers = FieldTable::default();
                for (name, value) in &record.headers {
                    headers
                        .insert(name.as_str().into(), AMQPValue::LongString(value.as_str().into()));
                }
                let mut properties =
                    BasicProperties::default().with_delivery_mode(2).with_headers(headers);
                if let Some(id) = &record.id {
                    properties = properties.with_message_id(id.as_str().into());
                }
                let (exchange, key) = (self.name.as_str().into(), "".into());
                let publish =
                    self.channel.basic_publish(exchange, key, mandatory, &record.body, properties);
                confirms.push(publish.await?);
            }
            for confirm in confirms {
                ensure!(matches!(confirm.await?, Confirmation::Ack(None)), "not stored");
            }
        }
        Ok(())
    }
}

async fn open_channel(connection: &Connection) -> Result<Channel> {
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;
    channel.basic_qos(1000, Default::default()).await?;
    Ok(channel)
}

fn record(delivery: &lapin::message::Delivery) -> Record {
    let table = delivery.properties.headers().iter().flat_map(FieldTable::inner);
    let texts = table
        .filter_map(|(name, value)| Some((name.to_string(), value.as_long_string()?.to_string())));
    Record {
        id: delivery.properties.message_id().as_ref().map(ToString::to_string),
        route: delivery.routing_key.to_string(),
        headers: texts.collect(),
        body: delivery.data.clone().into(),
    }
}
