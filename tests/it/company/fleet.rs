//! Several agents in one process, their secrets, and which of their events are kept.

use relay_bridge::sim::{Effect, Fault, Route, Via, WEBHOOK_SECRET};
use serde_json::json;

use super::{Site, lines_with, wait_metric, wait_state};
use crate::support::{Kind, PATIENCE, Record, Topic, eventually};

const NEXT_SECRET: &str = "whsec_dGhlIHNlY3JldCB0aGF0IGNvbWVzIG5leHQgaW4gbGluZQ==";

#[tokio::test]
async fn each_agent_has_its_own_transport_and_a_revoked_token_stops_no_other() {
    let site = Site::embedded().await.with_agents(3);
    let agents = site.sim.agents();
    agents[2].revoke_token();
    let setup = site
        .setup
        .clone()
        .set("agents.1.webhook_secret", WEBHOOK_SECRET);
    let bridge = setup.lead().await;
    let url = format!("{}/agent-2", bridge.webhook_url());
    agents[1].add_webhook(&url, WEBHOOK_SECRET).unwrap();
    wait_state(&bridge, "agent-3", "blocked").await;

    let waiting = agents[2].conversation("bo");
    let command = json!({"agent": "agent-3", "conversation_id": waiting.id(), "text": "later"});
    site.command(&command).await;
    for (agent, via) in agents.iter().zip([Via::Socket, Via::Webhook]) {
        wait_state(&bridge, agent.handle(), "working").await;
        site.converse(agent).await;
        assert_eq!(agent.events()[0].acknowledged.unwrap().1, via);
    }
    bridge.wait_role("leader").await;

    site.write_secret("agent-3", &agents[2].rotate_token());
    assert_eq!(
        agents[2].wait_sent(1, PATIENCE).await.unwrap()[0].text,
        "later"
    );
    site.converse(&agents[2]).await;
    let mut events = Topic::open(&site.broker, "events").await;
    let names = events
        .all()
        .await
        .iter()
        .flat_map(|it| it.attribute("agent"));
    assert_eq!(names.collect::<Vec<_>>(), ["agent-1", "agent-2", "agent-3"]);
}

#[tokio::test]
async fn one_agents_backlog_of_commands_stops_no_other() {
    let site = Site::embedded().await.with_agents(2);
    let [slow, other] = &site.sim.agents()[..] else {
        panic!("there are two agents");
    };
    let stuck = (site.sim).inject(Fault::new(Route::Send, Effect::Hang).agent(slow));
    let bridge = site.setup.clone().set("outbound.pace", false).lead().await;
    let backlog = (0..300).map(|n| {
        let person = slow.conversation(&format!("person-{n}"));
        Record::from(&json!({"agent": "agent-1", "conversation_id": person.id(), "text": "hi"}))
    });
    Topic::open(&site.broker, "outbound")
        .await
        .publish(backlog)
        .await;
    wait_metric(&bridge, "commands_waiting", 300).await;

    site.converse(other).await;
    assert_eq!(slow.counts().sent, 0);
    stuck.clear();
    assert_eq!(slow.wait_sent(300, PATIENCE).await.unwrap().len(), 300);
}

#[tokio::test]
async fn a_webhook_secret_is_rotated_through_its_file_and_costs_no_event() {
    let site = Site::embedded().await;
    let file = site.write_secret("webhook", WEBHOOK_SECRET);
    let setup = site
        .setup
        .clone()
        .set("webhook.secret_file", file.display());
    let (bridge, agent) = (setup.lead().await, site.sim.agent());
    let webhook = agent
        .add_webhook(&bridge.webhook_url(), WEBHOOK_SECRET)
        .unwrap();
    site.converse(&agent).await;

    let refused = r#"webhook_signatures_refused_total{agent="default"}"#;
    webhook.set_secrets(&[NEXT_SECRET]).unwrap();
    agent
        .conversation("ana")
        .say("signed before the bridge knows how");
    wait_metric(&bridge, refused, 1).await;
    site.write_secret("webhook", NEXT_SECRET);
    assert_eq!(agent.wait_acknowledged(PATIENCE).await.unwrap().lost, 0);

    let failures = agent.counts().webhook_failures;
    webhook.set_secrets(&[WEBHOOK_SECRET]).unwrap();
    let stale = agent
        .conversation("ana")
        .say("signed with the retired secret");
    eventually("a refusal", PATIENCE, async || {
        agent.counts().webhook_failures > failures
    })
    .await;
    assert!(!agent.is_acknowledged(&stale));
    assert_eq!(
        lines_with(&bridge.log(), &["webhooks are accepted again"]),
        1
    );
}

/// Emits three types, and returns those that `destination` then holds.
async fn kept_of_three(site: &Site, destination: &str) -> Vec<String> {
    let (agent, person) = (site.sim.agent(), site.sim.agent().conversation("ana"));
    for event_type in ["chat.typing_indicator.started", "reaction.added"] {
        person.emit(event_type, &json!({"chat_id": person.id()}));
    }
    person.say("hi");
    assert_eq!(agent.wait_acknowledged(PATIENCE).await.unwrap().lost, 0);
    types_in(site, destination).await
}

async fn types_in(site: &Site, destination: &str) -> Vec<String> {
    let mut topic = Topic::open(&site.broker, destination).await;
    let types = topic.all().await.iter().flat_map(|it| it.attribute("type"));
    types.map(str::to_owned).collect()
}

#[tokio::test]
async fn an_excluded_type_is_acknowledged_and_counted_and_relay_is_not_asked_to_filter() {
    let site = Site::embedded().await;
    let setup = site
        .setup
        .clone()
        .set("events.exclude", "chat.typing_indicator.*");
    let bridge = setup.lead().await;
    assert_eq!(
        kept_of_three(&site, "events").await,
        ["reaction.added", "message.received"]
    );
    assert_eq!(bridge.status().await["totals"]["events_excluded"], 1);
    assert!(site.sim.requests().iter().all(|it| it.query.is_empty()));
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn each_rabbitmq_queue_gets_the_types_that_it_binds_and_the_rest_count_as_excluded() {
    let site = Site::on(Kind::RabbitMq).await;
    let setup = (site.setup.clone())
        .set(
            "rabbitmq.queues.0.name",
            format!("{}.bot", site.broker.prefix),
        )
        .set("rabbitmq.queues.0.bindings", "message.*")
        .set(
            "rabbitmq.queues.1.name",
            format!("{}.audit", site.broker.prefix),
        )
        .set("rabbitmq.queues.1.bindings", "message.*,reaction.#");
    let bridge = setup.lead().await;
    assert_eq!(kept_of_three(&site, "bot").await, ["message.received"]);
    assert_eq!(
        types_in(&site, "audit").await,
        ["reaction.added", "message.received"]
    );
    assert_eq!(bridge.status().await["totals"]["events_excluded"], 1);
}
