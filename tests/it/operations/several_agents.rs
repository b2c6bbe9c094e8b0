//! Several agents in one process, where one's trouble must stop no other.

use relay_bridge::sim::{Effect, Fault, Route, Via, WEBHOOK_SECRET};
use serde_json::json;

use crate::support::{Record, TEST_TIMEOUT, Testbed, Topic};

#[tokio::test]
async fn each_agent_has_its_own_transport_and_a_revoked_token_stops_no_other() {
    let bed = Testbed::on_sqlite().await.with_agents(3);
    let agents = bed.sim.agents();
    agents[2].revoke_token();
    let setup = bed.setup.clone().set("agents.1.webhook_secret", WEBHOOK_SECRET);
    let bridge = setup.lead().await;
    let url = format!("{}/agent-2", bridge.webhook_url());
    agents[1].add_webhook(&url, WEBHOOK_SECRET).unwrap();
    bridge.wait_agent_state("agent-3", "blocked").await;

    let waiting = agents[2].conversation("bo");
    let command = json!({"agent": "agent-3", "conversation_id": waiting.id(), "text": "later"});
    bed.publish_command(&command).await;
    for (agent, via) in agents.iter().zip([Via::Socket, Via::Webhook]) {
        bridge.wait_agent_state(agent.handle(), "working").await;
        bed.round_trip(agent).await;
        assert_eq!(agent.events()[0].acknowledged.unwrap().1, via);
    }
    bridge.wait_role("leader").await;

    bed.write_secret("agent-3", &agents[2].rotate_token());
    assert_eq!(agents[2].wait_sent(1, TEST_TIMEOUT).await.unwrap()[0].text, "later");
    bed.round_trip(&agents[2]).await;
    let mut events = Topic::open(&bed.broker, "events").await;
    let names = events.all().await.iter().flat_map(|it| it.attribute("agent"));
    assert_eq!(names.collect::<Vec<_>>(), ["agent-1", "agent-2", "agent-3"]);
}

#[tokio::test]
async fn one_agents_backlog_of_commands_stops_no_other() {
    let bed = Testbed::on_sqlite().await.with_agents(2);
    let [slow, other] = &bed.sim.agents()[..] else {
        panic!("there are two agents");
    };
    let stuck = bed.sim.inject(Fault::new(Route::Send, Effect::Hang).agent(slow));
    let bridge = bed.setup.clone().set("outbound.pace", false).lead().await;
    let backlog = (0..300).map(|n| {
        let person = slow.conversation(&format!("person-{n}"));
        Record::from(&json!({"agent": "agent-1", "conversation_id": person.id(), "text": "hi"}))
    });
    Topic::open(&bed.broker, "outbound").await.publish(backlog).await;
    bridge.wait_metric("commands_waiting", 300).await;

    bed.round_trip(other).await;
    assert_eq!(slow.counts().sent, 0);
    stuck.clear();
    assert_eq!(slow.wait_sent(300, TEST_TIMEOUT).await.unwrap().len(), 300);
}
