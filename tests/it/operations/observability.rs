//! Status, logs and traces: what they show, and that they show no secret or body.

use relay_bridge::sim::{Effect, Fault, Options, Route, WEBHOOK_SECRET};
use serde_json::json;

use super::status_of;
use crate::support::command::{lines_with, run};
use crate::support::otlp::Collector;
use crate::support::{
    Kind, Record, Server, TEST_TIMEOUT, Testbed, Topic, eventually, on_every_broker,
};

const PRIVATE: &str = "between-you-and-me";
const PASSWORD: &str = "the-brokers-password";

on_every_broker!(
    no_secret_or_body_shows_at_the_trace_level,
    a_standby_names_the_leader_where_the_broker_can_tell,
);

async fn no_secret_or_body_shows_at_the_trace_level(kind: Kind) {
    let bed = Testbed::on(kind).await.with_agents(2);
    let mut setup =
        bed.setup.clone().env("RUST_LOG", "trace").set("agents.1.webhook_secret", WEBHOOK_SECRET);
    if kind == Kind::Nats {
        setup = setup.set("broker.username", "bridge").set("broker.password", PASSWORD);
    }
    let (mut bridge, agents) = (setup.lead().await, bed.sim.agents());
    let url = format!("{}/agent-2", bridge.webhook_url());
    agents[1].add_webhook(&url, WEBHOOK_SECRET).unwrap();
    for agent in &agents {
        agent.conversation("ana").say(PRIVATE);
        agent.emit_raw("odd", json!({"event_id": [PRIVATE]}).to_string());
        agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap();
    }

    let quoting = json!({"error": {"code": 1005, "message": PRIVATE}}).to_string();
    bed.sim.inject(Fault::new(Route::Send, Effect::body(400, quoting)).times(1));
    let chat = agents[0].conversation("ana");
    let send = json!({"agent": "agent-1", "conversation_id": chat.id(), "text": PRIVATE});
    let wrong = [json!(PRIVATE), json!({PRIVATE: 1}), json!({"action": PRIVATE})];
    let mut commands = Topic::open(&bed.broker, "outbound").await;
    commands.publish([&send, &send].into_iter().chain(&wrong)).await;
    Topic::open(&bed.broker, "results").await.at_least(5).await;
    agents[0].revoke_token();
    bridge.wait_agent_state("agent-1", "blocked").await;

    let mut shown = format!("{:?}", status_of(&setup, &bridge).await.exits(0));
    for command in ["check", "config show", "webhook list", "backfill --since 1h"] {
        shown += &format!("\n{:?}", run(&setup, command).await);
    }
    for path in ["/", "/status", "/metrics", "/readyz"] {
        shown += &bridge.get(path).await.unwrap().1;
    }
    bridge.terminate().await;
    shown += &bridge.log();
    assert!(shown.contains("dead letter"), "the log is among what was searched");
    let (tokens, key) = (agents.iter().map(|it| it.token()), &WEBHOOK_SECRET[6..]);
    for secret in tokens.chain([PRIVATE, PASSWORD, key, "guest:guest"].map(String::from)) {
        assert_eq!(shown.lines().find(|line| line.contains(&secret)), None);
    }
}

async fn a_standby_names_the_leader_where_the_broker_can_tell(kind: Kind) {
    let bed = Testbed::on(kind).await;
    let mut leader = bed.setup.lead().await;
    let name = leader.status().await["instance"].take();
    assert_eq!(leader.status().await["leader"], name);
    let standby = bed.setup.start();
    standby.wait_role("standby").await;
    let named = name.as_str().filter(|_| kind != Kind::RabbitMq);
    let names_it = async || standby.status().await["leader"].as_str() == named;
    eventually("the leader's name", TEST_TIMEOUT, names_it).await;
    (status_of(&bed.setup, &standby).await).has_line(&["Leader", named.unwrap_or("not known")]);

    leader.terminate().await;
    standby.wait_role("leader").await;
    let status = standby.status().await;
    assert_eq!(status["leader"], status["instance"]);
}

#[tokio::test]
async fn a_standby_whose_token_was_revoked_is_not_ready_until_it_has_a_new_one() {
    let bed = Testbed::on_sqlite().await.with_agents(1);
    let (_leader, standby) = (bed.setup.lead().await, bed.setup.start());
    standby.wait_role("standby").await;
    let token = bed.sim.agent().rotate_token();
    standby.wait_not_ready("wrong or revoked").await;
    bed.write_secret("agent-1", &token);
    standby.wait_role("standby").await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn the_log_says_once_what_broke_and_once_that_it_recovered() {
    let mut server = Server::start(Kind::Nats).await;
    let bed = Testbed::new(Options::default(), server.broker());
    let (bridge, agent) = (bed.setup.lead().await, bed.sim.agent());
    bed.round_trip(&agent).await;

    for route in [Route::Socket, Route::Send] {
        bed.sim.inject(Fault::new(route, Effect::status(503)).times(6));
    }
    agent.drop_sockets();
    bed.round_trip(&agent).await;
    bridge.wait_agent_state("default", "working").await;
    server.kill();
    bridge.wait_not_ready("broker").await;
    server.restart().await;
    bridge.wait_role("leader").await;
    bed.round_trip(&agent).await;

    let log = bridge.log();
    for part in ["receiving", "sending", "the broker session"] {
        let stopped = lines_with(&log, &[&format!("{part} has stopped"), "cause", "fix"]);
        let recovered = lines_with(&log, &[&format!("{part} has recovered")]);
        assert_eq!((stopped, recovered), (1, 1), "{part} in\n{log}");
    }
}

#[tokio::test]
async fn one_trace_runs_from_relay_through_the_publish_and_the_reply_to_the_send() {
    let (bed, collector) = (Testbed::on_sqlite().await, Collector::start().await);
    let setup = bed.setup.clone().env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url);
    let mut bridge = setup.lead().await;
    bed.person("ana").say(PRIVATE);
    let mut events = Topic::open(&bed.broker, "events").await;
    let event = &events.at_least(1).await[0];
    let answer = json!({"conversation_id": event.attribute("subject"), "text": PRIVATE});
    let reply = Record {
        headers: [("traceparent".into(), event.headers["traceparent"].clone())].into(),
        ..Record::from(&answer)
    };
    Topic::open(&bed.broker, "outbound").await.publish([reply]).await;
    Topic::open(&bed.broker, "results").await.at_least(1).await;
    bridge.terminate().await;

    let prefix = &bed.broker.prefix;
    let names = [&format!("send {prefix}.events"), &format!("process {prefix}.outbound"), "POST"];
    let [publish, process, send] = names.map(|name| collector.span(name).expect(name));
    for span in [&publish, &process, &send] {
        assert_eq!(event.json()["trace_id"], span.trace_id);
        assert!(!format!("{span:?}").contains(PRIVATE));
    }
    assert_eq!((&process.parent_id, &send.parent_id), (&publish.span_id, &process.span_id));
    assert_eq!(publish.attribute("messaging.message.id"), event.id);
}
