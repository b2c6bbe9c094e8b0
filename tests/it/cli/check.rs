//! Tests `check`.

use async_nats::jetstream::stream::{Config, StorageType};
use relay_bridge::sim::{Generation, Options, WEBHOOK_SECRET};
use serde_json::json;

use crate::support::bridge::http_client;
use crate::support::command::run;
use crate::support::ports::free_port;
use crate::support::{
    self, Kind, Server, TEST_TIMEOUT, TestBroker, Testbed, Topic, on_every_broker,
};

const HOOK: &str = "https://bridge.example/webhooks/relay";

on_every_broker!(it_passes_and_creates_and_consumes_nothing);

async fn it_passes_and_creates_and_consumes_nothing(kind: Kind) {
    let bed = Testbed::on(kind).await;
    let passed = run(&bed.setup, "check").await.exits(0);
    passed.has_line(&["ok", "token", "@agent-1"]);
    let only_existing = bed.setup.clone().set("broker.create", false);
    let missing = run(&only_existing, "check").await.exits(1);
    missing.has_line(&["fix:"]);

    assert!(bed.setup.lead().await.terminate().await.success());
    let (agent, person) = (bed.sim.agent(), bed.person("ana"));
    let waiting = json!({"conversation_id": person.id(), "text": "still here"});
    bed.publish_command(&waiting).await;
    run(&only_existing, "check").await.exits(0);
    for destination in ["events", "results", "dead-letters"] {
        assert!(Topic::open(&bed.broker, destination).await.all().await.is_empty());
    }
    assert_eq!(agent.counts().sent, 0);
    let _bridge = bed.setup.lead().await;
    let sent = agent.wait_sent(1, TEST_TIMEOUT).await.unwrap();
    assert_eq!(sent[0].text, "still here");
}

#[tokio::test]
async fn it_names_each_api_version_and_takes_no_event() {
    for (api_version, name, transport) in [
        (Generation::Current, "current", "websocket"),
        (Generation::Cursor, "cursor", "poll"),
        (Generation::After, "after", "poll"),
    ] {
        let bed = Testbed::new(Options::quiet(api_version), TestBroker::shared(Kind::Sqlite).await);
        bed.person("ana").say("hi");
        (run(&bed.setup, "check").await.exits(0))
            .has_line(&["generation", name])
            .has_line(&["transport", transport]);
        let counts = bed.sim.agent().counts();
        assert_eq!((counts.deliveries, counts.sockets_opened), (0, 0));
        assert!(bed.sim.requests().iter().all(|it| it.method == "GET"));
    }
}

#[tokio::test]
async fn it_goes_on_after_a_wrong_token_and_finds_the_broker_down() {
    let bed = Testbed::on_sqlite().await;
    let setup = bed
        .setup
        .env("RELAY_AGENT_TOKEN", "rly_live_wrong")
        .set("broker.url", Kind::Nats.url([free_port()]));
    (run(&setup, "check").await.exits(1))
        .has_line(&["FAIL", "token", "401"])
        .has_line(&["fix:", "wrong or revoked"])
        .has_line(&["FAIL", "broker", "unavailable"])
        .has_line(&["2 problems"]);
    let report = &run(&setup, "check --json").await.exits(1).json_lines()[0];
    let token = &report["steps"][1];
    assert_eq!(report["ok"], false);
    assert_eq!([&token["subject"], &token["result"]], ["token", "failed"]);
    assert!(token["fix"].is_string());
}

#[tokio::test]
async fn a_mistake_in_one_part_of_the_configuration_leaves_the_other_checked() {
    let bed = Testbed::on_sqlite().await;
    (run(&bed.setup, "check --broker mqtt://h").await.exits(2))
        .has_line(&["FAIL", "configuration", "broker.url"])
        .has_line(&["ok", "token"])
        .has_line(&["skip", "broker"]);
}

#[tokio::test]
async fn it_names_a_subscription_that_blocks_the_socket() {
    let bed = Testbed::on_sqlite().await;
    let hook = format!("http://127.0.0.1:{}/", free_port());
    bed.sim.agent().add_webhook(&hook, WEBHOOK_SECRET).unwrap();
    (run(&bed.setup, "check").await.exits(1))
        .has_line(&["FAIL", "transport", "has a webhook"])
        .has_line(&["fix:", "webhook delete"]);
}

#[tokio::test]
async fn webhooks_need_a_subscription_to_every_type_that_is_not_excluded() {
    let bed = Testbed::on_sqlite().await;
    let setup = bed.setup.clone().webhooks();
    (run(&setup, "check").await.exits(1)).has_line(&["FAIL", "no active subscription"]);

    let narrow = http_client()
        .post(format!("{}/v1/webhook-subscriptions", bed.sim.url()))
        .bearer_auth(bed.sim.agent().token())
        .json(&json!({"target_url": HOOK, "subscribed_events": ["message.received"]}));
    narrow.send().await.unwrap().error_for_status().unwrap();
    (run(&setup, "check").await.exits(1)).has_line(&["FAIL", "will not deliver message.sent"]);
    let excluding = setup.clone().set("events.exclude", "*");
    run(&excluding, "check").await.exits(0);

    run(&setup, &format!("webhook register {HOOK}")).await.exits(0);
    (run(&setup, "check").await.exits(0)).has_line(&["subscription", "covers every type"]);
}

#[tokio::test]
async fn it_names_a_prefix_that_serves_another_relay() {
    let bed = Testbed::on_sqlite().await;
    bed.claim_prefix_for("https://relay.example").await;
    (run(&bed.setup, "check").await.exits(1)).has_line(&[
        "FAIL",
        "origin",
        "https://relay.example",
    ]);
}

#[tokio::test]
async fn forty_agents_take_a_few_lines_and_the_failing_one_is_named() {
    let bed = Testbed::on_sqlite().await.with_agents(40);
    bed.sim.agents()[16].revoke_token();
    let checked = (run(&bed.setup, "check").await.exits(1))
        .has_line(&["ok", "token", "39 agents"])
        .has_line(&["FAIL", "token", "agent-17:"]);
    assert!(checked.stdout.lines().count() < 15, "{}", checked.stdout);
}

#[tokio::test]
async fn requirements_need_no_token_and_no_server_and_come_alone() {
    let bed = Testbed::on_sqlite().await;
    let setup =
        bed.setup.env("RELAY_AGENT_TOKEN", "").set("broker.url", Kind::RabbitMq.url([free_port()]));
    let printed = run(&setup, "check --requirements").await.exits(0);
    let definitions: serde_json::Value = serde_json::from_str(&printed.stdout).unwrap();
    assert!(definitions["queues"].is_array());
    assert!(bed.sim.requests().is_empty());
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn it_says_how_to_turn_jetstream_on() {
    let off = support::Options::default().config("jetstream: false");
    let server = Server::start_with(Kind::Nats, off).await;
    let bed = Testbed::new(Options::default(), server.broker());
    (run(&bed.setup, "check").await.exits(1))
        .has_line(&["FAIL", "JetStream is turned off"])
        .has_line(&["fix:", "-js"]);
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn it_names_a_setting_that_breaks_a_guarantee() {
    let bed = Testbed::on(Kind::Nats).await;
    let client = async_nats::connect(&bed.broker.url).await.unwrap();
    let forgetful = Config {
        name: bed.broker.prefix.clone(),
        subjects: vec![format!("{}.outbound", bed.broker.prefix)],
        storage: StorageType::Memory,
        ..Config::default()
    };
    let jetstream = async_nats::jetstream::new(client);
    jetstream.create_stream(forgetful).await.unwrap();
    (run(&bed.setup, "check").await.exits(1)).has_line(&["FAIL", ".outbound", "memory"]);
}
