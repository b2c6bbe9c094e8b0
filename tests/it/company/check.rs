use async_nats::jetstream::stream::{Config, StorageType};
use relay_bridge::sim::{Generation, Options, WEBHOOK_SECRET};
use serde_json::json;

use super::{Site, run};
use crate::support::bridge::http_client;
use crate::support::ports::free_port;
use crate::support::{self, Kind, PATIENCE, Server, TestBroker, Topic, on_every_broker};

const HOOK: &str = "https://bridge.example/webhooks/relay";

on_every_broker!(it_passes_and_creates_and_consumes_nothing);

async fn it_passes_and_creates_and_consumes_nothing(kind: Kind) {
    let site = Site::on(kind).await;
    let passed = run(&site.setup, "check").await.exits(0);
    passed.says(&["ok", "token", "@agent-1"]);
    let only_existing = site.setup.clone().set("broker.create", false);
    let missing = run(&only_existing, "check").await.exits(1);
    missing.says(&["fix:"]);

    assert!(site.setup.lead().await.terminate().await.success());
    let (agent, person) = (site.sim.agent(), site.sim.agent().conversation("ana"));
    let waiting = json!({"conversation_id": person.id(), "text": "still here"});
    site.command(&waiting).await;
    run(&only_existing, "check").await.exits(0);
    for destination in ["events", "results", "dead-letters"] {
        assert!(
            Topic::open(&site.broker, destination)
                .await
                .all()
                .await
                .is_empty()
        );
    }
    assert_eq!(agent.counts().sent, 0);
    let _bridge = site.setup.lead().await;
    let sent = agent.wait_sent(1, PATIENCE).await.unwrap();
    assert_eq!(sent[0].text, "still here");
}

#[tokio::test]
async fn it_names_each_generation_and_takes_no_event() {
    for (generation, name, transport) in [
        (Generation::Current, "current", "websocket"),
        (Generation::Cursor, "cursor", "poll"),
        (Generation::After, "after", "poll"),
    ] {
        let site = Site::new(
            Options::quiet(generation),
            TestBroker::shared(Kind::Sqlite).await,
        );
        site.sim.agent().conversation("ana").say("hi");
        (run(&site.setup, "check").await.exits(0))
            .says(&["generation", name])
            .says(&["transport", transport]);
        let counts = site.sim.agent().counts();
        assert_eq!((counts.deliveries, counts.sockets_opened), (0, 0));
        assert!(site.sim.requests().iter().all(|it| it.method == "GET"));
    }
}

#[tokio::test]
async fn it_goes_on_after_a_wrong_token_and_finds_the_broker_down() {
    let site = Site::embedded().await;
    let setup = (site.setup.env("RELAY_AGENT_TOKEN", "rly_live_wrong"))
        .set("broker.url", Kind::Nats.url([free_port()]));
    (run(&setup, "check").await.exits(1))
        .says(&["FAIL", "token", "401"])
        .says(&["fix:", "wrong or revoked"])
        .says(&["FAIL", "broker", "unavailable"])
        .says(&["2 problems"]);
    let report = &run(&setup, "check --json").await.exits(1).json_lines()[0];
    let token = &report["steps"][1];
    assert_eq!(report["ok"], false);
    assert_eq!([&token["subject"], &token["result"]], ["token", "failed"]);
    assert!(token["fix"].is_string());
}

#[tokio::test]
async fn a_mistake_in_one_part_of_the_configuration_leaves_the_other_checked() {
    let site = Site::embedded().await;
    (run(&site.setup, "check --broker mqtt://h").await.exits(2))
        .says(&["FAIL", "configuration", "broker.url"])
        .says(&["ok", "token"])
        .says(&["skip", "broker"]);
}

#[tokio::test]
async fn it_names_a_subscription_that_blocks_the_socket() {
    let site = Site::embedded().await;
    let hook = format!("http://127.0.0.1:{}/", free_port());
    site.sim.agent().add_webhook(&hook, WEBHOOK_SECRET).unwrap();
    (run(&site.setup, "check").await.exits(1))
        .says(&["FAIL", "transport", "has a webhook"])
        .says(&["fix:", "webhook delete"]);
}

#[tokio::test]
async fn webhooks_need_a_subscription_to_every_type_that_is_not_excluded() {
    let site = Site::embedded().await;
    let setup = site.setup.clone().webhooks();
    (run(&setup, "check").await.exits(1)).says(&["FAIL", "no active subscription"]);

    let narrow = http_client()
        .post(format!("{}/v1/webhook-subscriptions", site.sim.url()))
        .bearer_auth(site.sim.agent().token())
        .json(&json!({"target_url": HOOK, "subscribed_events": ["message.received"]}));
    narrow.send().await.unwrap().error_for_status().unwrap();
    (run(&setup, "check").await.exits(1)).says(&["FAIL", "will not deliver message.sent"]);
    let excluding = setup.clone().set("events.exclude", "*");
    run(&excluding, "check").await.exits(0);

    run(&setup, &format!("webhook register {HOOK}"))
        .await
        .exits(0);
    (run(&setup, "check").await.exits(0)).says(&["subscription", "covers every type"]);
}

#[tokio::test]
async fn it_names_a_prefix_that_serves_another_relay() {
    let site = Site::embedded().await;
    site.give_prefix_to("https://relay.example").await;
    (run(&site.setup, "check").await.exits(1)).says(&["FAIL", "origin", "https://relay.example"]);
}

#[tokio::test]
async fn forty_agents_take_a_few_lines_and_the_failing_one_is_named() {
    let site = Site::embedded().await.with_agents(40);
    site.sim.agents()[16].revoke_token();
    let checked = (run(&site.setup, "check").await.exits(1))
        .says(&["ok", "token", "39 agents"])
        .says(&["FAIL", "token", "agent-17:"]);
    assert!(checked.stdout.lines().count() < 15, "{}", checked.stdout);
}

#[tokio::test]
async fn requirements_need_no_token_and_no_server_and_come_alone() {
    let site = Site::embedded().await;
    let setup = (site.setup.env("RELAY_AGENT_TOKEN", ""))
        .set("broker.url", Kind::RabbitMq.url([free_port()]));
    let printed = run(&setup, "check --requirements").await.exits(0);
    let definitions: serde_json::Value = serde_json::from_str(&printed.stdout).unwrap();
    assert!(definitions["queues"].is_array());
    assert!(site.sim.requests().is_empty());
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn it_says_how_to_turn_jetstream_on() {
    let off = support::Options::default().config("jetstream: false");
    let server = Server::start_with(Kind::Nats, off).await;
    let site = Site::new(Options::default(), server.broker());
    (run(&site.setup, "check").await.exits(1))
        .says(&["FAIL", "JetStream is turned off"])
        .says(&["fix:", "-js"]);
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn it_names_a_setting_that_breaks_a_promise() {
    let site = Site::on(Kind::Nats).await;
    let client = async_nats::connect(&site.broker.url).await.unwrap();
    let forgetful = Config {
        name: site.broker.prefix.clone(),
        subjects: vec![format!("{}.outbound", site.broker.prefix)],
        storage: StorageType::Memory,
        ..Config::default()
    };
    let jetstream = async_nats::jetstream::new(client);
    jetstream.create_stream(forgetful).await.unwrap();
    (run(&site.setup, "check").await.exits(1)).says(&["FAIL", ".outbound", "memory"]);
}
