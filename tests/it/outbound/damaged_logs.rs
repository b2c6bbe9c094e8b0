//! A log goes back, as after a restore or a power cut, or loses commands that were waiting.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rdkafka::producer::FutureRecord;
use relay_bridge::internals::config::BrokerConfig;
use relay_bridge::sim::{Conversation, Effect};

use super::requests::{allowing_every_write, voice_memo};
use super::testbed::{OutboundTestbed, text, texts, wait_hits};
use crate::contract::removals::remove_first;
use crate::kafka::client::Client;
use crate::support::servers::Signal;
use crate::support::tools::{python, run_blocking, stdout_of};
use crate::support::{Kind, Server, TEST_TIMEOUT, Topic, eventually};

/// A stopped bridge with seven commands waiting, which is where its log will go back to.
async fn seven_waiting(mut bed: OutboundTestbed) -> (OutboundTestbed, Vec<Conversation>) {
    let people = bed.people(2);
    bed.bridge.terminate().await;
    bed.publish_numbered(&people, 0..7).await;
    (bed, people)
}

/// Sends those and three more. The handover saves how far the bridge has come.
async fn send_ten((bed, people): &mut (OutboundTestbed, Vec<Conversation>)) {
    bed.reconnect().await;
    bed.bridge.restart();
    bed.publish_numbered(people, 7..10).await;
    bed.assert_dealt(people, 10).await;
    bed.bridge.terminate().await;
}

async fn freeze_while_leading(bed: &mut OutboundTestbed) {
    bed.bridge.restart();
    bed.bridge.wait_role("leader").await;
    bed.bridge.process.signal(Signal::SIGSTOP);
}

/// Five new commands take the lost ones' offsets before the bridge looks again.
async fn five_more_are_sent_once((bed, people): &mut (OutboundTestbed, Vec<Conversation>)) {
    bed.reconnect().await;
    bed.publish_numbered(people, 10..15).await;
    match bed.bridge.process.is_running() {
        true => bed.bridge.process.signal(Signal::SIGCONT),
        false => bed.bridge.restart(),
    }
    bed.assert_dealt(people, 15).await;
    let totals = bed.bridge.status().await["totals"].take();
    assert_eq!(totals["commands_sent"], 5);
    assert_eq!(totals["commands_removed"], 0);
}

/// A partition's file and its present length.
fn segment(server: &Server, bed: &OutboundTestbed, topic: &str) -> (PathBuf, u64) {
    let folder = format!("data/{}.{topic}-0", bed.broker.prefix);
    let path = server.dir().join(folder).join("00000000000000000000.log");
    let length = fs::metadata(&path).unwrap().len();
    (path, length)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn kafka_loses_its_last_commands() {
    let mut server = Server::start(Kind::Kafka).await;
    let start = async || seven_waiting(OutboundTestbed::on(server.broker()).await).await;
    let (mut down, mut running, mut stateless) = tokio::join!(start(), start(), start());
    let lost = [
        segment(&server, &down.0, "outbound"),
        segment(&server, &running.0, "outbound"),
        segment(&server, &stateless.0, "outbound"),
        // The group's offset is then all that has come further.
        segment(&server, &stateless.0, "state"),
    ];
    tokio::join!(send_ten(&mut down), send_ten(&mut running), send_ten(&mut stateless));
    freeze_while_leading(&mut running.0).await;
    server.kill();
    for (path, length) in lost {
        let file = File::options().write(true).open(path).unwrap();
        file.set_len(length).unwrap();
    }
    server.restart().await;
    tokio::join!(
        five_more_are_sent_once(&mut down),
        five_more_are_sent_once(&mut running),
        five_more_are_sent_once(&mut stateless)
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn nats_streams_of_commands_are_restored_from_a_backup() {
    let mut server = Server::start(Kind::Nats).await;
    let (keeping, client) = (server.broker(), async_nats::connect(server.url()).await);
    let with_limits_retention = async_nats::jetstream::stream::Config {
        name: "KEEPING_OUTBOUND".into(),
        subjects: vec![format!("{}.outbound", keeping.prefix)],
        ..Default::default()
    };
    let jetstream = async_nats::jetstream::new(client.unwrap());
    jetstream.create_stream(with_limits_retention).await.unwrap();
    let start = async |broker| seven_waiting(OutboundTestbed::on(broker).await).await;
    let (mut limits, mut work_queue, mut expired) =
        tokio::join!(start(keeping), start(server.broker()), start(server.broker()));

    let with_server_down = async |server: &mut Server, script: &str| {
        server.stop().await;
        let mut shell = Command::new("sh");
        let streams = server.dir().join("data/jetstream/$G/streams");
        stdout_of(shell.args(["-ec", script]).current_dir(streams));
        server.restart().await;
    };
    with_server_down(&mut server, "tar cf ../../../backup *_OUTBOUND").await;
    tokio::join!(send_ten(&mut limits), send_ten(&mut work_queue), send_ten(&mut expired));
    let results = format!("{}.results", expired.0.broker.prefix);
    remove_first(Kind::Nats, &server.url(), &results, 10).await;
    with_server_down(&mut server, "rm -r *_OUTBOUND; tar xf ../../../backup").await;
    tokio::join!(five_more_are_sent_once(&mut limits), five_more_are_sent_once(&mut work_queue));

    // The seven come again, and no result is left to say that they are finished.
    let (bed, people) = &mut expired;
    bed.reconnect().await;
    bed.bridge.restart();
    bed.publish_numbered(people, 10..11).await;
    let results = bed.results(7 + 1).await;
    assert!(results.iter().all(|result| result["status"] == "sent"));
    assert_eq!(bed.agent.counts().sent, 11);
}

#[tokio::test]
#[ignore = "needs Python"]
async fn sqlite_is_restored_under_a_running_bridge() {
    let mut bed = OutboundTestbed::start(Kind::Sqlite).await;
    let (people, file) = (bed.people(2), bed.broker.url.replace("sqlite:", ""));
    let backup = format!("{file}.backup");
    let copy = async |from: &str, to: &str| {
        let script = "import sqlite3, sys; a, b = map(sqlite3.connect, sys.argv[1:]); a.backup(b)";
        let paths = [from, to].map(String::from);
        run_blocking(move || stdout_of(python().args(["-c", script]).args(paths))).await;
    };
    bed.publish_numbered(&people, 0..2).await;
    bed.assert_dealt(&people, 2).await;
    copy(&file, &backup).await;
    let other = bed.agent.conversation("other");
    for _ in 0..3 {
        bed.performed(text(&other, "forgotten")).await;
    }
    copy(&backup, &file).await;
    bed.reconnect().await;
    bed.publish_numbered(&people, 2..7).await;
    bed.assert_dealt(&people, 7).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn results_that_took_the_place_of_lost_ones_are_read_back() {
    let mut bed = OutboundTestbed::start(Kind::Kafka).await;
    let (people, slow) = (bed.people(2), bed.agent.conversation("slow"));
    bed.publish_numbered(&people, 0..3).await;
    bed.assert_dealt(&people, 3).await;
    bed.bridge.terminate().await;
    bed.bridge.restart();
    // Kafka delivers again all that follows an unfinished command.
    let unanswered = bed.fail_sends_to(&slow, Effect::Delay(Duration::from_secs(600)));
    bed.commands.publish([&text(&slow, "first")]).await;
    wait_hits(&unanswered, 1).await;
    bed.publish_numbered(&people, 3..8).await;
    bed.assert_dealt(&people, 8).await;
    bed.bridge.kill();
    unanswered.clear();

    // The log as it would be had it lost the first three before the other five were stored.
    let mut results = Topic::open(&bed.broker, "results").await;
    let five = results.all().await[3..].to_vec();
    let config = BrokerConfig::from_url(&bed.broker.url, &bed.broker.prefix);
    let config = config.unwrap();
    let client = Client::of(&config);
    client.delete(config.destinations.results.name()).await;
    client.create(config.destinations.results.name(), 1, &[]).await;
    Topic::open(&bed.broker, "results").await.publish(five).await;

    bed.reconnect().await;
    bed.bridge.restart();
    for person in people.iter().chain([&slow]) {
        bed.commands.publish([&text(person, "last")]).await;
    }
    bed.results(5 + 4).await;
    bed.wait_holding(0).await;
    assert_eq!(bed.results(0).await.len(), 5 + 4);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn a_new_command_with_a_lost_ones_offset_and_timestamp_is_sent() {
    let mut bed = OutboundTestbed::start(Kind::Kafka).await;
    let (ana, now) = (bed.agent.conversation("ana"), jiff::Timestamp::now());
    let config = BrokerConfig::from_url(&bed.broker.url, &bed.broker.prefix).unwrap();
    let (client, topic) = (Client::of(&config), config.destinations.commands.name());
    let publish = async |words: &str| {
        let command = text(&ana, words).to_string();
        let record = FutureRecord::to(topic).payload(command.as_str());
        client.send(record.timestamp(now.as_millisecond())).await;
    };
    publish("kept").await;
    publish("lost").await;
    bed.results(2).await;
    bed.bridge.terminate().await;
    client.delete(topic).await;
    client.create(topic, 1, &[]).await;
    publish("kept").await;
    publish("new").await;
    bed.bridge.restart();
    bed.results(3).await;
    assert_eq!(texts(&ana), ["kept", "lost", "new"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn commands_that_look_as_old_as_expired_results_each_get_a_result() {
    let mut bed = allowing_every_write(Kind::Kafka).await;
    let (people, ana) = (bed.people(1), bed.agent.conversation("ana"));
    bed.publish_numbered(&people, 0..5).await;
    bed.assert_dealt(&people, 5).await;
    bed.bridge.terminate().await;
    let config = BrokerConfig::from_url(&bed.broker.url, &bed.broker.prefix).unwrap();
    let (client, topic) = (Client::of(&config), config.destinations.commands.name());
    remove_first(Kind::Kafka, &bed.broker.url, config.destinations.results.name(), 5).await;
    client.delete(topic).await;
    client.create(topic, 1, &[]).await;
    let a_minute_ago = jiff::Timestamp::now().as_millisecond() - 60_000;
    let mut commands = vec![text(&ana, "new"); 8];
    commands.insert(0, voice_memo(&ana));
    for command in commands.iter().map(ToString::to_string) {
        let record = FutureRecord::to(topic).payload(command.as_str());
        client.send(record.timestamp(a_minute_ago)).await;
    }
    bed.bridge.restart();
    assert_eq!(bed.results(5 + 9).await[5]["error"]["code"], "in_doubt");
    assert_eq!(texts(&ana), ["new"; 8]);
}

async fn removed_commands_are_shown(kind: Kind) {
    let (mut bed, people) = seven_waiting(OutboundTestbed::start(kind).await).await;
    let name = format!("{}.outbound", bed.broker.prefix);
    remove_first(kind, &bed.broker.url, &name, 4).await;
    bed.bridge.restart();
    bed.results(3).await;
    assert_eq!(texts(&people[0]), ["4", "6"]);

    let (_, metrics) = bed.bridge.get("/metrics").await.unwrap();
    assert!(metrics.contains("\nrelay_bridge_commands_removed_total 4\n"));
    let url = format!("127.0.0.1:{}", bed.bridge.admin_port);
    let mut status = bed.setup.command(&["status", "--url", &url]);
    let printed = run_blocking(move || stdout_of(&mut status)).await;
    assert!(printed.contains("4 commands and 0 inbox"), "{printed}");
    eventually("the warning", TEST_TIMEOUT, async || {
        bed.bridge.log().contains("the broker removed commands")
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka and NATS"]
async fn commands_that_the_broker_removed_show_in_the_log_the_metrics_and_status() {
    let on = removed_commands_are_shown;
    tokio::join!(on(Kind::Kafka), on(Kind::Nats));
}
