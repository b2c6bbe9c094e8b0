//! Records as other clients see and write them.

use std::collections::HashMap;
use std::io::Write;
use std::process::Command;

use futures_util::future::try_join_all;
use rdkafka::Message as _;
use rdkafka::message::{Header, Headers, OwnedHeaders, OwnedMessage};
use rdkafka::producer::FutureRecord;
use relay_bridge::internals::broker::{Detail, Offsets, SeekPosition};
use relay_bridge::internals::config::KafkaKey;
use relay_bridge::internals::model::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::client::Client;
use crate::contract::testbed::*;
use crate::support::Kind;
use crate::support::tools::{in_checkout, run_blocking, stdout_of};

fn text(bytes: Option<&[u8]>) -> String {
    String::from_utf8(bytes.unwrap().into()).unwrap()
}

fn headers(record: &OwnedMessage) -> Vec<String> {
    let all = record.headers().unwrap().iter();
    all.map(|header| format!("{}={}", header.key, text(header.value))).collect()
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn the_key_is_the_event_id_or_the_conversation_on_the_same_partition() {
    let mut bed = ContractTestbed::new(Kind::Kafka).await;
    let topics = bed.config.destinations.clone();
    fill(&bed.session().await, &topics.events, [1]).await;
    bed.config.kafka.key = KafkaKey::Conversation;
    let session = bed.session().await;
    fill(&session, &topics.events, [2]).await;

    let records = Client::of(&bed.config).read(topics.events.name(), 2).await;
    assert_eq!(records[0].partition(), records[1].partition());
    assert_eq!([text(records[0].key()), text(records[1].key())], ["1", "one-conversation"]);
    assert_eq!(
        headers(&records[1]),
        [
            "ce_specversion=1.0",
            "ce_id=2",
            "ce_type=message.received",
            "ce_source=/relay/agents/agent-1",
            "ce_agent=support",
            "content-type=application/json",
        ]
    );

    let (log, events) = (session.log().unwrap(), &topics.events);
    let end = log.offsets(events, SeekPosition::End).await.unwrap();
    let mut stored = log.read(events, &Offsets::default(), &end, Detail::Headers).await.unwrap();
    for id in ["1", "2"] {
        assert_eq!(next(&mut stored).await.message.id.unwrap(), id);
    }
}

#[tokio::test]
#[ignore = "needs Kafka's Java producer"]
async fn a_conversation_gets_the_partition_that_a_java_producer_gives_it() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let topics = &bed.config.destinations;
    let (client, topic) = (Client::of(&bed.config), topics.events.name());
    client.create(topic, 11, &[]).await;
    let keys: Vec<_> = (1..=60)
        .map(|length| "chat_é😀9f".chars().cycle().take(length).collect::<String>())
        .collect();

    let mut input = tempfile::NamedTempFile::new().unwrap();
    keys.iter().for_each(|key| writeln!(input, "{key}\t{key}").unwrap());
    let mut java = Command::new("java");
    java.arg("-Dfile.encoding=UTF-8")
        .args(["-cp", &format!("{}/*", kafka_jar_folder())])
        .args(["org.apache.kafka.tools.ConsoleProducer", "--topic", topic])
        .args(["--bootstrap-server", &bed.config.servers[0]])
        .args(["--reader-property", "parse.key=true"])
        .stdin(input.reopen().unwrap());
    run_blocking(move || stdout_of(&mut java)).await;

    let session = bed.session().await;
    let publish = |(id, key): (usize, &String)| {
        let message =
            Message { order_key: Some(key.clone()), body: key.clone().into(), ..event(id) };
        session.publish(&topics.events, message)
    };
    soon(try_join_all(keys.iter().enumerate().map(publish))).await.unwrap();

    let mut partitions = HashMap::new();
    for record in client.read(topic, 2 * keys.len()).await {
        let first = partitions.entry(text(record.payload())).or_insert(record.partition());
        assert_eq!(*first, record.partition());
    }
    assert_eq!(partitions.len(), keys.len());
}

fn kafka_jar_folder() -> String {
    stdout_of(Command::new(in_checkout("tests/install")).arg("kafka")).trim_end().into()
}

#[tokio::test]
#[ignore = "needs Kafka"]
async fn a_users_command_has_no_id_and_survives_unreadable_headers() {
    let bed = ContractTestbed::new(Kind::Kafka).await;
    let topics = &bed.config.destinations;
    let (session, _lease) = bed.leader().await;
    let topic = topics.commands.name();
    let headers = OwnedHeaders::new()
        .insert(Header { key: "binary", value: Some(&[0xff_u8, 0xfe]) })
        .insert(Header { key: "null", value: None::<&str> })
        .insert(Header { key: "TraceParent", value: Some("kept") });
    let record = FutureRecord::to(topic).key("chat-1").payload("1").headers(headers);
    Client::of(&bed.config).send(record).await;
    produce_with_header_name(&bed.config.servers[0], topic, b"\xff", b'2').await;

    let mut commands = session.consume(&topics.commands, 10).await.unwrap();
    let first = next(&mut commands.deliveries).await.stored.message;
    assert_eq!(first.id, None);
    assert_eq!(first.headers, [("traceparent".into(), "kept".into())]);
    assert_eq!(delivered(&mut commands, 1).await, [2]);
}

/// Sends a raw Produce request (version 3). Rust's client takes only UTF-8 header names, but C's
/// takes any.
async fn produce_with_header_name(server: &str, topic: &str, name: &[u8; 1], body: u8) {
    let record = [20, 0, 0, 0, 1, 2, body, 2, 2, name[0], 0];
    let time = jiff::Timestamp::now().as_millisecond().to_be_bytes();
    let checked = [&[0; 6][..], &time, &time, &[0xff; 14], &[0, 0, 0, 1], &record].concat();
    let crc32c = !checked.iter().fold(!0_u32, |crc, byte| {
        (0..8).fold(crc ^ u32::from(*byte), |crc, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78))
    });
    let sized = |parts: &[&[u8]]| {
        [&(parts.concat().len() as u32).to_be_bytes()[..], &parts.concat()].concat()
    };
    let batch = sized(&[&[0; 8], &sized(&[&[0, 0, 0, 0, 2], &crc32c.to_be_bytes(), &checked])]);
    let request_header = [0, 0, 0, 3, 0, 0, 0, 1, 0, 0];
    let no_transaction_acks_timeout = [0xff, 0xff, 0, 1, 0, 0, 0x27, 0x10];
    let one_topic = [&[0, 0, 0, 1, 0, topic.len() as u8], topic.as_bytes()].concat();
    let partition_zero = [0, 0, 0, 1, 0, 0, 0, 0];
    let request = sized(&[
        &request_header,
        &no_transaction_acks_timeout,
        &one_topic,
        &partition_zero,
        &batch,
    ]);

    let mut socket = TcpStream::connect(server).await.unwrap();
    socket.write_all(&request).await.unwrap();
    let mut response = vec![0; socket.read_u32().await.unwrap() as usize];
    socket.read_exact(&mut response).await.unwrap();
    assert_eq!(response[4 + one_topic.len() + partition_zero.len()..][..2], [0, 0], "error code");
}
