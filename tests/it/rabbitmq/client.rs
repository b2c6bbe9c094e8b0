//! An ordinary AMQP client, to play the operator and the bot.

use lapin::options::{BasicGetOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Connection, ConnectionProperties};
use relay_bridge::internals::model::{Destination, Message};

use crate::contract::testbed::{ContractTestbed, Session, soon};
use crate::support::{Kind, Proxy, TestBroker};

pub async fn connect(url: &str) -> Channel {
    let connection = Connection::connect(url, ConnectionProperties::default());
    connection.await.unwrap().create_channel().await.unwrap()
}

pub async fn shared() -> (ContractTestbed, Channel) {
    let broker = TestBroker::shared(Kind::RabbitMq).await;
    let client = connect(&broker.url).await;
    (ContractTestbed::on(broker), client)
}

/// One prefix on the shared server: directly, and through a link that the test can break.
pub async fn behind_a_link() -> (ContractTestbed, ContractTestbed, Proxy) {
    let broker = TestBroker::shared(Kind::RabbitMq).await;
    let mut url: url::Url = broker.url.parse().unwrap();
    let link = Proxy::to(url.port().unwrap()).await;
    url.set_port(Some(link.port())).unwrap();
    let mut behind_the_link = TestBroker::at(Kind::RabbitMq, url.to_string());
    behind_the_link.prefix.clone_from(&broker.prefix);
    (ContractTestbed::on(broker), ContractTestbed::on(behind_the_link), link)
}

pub fn marker_queue(prefix: &str) -> String {
    format!("{prefix}.state.temporary.marker")
}

/// How many messages wait in the queue.
pub async fn ready(client: &Channel, queue: &str) -> u32 {
    let passive = QueueDeclareOptions { passive: true, ..QueueDeclareOptions::default() };
    let status = client.queue_declare(queue.into(), passive, FieldTable::default());
    status.await.unwrap().message_count()
}

pub async fn declare(client: &Channel, queue: &str, arguments: &[(&str, AMQPValue)]) {
    let mut table = FieldTable::default();
    for (name, value) in arguments {
        table.insert((*name).into(), value.clone());
    }
    let declared = client.queue_declare(queue.into(), QueueDeclareOptions::durable(), table);
    declared.await.unwrap();
}

pub fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

pub async fn drain(client: &Channel, queue: &str) -> Vec<lapin::message::Delivery> {
    let mut found = Vec::new();
    let options = BasicGetOptions { no_ack: true };
    while let Some(got) = client.basic_get(queue.into(), options).await.unwrap() {
        found.push(got.delivery);
    }
    found
}

pub async fn bodies(client: &Channel, queue: &str) -> Vec<String> {
    let found = drain(client, queue).await.into_iter();
    found.map(|delivery| String::from_utf8(delivery.data).unwrap()).collect()
}

/// Publishes in order, a thousand at a time.
pub async fn flood(session: &Session, to: &Destination, messages: impl Iterator<Item = Message>) {
    use futures_util::stream::{self, StreamExt, TryStreamExt};
    let pending = stream::iter(messages).map(|message| session.publish(to, message));
    soon(pending.buffered(1000).try_for_each(async |_| Ok(()))).await.unwrap();
}
