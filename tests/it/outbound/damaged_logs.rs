//! A log goes back, as after a restore or a power cut, or loses commands that were waiting.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rdkafka::producer::FutureRecord;
use relay_bridge::config::BrokerConfig;
use relay_bridge::sim::{Conversation, Effect};

use super::requests::{allowing_every_write, voice_memo};
use super::rig::{Rig, text, texts, wait_hits};
use crate::contract::losses::remove_first;
use crate::kafka::client::Client;
use crate::support::servers::Signal;
use crate::support::tools::{python, stdout_of, unblocked};
use crate::support::{Kind, PATIENCE, Server, Topic, eventually};

/// A stopped bridge with seven commands waiting, which is where its log will go back to.
async fn seven_waiting(mut rig: Rig) -> (Rig, Vec<Conversation>) {
    let people = rig.people(2);
    rig.bridge.terminate().await;
    rig.publish_numbered(&people, 0..7).await;
    (rig, people)
}

/// Sends those and three more. The handover saves how far the bridge has come.
async fn send_ten((rig, people): &mut (Rig, Vec<Conversation>)) {
    rig.reconnect().await;
    rig.bridge.restart();
    rig.publish_numbered(people, 7..10).await;
    rig.assert_dealt(people, 10).await;
    rig.bridge.terminate().await;
}

async fn freeze_while_leading(rig: &mut Rig) {
    rig.bridge.restart();
    rig.bridge.wait_role("leader").await;
    rig.bridge.process.signal(Signal::SIGSTOP);
}

/// Five new commands take the lost ones' offsets before the bridge looks again.
async fn five_more_are_sent_once((rig, people): &mut (Rig, Vec<Conversation>)) {
    rig.reconnect().await;
    rig.publish_numbered(people, 10..15).await;
    match rig.bridge.process.is_running() {
        true => rig.bridge.process.signal(Signal::SIGCONT),
        false => rig.bridge.restart(),
    }
    rig.assert_dealt(people, 15).await;
    let totals = rig.bridge.status().await["totals"].take();
    assert_eq!(totals["commands_sent"], 5);
    assert_eq!(totals["commands_removed"], 0);
}

/// A partition's file and its present length.
fn segment(server: &Server, rig: &Rig, topic: &str) -> (PathBuf, u64) {
    let folder = format!("data/{}.{topic}-0", rig.broker.prefix);
    let path = server.dir().join(folder).join("00000000000000000000.log");
    let length = fs::metadata(&path).unwrap().len();
    (path, length)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn kafka_loses_its_last_commands() {
    let mut server = Server::start(Kind::Kafka).await;
    let start = async || seven_waiting(Rig::on(server.broker()).await).await;
    let (mut down, mut running, mut stateless) = tokio::join!(start(), start(), start());
    let lost = [
        segment(&server, &down.0, "outbound"),
        segment(&server, &running.0, "outbound"),
        segment(&server, &stateless.0, "outbound"),
        // The group's offset is then all that has come further.
        segment(&server, &stateless.0, "state"),
    ];
    tokio::join!(
        send_ten(&mut down),
        send_ten(&mut running),
        send_ten(&mut stateless)
    );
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
    (jetstream.create_stream(with_limits_retention).await).unwrap();
    let start = async |broker| seven_waiting(Rig::on(broker).await).await;
    let (mut limits, mut work_queue, mut expired) = tokio::join!(
        start(keeping),
        start(server.broker()),
        start(server.broker())
    );

    let with_server_down = async |server: &mut Server, script: &str| {
        server.stop().await;
        let mut shell = Command::new("sh");
        let streams = server.dir().join("data/jetstream/$G/streams");
        stdout_of(shell.args(["-ec", script]).current_dir(streams));
        server.restart().await;
    };
    with_server_down(&mut server, "tar cf ../../../backup *_OUTBOUND").await;
    tokio::join!(
        send_ten(&mut limits),
        send_ten(&mut work_queue),
        send_ten(&mut expired)
    );
    let results = format!("{}.results", expired.0.broker.prefix);
    remove_first(Kind::Nats, &server.url(), &results, 10).await;
    with_server_down(&mut server, "rm -r *_OUTBOUND; tar xf ../../../backup").await;
    tokio::join!(
        five_more_are_sent_once(&mut limits),
        five_more_are_sent_once(&mut work_queue)
    );

    // The seven come again, and no result is left to say that they are finished.
    let (rig, people) = &mut expired;
    rig.reconnect().await;
    rig.bridge.restart();
    rig.publish_numbered(people, 10..11).await;
    let results = rig.results(7 + 1).await;
    assert!(results.iter().all(|result| result["status"] == "sent"));
    assert_eq!(rig.agent.counts().sent, 11);
}

#[tokio::test]
#[ignore = "needs Python"]
async fn sqlite_is_restored_under_a_running_bridge() {
    let mut rig = Rig::start(Kind::Sqlite).await;
    let (people, file) = (rig.people(2), rig.broker.url.replace("sqlite:", ""));
    let backup = format!("{file}.backup");
    let copy = async |from: &str, to: &str| {
        let script = "import sqlite3, sys; a, b = map(sqlite3.connect, sys.argv[1:]); a.backup(b)";
        let paths = [from, to].map(String::from);
        unblocked(move || stdout_of(python().args(["-c", script]).args(paths))).await;
    };
    rig.publish_numbered(&people, 0..2).await;
    rig.assert_dealt(&people, 2).await;
    copy(&file, &backup).await;
    let other = rig.agent.conversation("other");
    for _ in 0..3 {
        rig.performed(text(&other, "forgotten")).await;
    }
    copy(&backup, &file).await;
    rig.reconnect().await;
    rig.publish_numbered(&people, 2..7).await;
    rig.assert_dealt(&people, 7).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn results_that_took_the_place_of_lost_ones_are_read_back() {
    let mut rig = Rig::start(Kind::Kafka).await;
    let (people, slow) = (rig.people(2), rig.agent.conversation("slow"));
    rig.publish_numbered(&people, 0..3).await;
    rig.assert_dealt(&people, 3).await;
    rig.bridge.terminate().await;
    rig.bridge.restart();
    // Kafka delivers again all that follows an unfinished command.
    let unanswered = rig.fail_sends_to(&slow, Effect::Delay(Duration::from_secs(600)));
    rig.commands.publish([&text(&slow, "first")]).await;
    wait_hits(&unanswered, 1).await;
    rig.publish_numbered(&people, 3..8).await;
    rig.assert_dealt(&people, 8).await;
    rig.bridge.kill();
    unanswered.clear();

    // The log as it would be had it lost the first three before the other five were stored.
    let mut results = Topic::open(&rig.broker, "results").await;
    let five = results.all().await[3..].to_vec();
    let config = BrokerConfig::from_url(&rig.broker.url, &rig.broker.prefix);
    let config = config.unwrap();
    let client = Client::of(&config);
    client.delete(config.destinations.results.name()).await;
    client
        .create(config.destinations.results.name(), 1, &[])
        .await;
    Topic::open(&rig.broker, "results")
        .await
        .publish(five)
        .await;

    rig.reconnect().await;
    rig.bridge.restart();
    for person in people.iter().chain([&slow]) {
        rig.commands.publish([&text(person, "last")]).await;
    }
    rig.results(5 + 4).await;
    rig.wait_holding(0).await;
    assert_eq!(rig.results(0).await.len(), 5 + 4);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn a_new_command_with_a_lost_ones_offset_and_timestamp_is_sent() {
    let mut rig = Rig::start(Kind::Kafka).await;
    let (ana, now) = (rig.agent.conversation("ana"), jiff::Timestamp::now());
    let config = BrokerConfig::from_url(&rig.broker.url, &rig.broker.prefix).unwrap();
    let (client, topic) = (Client::of(&config), config.destinations.commands.name());
    let publish = async |words: &str| {
        let command = text(&ana, words).to_string();
        let record = FutureRecord::to(topic).payload(command.as_str());
        client.send(record.timestamp(now.as_millisecond())).await;
    };
    publish("kept").await;
    publish("lost").await;
    rig.results(2).await;
    rig.bridge.terminate().await;
    client.delete(topic).await;
    client.create(topic, 1, &[]).await;
    publish("kept").await;
    publish("new").await;
    rig.bridge.restart();
    rig.results(3).await;
    assert_eq!(texts(&ana), ["kept", "lost", "new"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka"]
async fn commands_that_look_as_old_as_expired_results_each_get_a_result() {
    let mut rig = allowing_every_write(Kind::Kafka).await;
    let (people, ana) = (rig.people(1), rig.agent.conversation("ana"));
    rig.publish_numbered(&people, 0..5).await;
    rig.assert_dealt(&people, 5).await;
    rig.bridge.terminate().await;
    let config = BrokerConfig::from_url(&rig.broker.url, &rig.broker.prefix).unwrap();
    let (client, topic) = (Client::of(&config), config.destinations.commands.name());
    remove_first(
        Kind::Kafka,
        &rig.broker.url,
        config.destinations.results.name(),
        5,
    )
    .await;
    client.delete(topic).await;
    client.create(topic, 1, &[]).await;
    let a_minute_ago = jiff::Timestamp::now().as_millisecond() - 60_000;
    let mut commands = vec![text(&ana, "new"); 8];
    commands.insert(0, voice_memo(&ana));
    for command in commands.iter().map(ToString::to_string) {
        let record = FutureRecord::to(topic).payload(command.as_str());
        client.send(record.timestamp(a_minute_ago)).await;
    }
    rig.bridge.restart();
    assert_eq!(rig.results(5 + 9).await[5]["error"]["code"], "in_doubt");
    assert_eq!(texts(&ana), ["new"; 8]);
}

async fn removed_commands_are_shown(kind: Kind) {
    let (mut rig, people) = seven_waiting(Rig::start(kind).await).await;
    let name = format!("{}.outbound", rig.broker.prefix);
    remove_first(kind, &rig.broker.url, &name, 4).await;
    rig.bridge.restart();
    rig.results(3).await;
    assert_eq!(texts(&people[0]), ["4", "6"]);

    let (_, metrics) = rig.bridge.get("/metrics").await.unwrap();
    assert!(metrics.contains("\nrelay_bridge_commands_removed_total 4\n"));
    let url = format!("127.0.0.1:{}", rig.bridge.admin_port);
    let mut status = rig.setup.command(&["status", "--url", &url]);
    let printed = unblocked(move || stdout_of(&mut status)).await;
    assert!(printed.contains("4 commands and 0 inbox"), "{printed}");
    eventually("the warning", PATIENCE, async || {
        rig.bridge.log().contains("the broker removed commands")
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka and NATS"]
async fn commands_that_the_broker_removed_show_in_the_log_the_metrics_and_status() {
    let on = removed_commands_are_shown;
    tokio::join!(on(Kind::Kafka), on(Kind::Nats));
}
