//! Which events are kept: `events.exclude`, and the bindings of RabbitMQ's queues.

use serde_json::json;

use crate::support::{Kind, TEST_TIMEOUT, Testbed, Topic};

/// Emits three types, and returns those that `destination` then holds.
async fn kept_of_three(bed: &Testbed, destination: &str) -> Vec<String> {
    let (agent, person) = (bed.sim.agent(), bed.person("ana"));
    for event_type in ["chat.typing_indicator.started", "reaction.added"] {
        person.emit(event_type, &json!({"chat_id": person.id()}));
    }
    person.say("hi");
    assert_eq!(agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap().lost, 0);
    types_in(bed, destination).await
}

async fn types_in(bed: &Testbed, destination: &str) -> Vec<String> {
    let mut topic = Topic::open(&bed.broker, destination).await;
    let types = topic.all().await.iter().flat_map(|it| it.attribute("type"));
    types.map(str::to_owned).collect()
}

#[tokio::test]
async fn an_excluded_type_is_acknowledged_and_counted_and_relay_is_not_asked_to_filter() {
    let bed = Testbed::on_sqlite().await;
    let setup = bed.setup.clone().set("events.exclude", "chat.typing_indicator.*");
    let bridge = setup.lead().await;
    assert_eq!(kept_of_three(&bed, "events").await, ["reaction.added", "message.received"]);
    assert_eq!(bridge.status().await["totals"]["events_excluded"], 1);
    assert!(bed.sim.requests().iter().all(|it| it.query.is_empty()));
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn each_rabbitmq_queue_gets_the_types_that_it_binds_and_the_rest_count_as_excluded() {
    let bed = Testbed::on(Kind::RabbitMq).await;
    let setup = bed
        .setup
        .clone()
        .set("rabbitmq.queues.0.name", format!("{}.bot", bed.broker.prefix))
        .set("rabbitmq.queues.0.bindings", "message.*")
        .set("rabbitmq.queues.1.name", format!("{}.audit", bed.broker.prefix))
        .set("rabbitmq.queues.1.bindings", "message.*,reaction.#");
    let bridge = setup.lead().await;
    assert_eq!(kept_of_three(&bed, "bot").await, ["message.received"]);
    assert_eq!(types_in(&bed, "audit").await, ["reaction.added", "message.received"]);
    assert_eq!(bridge.status().await["totals"]["events_excluded"], 1);
}
