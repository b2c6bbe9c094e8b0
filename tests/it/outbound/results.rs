//! The copy of a result for a sender that waits for it.

use futures_util::StreamExt;
use lapin::options::QueueDeclareOptions;
use lapin::{BasicProperties, Channel, Connection};
use serde_json::Value;
use tokio::time::timeout;

use super::testbed::{OutboundTestbed, text};
use crate::support::{Kind, Record, TEST_TIMEOUT};

pub async fn amqp_channel(url: &str) -> (Connection, Channel) {
    let connection = Connection::connect(url, Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    (connection, channel)
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_nats_sender_gets_a_copy_at_its_inbox() {
    let mut bed = OutboundTestbed::start(Kind::Nats).await;
    let client = async_nats::connect(&bed.broker.url).await.unwrap();
    let inbox = client.new_inbox();
    let mut copies = client.subscribe(inbox.clone()).await.unwrap();
    client.flush().await.unwrap();

    let mut command = Record::from(&text(&bed.agent.conversation("ana"), "Hi"));
    command.headers.insert("Reply-To".into(), inbox);
    bed.commands.publish([command]).await;
    let copy = timeout(TEST_TIMEOUT, copies.next()).await.unwrap().unwrap();
    let copy: Value = serde_json::from_slice(&copy.payload).unwrap();
    assert_eq!(copy["status"], "sent");
    assert_eq!(bed.results(1).await, [copy]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_rabbitmq_sender_gets_a_copy_in_its_queue_even_after_one_who_has_left() {
    let mut bed = OutboundTestbed::start(Kind::RabbitMq).await;
    let (_connection, channel) = amqp_channel(&bed.broker.url).await;
    let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
    let queue = channel.queue_declare("".into(), exclusive, Default::default());
    let queue = queue.await.unwrap().name().clone();
    let copies =
        channel.basic_consume(queue.clone(), "".into(), Default::default(), Default::default());
    let mut copies = copies.await.unwrap();

    let command = text(&bed.agent.conversation("ana"), "Hi").to_string();
    for address in [format!("{}.left", bed.broker.prefix).into(), queue] {
        let properties =
            BasicProperties::default().with_reply_to(address).with_correlation_id("call-1".into());
        let (exchange, body) = (format!("{}.outbound", bed.broker.prefix), command.as_bytes());
        let publish =
            channel.basic_publish(exchange.into(), "".into(), Default::default(), body, properties);
        publish.await.unwrap();
    }
    let copy = timeout(TEST_TIMEOUT, copies.next()).await.unwrap().unwrap().unwrap();
    assert_eq!(copy.properties.correlation_id(), &Some("call-1".into()));
    let copy: Value = serde_json::from_slice(&copy.data).unwrap();
    assert_eq!(copy["status"], "sent");
    assert_eq!(bed.results(2).await[1], copy);
}
