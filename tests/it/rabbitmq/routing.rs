//! Exchanges, bindings and queues: where messages go, and what happens when they go nowhere.

use std::process::Command;

use futures_util::future::join_all;
use lapin::types::{AMQPValue, FieldTable};
use relay_bridge::internals::broker::{BrokerError, Prepared, ReplyTo};
use relay_bridge::internals::config::RabbitMqQueue;
use relay_bridge::internals::model::{Destination, DestinationKind};

use super::client::*;
use crate::contract::testbed::*;
use crate::support::diagnostics::{inspect, prepare};
use crate::support::tools::{python, run_blocking, stdout_of};
use crate::support::{Kind, TEST_TIMEOUT, TestBroker, eventually};

fn queue(bed: &ContractTestbed, name: &str, bindings: &[&str]) -> RabbitMqQueue {
    RabbitMqQueue {
        name: format!("{}.{name}", bed.config.prefix),
        bindings: bindings.iter().map(ToString::to_string).collect(),
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn an_ordinary_consumer_finds_cloud_events() {
    let (bed, client) = shared().await;
    let names = bed.config.destinations.clone();
    fill(&bed.session().await, &names.events, [7]).await;
    let found = drain(&client, names.events.name()).await.remove(0);
    assert_eq!(found.routing_key.as_str(), "message.received");
    assert_eq!(found.properties.message_id(), &Some("7".into()));
    assert_eq!(found.properties.content_type(), &Some("application/json".into()));
    assert_eq!(found.properties.delivery_mode(), &Some(2));
    let headers = found.properties.headers().as_ref().unwrap().inner();
    assert_eq!(headers["cloudEvents_id"], text("7"));
    assert_eq!(headers["cloudEvents_specversion"], text("1.0"));
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn routes_agrees_with_the_server() {
    let types = ["", ".", "a", "b", "a.b", "a..b", "a.b.c", "b.a", "a.", ".b", "*", "a.\0"];
    for pattern in ["*", "a.*", "#.b", "a.#.b", "*.#.*", ""] {
        let (mut bed, client) = shared().await;
        let names = bed.config.destinations.clone();
        let (some, all) = (queue(&bed, "some", &[pattern]), queue(&bed, "all", &["#"]));
        bed.config.rabbitmq.queues = vec![some.clone()];
        let judge = bed.session().await;
        bed.config.rabbitmq.queues.push(all);
        let session = bed.session().await;
        for name in types {
            session.publish(&names.events, typed_event(name, name)).await.unwrap();
        }
        let expected =
            Vec::from_iter(types.into_iter().filter(|name| judge.routes(&names.events, name)));
        assert_eq!(bodies(&client, &some.name).await, expected, "{pattern:?}");
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_returned_message_among_stored_ones_gets_no_receipt() {
    let (mut bed, _client) = shared().await;
    let names = bed.config.destinations.clone();
    bed.config.rabbitmq.queues = vec![queue(&bed, "messages", &["message.*"])];
    for stray in [0, 1, 50, 150, 199] {
        let session = bed.session().await;
        let kind = |n| {
            if n == stray { "chat.created" } else { "message.received" }
        };
        let pending = (0..200).map(|n| session.publish(&names.events, typed_event("id", kind(n))));
        let outcome = soon(join_all(pending)).await.remove(stray);
        assert!(setup_problem(outcome).cause.contains("No queue is bound"));
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_watcher_does_not_hide_a_missing_binding_and_prepare_restores_it() {
    let (mut bed, client) = shared().await;
    let names = bed.config.destinations.clone();
    let watcher = bed.session().await;
    watcher.close().await;
    bed.config.create = false;
    let (watcher, session) = (bed.session().await, bed.session().await);
    let mut watched = watcher.watch(&names.events).await.unwrap();
    let events = names.events.to_string();
    let (from, to) = (events.as_str().into(), events.as_str().into());
    client.queue_unbind(from, to, "#".into(), FieldTable::default()).await.unwrap();
    setup_problem(soon(session.publish(&names.events, event(1))).await);

    bed.config.create = true;
    // Kept, because the copy for the watcher leaves after the receipt.
    let repaired = bed.session().await;
    fill(&repaired, &names.events, [2]).await;
    assert_eq!(bodies(&client, &events).await, ["2"]);
    assert_eq!(number(&next(&mut watched).await), 2);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_watcher_that_joins_a_busy_publisher_misses_nothing() {
    let (bed, _client) = shared().await;
    let names = bed.config.destinations.clone();
    let (session, watcher) = (bed.session().await, bed.session().await);
    let busy = fill(&session, &names.events, std::iter::repeat(0));
    let mut watched = tokio::select! {
        watched = watcher.watch(&names.events) => watched.unwrap(),
        () = busy => unreachable!(),
    };
    fill(&session, &names.events, [1]).await;
    while number(&next(&mut watched).await) != 1 {}
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_deletion_ends_the_session_busy_or_idle_and_the_next_one_repairs_it() {
    let (bed, client) = shared().await;
    let names = bed.config.destinations.clone();
    for (name, is_queue) in [(names.events.name(), false), (names.events.name(), true)] {
        let (busy, idle) = (bed.session().await, bed.session().await);
        let name = name.into();
        match is_queue {
            true => drop(client.queue_delete(name, Default::default()).await.unwrap()),
            false => client.exchange_delete(name, Default::default()).await.unwrap(),
        }
        setup_problem(soon(busy.publish(&names.events, event(1))).await);
        let cause = soon(idle.failed()).await.to_string();
        assert!(cause.contains(names.events.name()), "{cause}");
        fill(&bed.session().await, &names.events, [2]).await;
        assert_eq!(bodies(&client, names.events.name()).await, ["2"]);
    }
    for name in [names.commands.name(), &bed.config.state_name] {
        let (session, mut lease) = bed.leader().await;
        let _unpolled = session.consume(&names.commands, 10).await.unwrap();
        client.queue_delete(name.into(), Default::default()).await.unwrap();
        let cause = soon(session.failed()).await.to_string();
        assert!(cause.contains(name), "{cause}");
        assert!(lease.renew().await.is_err());
        session.close().await;
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn existing_queues_are_used_as_they_are_and_their_faults_named() {
    let (bed, client) = shared().await;
    let names = bed.config.destinations.clone();
    let short_lived = [
        ("x-message-ttl", AMQPValue::LongInt(600_000)),
        ("x-max-length", AMQPValue::LongInt(1000)),
    ];
    declare(&client, names.events.name(), &short_lived).await;
    declare(&client, names.commands.name(), &[("x-queue-type", text("quorum"))]).await;
    declare(&client, names.results.name(), &[]).await;

    let Prepared { broker: session, warnings: problems } = prepare(&bed.config).await;
    let expected = ["x-message-ttl", "length limit", "x-delivery-limit", "x-single-active"];
    assert_eq!(problems.len(), expected.len(), "{problems:#?}");
    for (problem, fault) in problems.iter().zip(expected) {
        assert!(problem.cause.contains(fault), "{problem}");
    }
    fill(&session, &names.commands, [1]).await;
    let checks = inspect(&bed.config).await;
    assert_eq!(checks.iter().filter(|check| check.outcome.is_err()).count(), 2);

    // `inspect` has neither taken nor left a message, and the arguments are still the owner's.
    let waiting = drain(&client, names.commands.name()).await;
    assert!(waiting.len() == 1 && !waiting[0].redelivered);
    assert!(drain(&client, names.events.name()).await.is_empty());
    declare(&client, names.events.name(), &short_lived).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_state_queue_that_two_could_read_at_once_is_refused() {
    let (bed, client) = shared().await;
    declare(&client, &bed.config.state_name, &[]).await;
    let problem = setup_problem(open(&bed.config).await);
    assert!(problem.cause.contains("x-single-active-consumer"), "{problem}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_full_queue_gives_no_receipt() {
    let (bed, client) = shared().await;
    let names = bed.config.destinations.clone();
    let full = [("x-max-length", AMQPValue::LongInt(1)), ("x-overflow", text("reject-publish"))];
    declare(&client, names.events.name(), &full).await;
    let session = bed.session().await;
    fill(&session, &names.events, [1]).await;
    let outcome = soon(session.publish(&names.events, event(2))).await;
    assert!(matches!(outcome, Err(BrokerError::Unavailable(_))), "{outcome:?}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_name_that_is_too_long_is_a_setup_error() {
    let (mut bed, _client) = shared().await;
    bed.config.destinations.inbox = Destination::new(DestinationKind::Inbox, "é".repeat(128));
    assert!(setup_problem(open(&bed.config).await).fix.contains("255 bytes"));
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_reply_reaches_its_sender_and_never_a_queue_of_the_bridge() {
    let (bed, client) = shared().await;
    let names = bed.config.destinations.clone();
    let (session, mut lease) = bed.leader().await;
    let sender = format!("{}.sender", bed.config.prefix);
    declare(&client, &sender, &[]).await;
    let to =
        |address: &str| ReplyTo { address: address.into(), correlation_id: Some("mine-17".into()) };
    let (long, with_newline) = ("q".repeat(300), format!("{}\n", names.events));
    let odd = ["", "nobody", "a\0b", "amq.rabbitmq.reply-to", "amq.rabbitmq.reply-to.x.y"];
    let own =
        [names.commands.name(), names.events.name(), &bed.config.state_name, &with_newline, &long];
    for address in odd.into_iter().chain(own) {
        session.reply(&to(address), message(0)).await;
    }
    let found = eventually("the reply", TEST_TIMEOUT, async || {
        session.reply(&to(&sender), message(1)).await;
        drain(&client, &sender).await.pop()
    });
    assert_eq!(found.await.properties.correlation_id(), &Some("mine-17".into()));

    lease.renew().await.unwrap();
    fill(&session, &names.commands, [2]).await;
    let mut commands = session.consume(&names.commands, 10).await.unwrap();
    assert_eq!(delivered(&mut commands, 1).await, [2]);
    assert!(drain(&client, names.events.name()).await.is_empty());
}

const ODD_SENDER: &str = r#"
import sys, pika
channel = pika.BlockingConnection(pika.URLParameters(sys.argv[1])).channel()
channel.confirm_delivery()
for body, properties in enumerate([
    dict(message_id="m", reply_to="me", correlation_id="c", headers={"Attempt": 3}),
    dict(message_id="m", reply_to="me", correlation_id=b"\xff\xfe"),
    dict(message_id="m", headers={b"\xff": "x"}),
    dict(message_id="m", headers={"large": "x" * 131_030}),
]):
    channel.basic_publish(sys.argv[2], "", str(body), pika.BasicProperties(**properties))
"#;

#[tokio::test]
#[ignore = "needs RabbitMQ and Python"]
async fn a_command_with_properties_that_cannot_be_read_arrives_without_them() {
    let broker = TestBroker::shared(Kind::RabbitMq).await;
    let url = broker.url.clone();
    let bed = ContractTestbed::on(broker);
    let names = bed.config.destinations.clone();
    let (session, _lease) = bed.leader().await;
    let outbound = names.commands.to_string();
    let send = move || {
        let mut sender: Command = python();
        stdout_of(sender.args(["-c", ODD_SENDER, &url, &outbound]))
    };
    run_blocking(send).await;

    let mut commands = session.consume(&names.commands, 10).await.unwrap();
    let found = take(&mut commands.deliveries, 4).await;
    let found = Vec::from_iter(found.into_iter().map(|delivery| delivery.stored));
    assert_eq!(numbers(&found), [0, 1, 2, 3]);
    assert!(found.iter().all(|stored| stored.message.id.as_deref() == Some("m")));
    assert_eq!(found[0].message.header("attempt"), Some("3"));
    let correlation = |n: usize| found[n].reply_to.clone().unwrap().correlation_id;
    assert_eq!((correlation(0), correlation(1)), (Some("c".into()), None));
}
