//! The broker goes away, or takes the commands' destination or consumer with it.

use std::time::Duration;

use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions};
use relay_bridge::sim::{self, Effect, Fault, Generation, Route};

use super::restarts::stop_promptly;
use super::results::amqp_channel;
use super::testbed::{OutboundTestbed, UNANSWERED, text, texts, wait_hits};
use crate::support::servers::Signal;
use crate::support::{Kind, Options, Server, TestBroker, on_every_server};

on_every_server!(deleted_commands_are_made_anew_and_do_not_hinder_a_stop);

async fn jetstream(broker: &TestBroker) -> (async_nats::jetstream::Context, String) {
    let client = async_nats::connect(&broker.url).await.unwrap();
    let stream = format!("{}_outbound", broker.prefix).replace(['.', '-'], "_");
    (async_nats::jetstream::new(client), stream.to_uppercase())
}

async fn delete_commands(broker: &TestBroker) {
    let name = format!("{}.outbound", broker.prefix);
    match broker.kind {
        Kind::Kafka => {
            let servers = broker.url.trim_start_matches("kafka://");
            let admin = ClientConfig::new().set("bootstrap.servers", servers).create();
            let admin: AdminClient<_> = admin.unwrap();
            let deleted = admin.delete_topics(&[&name], &AdminOptions::new()).await;
            deleted.unwrap().remove(0).unwrap();
        }
        Kind::Nats => {
            let (jetstream, stream) = jetstream(broker).await;
            jetstream.delete_stream(stream).await.unwrap();
        }
        Kind::RabbitMq => {
            let (_connection, channel) = amqp_channel(&broker.url).await;
            channel.queue_delete(name.into(), Default::default()).await.unwrap();
        }
        Kind::Sqlite => unreachable!(),
    }
}

/// The new destination's positions start again, and must not be taken for finished commands.
async fn deleted_commands_are_made_anew_and_do_not_hinder_a_stop(kind: Kind) {
    let mut bed = OutboundTestbed::start(kind).await;
    let (ana, bo) = (bed.agent.conversation("ana"), bed.agent.conversation("bo"));
    bed.performed(text(&ana, "same")).await;
    let sessions = bed.sessions().await;
    delete_commands(&bed.broker).await;
    bed.wait_session_after(sessions).await;
    bed.reconnect().await;
    bed.performed(text(&ana, "same")).await;

    let in_flight = bed.fail_sends_to(&bo, UNANSWERED);
    bed.commands.publish([&text(&bo, "last"); 50]).await;
    wait_hits(&in_flight, 1).await;
    delete_commands(&bed.broker).await;
    stop_promptly(&mut bed.bridge).await;
    bed.bridge.restart();
    bed.bridge.wait_role("leader").await;
    bed.reconnect().await;
    bed.performed(text(&ana, "same")).await;
    assert_eq!(texts(&ana), ["same"; 3]);
    assert_eq!(texts(&bo), ["last"]);
}

async fn sigterm_while_the_broker_is_down_loses_nothing(server: &mut Server) {
    let mut bed = OutboundTestbed::on(server.broker()).await;
    // RabbitMQ does not recover a queue that it made just before a `kill -9`, and nothing shows
    // when that moment has passed.
    tokio::time::sleep(Duration::from_secs(3)).await;
    let people = bed.people(5);
    bed.sim.inject(Fault::new(Route::Send, Effect::Delay(Duration::from_secs(2))).after(10));
    bed.publish_numbered(&people, 0..200).await;
    bed.wait_sent(12).await;
    server.kill();
    stop_promptly(&mut bed.bridge).await;
    bed.sim.clear_faults();
    server.restart().await;
    bed.bridge.restart();
    bed.reconnect().await;
    bed.assert_dealt(&people, 200).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn commands_outlast_a_kafka_crash() {
    sigterm_while_the_broker_is_down_loses_nothing(&mut Server::start(Kind::Kafka).await).await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn commands_outlast_a_nats_crash_a_lame_duck_and_a_deleted_consumer() {
    let mut server = Server::start(Kind::Nats).await;
    sigterm_while_the_broker_is_down_loses_nothing(&mut server).await;

    let mut bed = OutboundTestbed::on(server.broker()).await;
    let people = bed.people(1);
    for (number, signal) in [Signal::SIGUSR2, Signal::SIGKILL].into_iter().enumerate() {
        server.signal(signal);
        bed.bridge.wait_not_ready("").await;
        server.kill();
        server.restart().await;
        bed.reconnect().await;
        bed.publish_numbered(&people, number..number + 1).await;
        bed.assert_dealt(&people, number + 1).await;
    }

    let in_flight = bed.fail_sends_to(&people[0], UNANSWERED);
    bed.publish_numbered(&people, 2..4).await;
    wait_hits(&in_flight, 1).await;
    in_flight.clear();
    let (jetstream, stream) = jetstream(&bed.broker).await;
    let consumer = format!("relay-bridge-{stream}");
    jetstream.delete_consumer_from_stream(consumer, stream).await.unwrap();
    bed.publish_numbered(&people, 4..6).await;
    bed.assert_dealt(&people, 6).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn commands_outlast_a_rabbitmq_crash_a_lost_connection_and_the_consumer_timeout() {
    let options = Options::default()
        .config("consumer_timeout = 5000")
        .file("advanced.config", "[{rabbit, [{channel_tick_interval, 200}]}].");
    let mut server = Server::start_with(Kind::RabbitMq, options).await;
    sigterm_while_the_broker_is_down_loses_nothing(&mut server).await;

    let (link, url) = server.proxy().await;
    let options = sim::Options::quiet(Generation::Current);
    let bed =
        OutboundTestbed::new(server.broker(), options, |_, setup| setup.set("broker.url", url))
            .await;
    keyless_commands_are_sent_once_through(bed, async |bed| {
        link.cut();
        bed.bridge.wait_not_ready("").await;
        link.heal();
    })
    .await;

    // A queue that the bridge makes overrides the server's timeout. This one does not.
    let broker = server.broker();
    let (_connection, channel) = amqp_channel(&broker.url).await;
    let mut quorum = FieldTable::default();
    quorum.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    let queue = format!("{}.outbound", broker.prefix);
    channel.queue_declare(queue.into(), durable, quorum).await.unwrap();
    keyless_commands_are_sent_once_through(OutboundTestbed::on(broker).await, async |_| {}).await;
}

/// Relay has the second of four commands, and has not said so when the session ends.
async fn keyless_commands_are_sent_once_through(
    mut bed: OutboundTestbed,
    disrupt: impl AsyncFnOnce(&OutboundTestbed),
) {
    let (person, sessions) = (bed.agent.conversation("ana"), bed.sessions().await);
    let in_flight = bed.sim.inject(Fault::new(Route::Send, UNANSWERED).after(1));
    let words = ["same", "same", "other", "same"];
    bed.commands.publish(&words.map(|it| text(&person, it))).await;
    wait_hits(&in_flight, 1).await;
    bed.wait_holding(3).await;
    disrupt(&bed).await;
    bed.wait_session_after(sessions).await;
    in_flight.clear();
    bed.commands.publish([&text(&person, "end")]).await;
    bed.results(5).await;
    bed.wait_sent(5).await;
    assert_eq!(texts(&person), ["same", "same", "other", "same", "end"]);
}
