//! Streams that someone else has made.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_nats::jetstream::consumer::pull;
use async_nats::jetstream::stream::{Config, DiscardPolicy, RetentionPolicy, StorageType};
use futures_util::TryStreamExt;
use relay_bridge::internals::broker::{BrokerError, Detail, Offsets, Prepared};
use relay_bridge::internals::model::Message;

use super::{client, stream_name};
use crate::contract::blobs::use_backlog;
use crate::contract::optional_backlog::{assert_runs_without_backlog, testbed};
use crate::contract::removals::{consume_counting, finish};
use crate::contract::testbed::*;
use crate::support::Kind;
use crate::support::diagnostics::{failed_checks, prepare};

async fn create_stream(bed: &ContractTestbed, name: &str, subject: &str, settings: Config) {
    let config = Config {
        name: stream_name(bed, name),
        subjects: vec![format!("{}.{subject}", bed.config.prefix)],
        ..settings
    };
    client(bed).await.create_stream(config).await.unwrap();
}

/// Takes over, finishes all of the next `count` commands but `unfinished`, and steps down.
async fn lead(bed: &ContractTestbed, count: usize, unfinished: &[u32]) -> Vec<u32> {
    let leader = bed.leader().await;
    let mut commands = leader.0.consume(&bed.config.destinations.commands, 10).await.unwrap();
    let deliveries = take(&mut commands.deliveries, count).await;
    for delivery in &deliveries {
        if !unfinished.contains(&number(&delivery.stored)) {
            ack(&commands, delivery);
        }
    }
    commands.acks.commit().await.unwrap();
    step_down(leader).await;
    numbers(deliveries.iter().map(|delivery| &delivery.stored))
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn one_stream_may_hold_every_destination() {
    let bed = ContractTestbed::new(Kind::Nats).await;
    let names = bed.config.destinations.clone();
    create_stream(&bed, "ALL", ">", Config::default()).await;
    let session = bed.session().await;
    for destination in
        [&names.inbox, &names.events, &names.commands, &names.dead_letters, &names.events]
    {
        fill(&session, destination, 0..2).await;
    }

    let (start, end) = (Offsets::default(), Offsets::single(100));
    let events = session.log().unwrap().read(&names.events, &start, &end, Detail::Whole);
    let events: Vec<_> = soon(events.await.unwrap().try_collect()).await.unwrap();
    assert_eq!(numbers(&events), [0, 1]);
    assert_eq!(events[0].message.id.as_deref(), Some("0"));
    assert_eq!(session.count_dead_letters(&names.dead_letters).await.unwrap(), 2);
    use_backlog(&session, &names.backlog).await;
    assert_eq!(lead(&bed, 2, &[]).await, [0, 1]);
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_stream_that_cannot_hold_the_backlog_is_not_used_for_it() {
    let with_retention = |retention| Config { retention, ..Config::default() };
    for (settings, cause) in [
        (with_retention(RetentionPolicy::WorkQueue), "has work-queue retention"),
        (with_retention(RetentionPolicy::Interest), "has interest retention"),
        (Config { deny_delete: true, ..Config::default() }, "denies deletes"),
    ] {
        let bed = ContractTestbed::new(Kind::Nats).await;
        create_stream(&bed, "MINE", "backlog", settings).await;
        let url = format!("nats://{}", bed.config.servers.join(","));
        assert_runs_without_backlog(&testbed(Kind::Nats, &url, &bed.config.prefix), cause).await;
    }
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_backlog_that_expires_is_used_with_a_warning() {
    let bed = ContractTestbed::new(Kind::Nats).await;
    let expiring = Config { max_age: Duration::from_secs(3600), ..Config::default() };
    create_stream(&bed, "MINE", "backlog", expiring).await;
    let Prepared { broker: session, warnings } = prepare(&bed.config).await;
    assert!(matches!(&warnings[..], [only] if only.cause.contains("lets messages expire")));
    use_backlog(&session, &bed.config.destinations.backlog).await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_stream_that_keeps_finished_commands_resumes_at_the_committed_offset() {
    let bed = ContractTestbed::new(Kind::Nats).await;
    let names = bed.config.destinations.clone();
    create_stream(&bed, "MINE", "outbound", Config::default()).await;
    fill(&bed.session().await, &names.commands, 0..4).await;
    assert_eq!(lead(&bed, 4, &[2]).await, [0, 1, 2, 3]);
    assert!(lead(&bed, 0, &[]).await.is_empty());
    assert_eq!(lead(&bed, 2, &[]).await, [2, 3]);
    fill(&bed.session().await, &names.commands, [4]).await;
    assert_eq!(lead(&bed, 1, &[]).await, [4]);

    // The committed offset says nothing about a new stream of the same name.
    client(&bed).await.delete_stream(stream_name(&bed, "MINE")).await.unwrap();
    create_stream(&bed, "MINE", "outbound", Config::default()).await;
    fill(&bed.session().await, &names.commands, 10..20).await;
    assert_eq!(lead(&bed, 1, &[]).await, [10]);
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn settings_that_break_a_guarantee_are_named_and_left_alone() {
    let bed = ContractTestbed::new(Kind::Nats).await;
    let names = bed.config.destinations.clone();
    let forgetful = Config {
        storage: StorageType::Memory,
        max_age: Duration::from_secs(10),
        max_messages: 100,
        ..Config::default()
    };
    create_stream(&bed, "A", "events.>", forgetful).await;
    let by_interest = Config {
        retention: RetentionPolicy::Interest,
        max_age: Duration::from_secs(3600),
        ..Config::default()
    };
    create_stream(&bed, "B", "outbound", by_interest).await;

    let Prepared { broker: session, warnings: problems } = prepare(&bed.config).await;
    let expected = [
        "A is kept in memory",
        "A keeps events for less",
        "A drops its oldest",
        "A forgets ids",
        "B has interest retention",
        "B lets messages expire",
    ];
    assert_eq!(problems.len(), expected.len(), "{problems:?}");
    for (problem, cause) in problems.iter().zip(expected) {
        assert!(problem.cause.contains(cause), "{problem}");
    }
    assert_eq!(failed_checks(&bed.config).await, problems);
    let refusal = setup_problem(session.consume(&names.commands, 10).await);
    assert!(refusal.cause.contains("interest retention"));
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_stream_in_the_way_is_named() {
    for (name, subject, cause) in
        [("PART", "events.*", "holds only some"), ("EVENTS", "other", "exists, but does not hold")]
    {
        let bed = ContractTestbed::new(Kind::Nats).await;
        create_stream(&bed, name, subject, Config::default()).await;
        let problem = setup_problem(open(&bed.config).await);
        assert!(problem.cause.contains(cause), "{problem}");
    }
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_streams_own_limits_count() {
    let bed = ContractTestbed::new(Kind::Nats).await;
    let names = bed.config.destinations.clone();
    let small = Config {
        max_message_size: 1000,
        max_messages: 1,
        discard: DiscardPolicy::New,
        ..Config::default()
    };
    create_stream(&bed, "SMALL", "inbox", small).await;
    let session = bed.session().await;
    assert_eq!(session.size_limit(&names.inbox).unwrap(), 1000);
    let headers = "NATS/1.0\r\nNats-Msg-Id: 1\r\nContent-Type: application/json\r\n\r\n";
    let sized =
        |size: usize| Message { body: vec![b' '; size - headers.len()].into(), ..message(1) };
    let too_large = session.publish(&names.inbox, sized(1001)).await;
    assert!(matches!(too_large, Err(BrokerError::Refused(_))));
    session.publish(&names.inbox, sized(1000)).await.unwrap();

    let full = setup_problem(session.publish(&names.inbox, message(2)).await);
    assert!(full.cause.contains("maximum messages exceeded"), "{full}");
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn what_a_limit_drops_under_a_running_leader_is_reported() {
    let (bed, removed) = (ContractTestbed::new(Kind::Nats).await, Arc::default());
    let names = bed.config.destinations.clone();
    let small = Config { max_messages: 12, ..Config::default() };
    create_stream(&bed, "MINE", "outbound", small).await;
    let (leader, mut commands) = consume_counting(&bed, &names.commands, &removed).await;
    // Nothing is fetched until the first poll.
    fill(&leader.0, &names.commands, 0..20).await;
    finish(&mut commands, &Vec::from_iter(8..20)).await;
    fill(&leader.0, &names.commands, 20..24).await;
    finish(&mut commands, &[20, 21, 22, 23]).await;
    assert_eq!(removed.load(Ordering::Relaxed), 8);
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn what_another_kind_of_consumer_finished_is_no_loss() {
    let (bed, removed) = (ContractTestbed::new(Kind::Nats).await, Arc::default());
    let names = bed.config.destinations.clone();
    assert!(lead(&bed, 0, &[]).await.is_empty());
    fill(&bed.session().await, &names.commands, 0..3).await;

    let name = stream_name(&bed, "OUTBOUND");
    let stream = client(&bed).await.get_stream(&name).await.unwrap();
    let name = format!("relay-bridge-{name}");
    stream.delete_consumer(&name).await.unwrap();
    let config = pull::Config { durable_name: Some(name), ..Default::default() };
    let other = stream.create_consumer(config).await.unwrap();
    let mut two = other.fetch().max_messages(2).messages().await.unwrap();
    while let Some(message) = two.try_next().await.unwrap() {
        message.double_ack().await.unwrap();
    }

    let (_leader, mut commands) = consume_counting(&bed, &names.commands, &removed).await;
    finish(&mut commands, &[2]).await;
    assert_eq!(removed.load(Ordering::Relaxed), 0);
}
