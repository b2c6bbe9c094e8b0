//! Exchanges that a bot declared before the bridge could.

use lapin::options::ExchangeDeclareOptions;
use lapin::types::FieldTable;
use lapin::{BasicProperties, Channel, ExchangeKind};
use relay_bridge::internals::broker::BrokerError;
use relay_bridge::internals::config::RabbitMqQueue;
use relay_bridge::sim::{Generation, Options, Sim};

use super::client::*;
use crate::config::finish;
use crate::contract::testbed::*;
use crate::support::diagnostics::inspect;
use crate::support::tools::run_blocking;
use crate::support::{BridgeSetup, Kind, TEST_TIMEOUT, TestBroker, eventually};

pub async fn declare_exchange(client: &Channel, name: &str, kind: &str, durable: bool) {
    let options = ExchangeDeclareOptions { durable, ..Default::default() };
    let kind = ExchangeKind::Custom(kind.into());
    let declared = client.exchange_declare(name.into(), kind, options, FieldTable::default());
    declared.await.unwrap();
}

pub async fn delete_exchange(client: &Channel, name: &str) {
    let deleted = client.exchange_delete(name.into(), Default::default());
    deleted.await.unwrap();
}

async fn publish(client: &Channel, exchange: &str, key: &str, body: &str) {
    let (options, properties) = (Default::default(), BasicProperties::default());
    let sent =
        client.basic_publish(exchange.into(), key.into(), options, body.as_bytes(), properties);
    sent.await.unwrap();
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_direct_exchange_for_commands_fails_run_and_check_and_the_usual_keys_wait() {
    let sim = Sim::start(Options::quiet(Generation::Current)).unwrap();
    let broker = TestBroker::shared(Kind::RabbitMq).await;
    let (client, setup) = (connect(&broker.url).await, BridgeSetup::new(&sim, &broker));
    let commands = format!("{}.outbound", broker.prefix);
    declare_exchange(&client, &commands, "direct", false).await;

    let mut check = setup.command(&["check"]);
    let (status, checked, _) = run_blocking(move || finish(&mut check)).await;
    assert_eq!(status, 1, "{checked}");
    let mut bridge = setup.start();
    assert_eq!(bridge.wait_exit().await.code(), Some(1));
    for said in [checked, bridge.log()] {
        assert!(said.contains("`direct`") && said.contains("durable `topic`"), "{said}");
    }

    // Only a tool that publishes commands minds.
    for (tool, status) in [("dead-letters list", 0), ("dead-letters redrive --all", 1)] {
        let mut tool = setup.command(&tool.split(' ').collect::<Vec<_>>());
        let ended = run_blocking(move || finish(&mut tool)).await;
        assert_eq!(ended.0, status, "{ended:?}");
    }

    let ana = sim.agent().conversation("ana");
    for key in ["", &commands] {
        let command = serde_json::json!({"conversation_id": ana.id(), "text": "kept"});
        publish(&client, &commands, key, &command.to_string()).await;
    }
    delete_exchange(&client, &commands).await;
    bridge.restart();
    eventually("both", TEST_TIMEOUT, async || ana.transcript().len() == 2).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn every_other_pairing_of_exchange_and_type_works() {
    for kind in ["direct", "fanout", "headers"] {
        let (bed, client) = shared().await;
        let names = bed.config.destinations.clone();
        for destination in [&names.events, &names.results, &names.dead_letters, &names.inbox] {
            declare_exchange(&client, destination.name(), kind, false).await;
        }
        declare_exchange(&client, &bed.config.state_name, kind, false).await;
        let for_commands = if kind == "direct" { "topic" } else { kind };
        declare_exchange(&client, names.commands.name(), for_commands, true).await;

        let (session, _lease) = bed.leader().await;
        for check in inspect(&bed.config).await {
            assert!(check.outcome.is_ok(), "{check:?}");
        }
        for destination in [&names.events, &names.results, &names.dead_letters] {
            fill(&session, destination, [1]).await;
            let found = drain(&client, destination.name()).await;
            assert_eq!(found.len(), 1, "{kind} {destination:?}");
        }
        fill(&session, &names.inbox, [1]).await;
        let mut inbox = session.consume(&names.inbox, 10).await.unwrap();
        assert_eq!(delivered(&mut inbox, 1).await, [1]);
        publish(&client, names.commands.name(), "any.key", "2").await;
        let mut commands = session.consume(&names.commands, 10).await.unwrap();
        assert_eq!(delivered(&mut commands, 1).await, [2]);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn patterns_hold_on_a_direct_exchange_of_events() {
    let (mut bed, client) = shared().await;
    let names = bed.config.destinations.clone();
    declare_exchange(&client, names.events.name(), "direct", true).await;
    let queues = ["message.*", "#"].map(|pattern| RabbitMqQueue {
        name: format!("{}.{pattern}", bed.config.prefix),
        bindings: vec![pattern.into()],
    });
    bed.config.rabbitmq.queues = queues.to_vec();
    let session = bed.session().await;
    for name in ["message.received", "chat.created"] {
        let event = typed_event(name, name);
        session.publish(&names.events, event).await.unwrap();
    }
    let some = drain(&client, &queues[0].name).await;
    let keys = Vec::from_iter(some.iter().map(|event| event.routing_key.as_str()));
    assert_eq!(keys, ["message.received"]);
    assert!(!some[0].properties.headers().as_ref().unwrap().contains_key("BCC"));
    assert_eq!(drain(&client, &queues[1].name).await.len(), 2);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_route_that_breaks_later_or_that_the_bridge_may_not_mend_is_noticed() {
    let (mut bed, client) = shared().await;
    let (session, commands) = (bed.session().await, bed.config.destinations.commands.to_string());
    delete_exchange(&client, &commands).await;
    declare_exchange(&client, &commands, "direct", true).await;
    soon(session.failed()).await;
    assert!(matches!(open(&bed.config).await, Err(BrokerError::Setup(_))));

    delete_exchange(&client, &commands).await;
    declare_exchange(&client, &commands, "topic", true).await;
    bed.config.create = false;
    assert!(setup_problem(open(&bed.config).await).cause.contains("not bound"));
    let checks = inspect(&bed.config).await.into_iter();
    let failed = checks.filter_map(|check| check.outcome.err());
    assert_eq!(failed.filter(|problem| problem.cause.contains("not bound")).count(), 1);
}
