//! Tests of what is particular to the embedded broker: its file, and the other programs that touch it.

use std::fs;

use futures_util::TryStreamExt;
use jiff::{SignedDuration, Timestamp};
use relay_bridge::internals::broker::{self, Detail, Offsets};
use relay_bridge::internals::model::Destinations;
use rusqlite::Connection;

use crate::contract::testbed::*;
use crate::support::Kind;

async fn bed() -> ContractTestbed {
    let mut bed = ContractTestbed::new(Kind::Sqlite).await;
    bed.config.destinations = Destinations::under("relay");
    bed.config.state_name = "relay.state".into();
    bed
}

/// A connection that the adapter knows nothing of, like another process's.
fn other_program(bed: &ContractTestbed) -> Connection {
    Connection::open(&bed.config.path).unwrap()
}

fn bodies(bed: &ContractTestbed) -> Vec<String> {
    let other_program = other_program(bed);
    let sql = "SELECT CAST(body AS TEXT) FROM messages ORDER BY position";
    let mut statement = other_program.prepare(sql).unwrap();
    let rows = statement.query_map([], |row| row.get(0)).unwrap();
    rows.map(Result::unwrap).collect()
}

#[tokio::test]
async fn a_file_of_format_1_opens() {
    let bed = bed().await;
    let destinations = &bed.config.destinations;
    let fixture = include_str!("../../fixtures/sqlite-format-1.sql");
    other_program(&bed).execute_batch(fixture).unwrap();
    let session = bed.session().await;

    let (all, end) = (Offsets::default(), Offsets::single(100));
    let log = session.log().unwrap();
    let events = log.read(&destinations.events, &all, &end, Detail::Whole);
    let events: Vec<_> = events.await.unwrap().try_collect().await.unwrap();
    assert_eq!(numbers(&events), [1]);
    assert_eq!(events[0].message.attributes.as_ref().unwrap().agent, "support");
    assert_eq!(events[0].time.unwrap().to_string(), "2027-01-01T00:00:00Z");

    let mut letters = session.browse_dead_letters(&destinations.dead_letters).await.unwrap();
    let (_, letter) = letters.next().await.unwrap().unwrap();
    assert_eq!(letter.message.header("reason"), Some("expired"));
    assert_eq!(session.load_state().await.unwrap().values["origin"], "4");

    fill(&session, &destinations.commands, [5]).await;
    let mut commands = session.consume(&destinations.commands, 10).await.unwrap();
    let commands = take(&mut commands.deliveries, 2).await;
    let positions = commands.iter().map(|command| command.stored.position.unwrap().offset);
    assert_eq!(Vec::from_iter(positions), [9, 13]);
}

#[tokio::test]
async fn a_newer_format_is_refused() {
    let bed = bed().await;
    bed.session().await.close().await;
    other_program(&bed).pragma_update(None, "user_version", 2).unwrap();
    let problem = setup_problem(broker::connect(&bed.config).await);
    assert!(problem.cause.contains("has format 2"), "{problem}");
}

#[tokio::test]
async fn someone_elses_file_is_refused_and_left_alone() {
    let (database, text) = (bed().await, bed().await);
    other_program(&database).execute_batch("CREATE TABLE orders (id)").unwrap();
    fs::write(&text.config.path, "Dear diary,\n".repeat(100)).unwrap();
    for bed in [database, text] {
        let before = fs::read(&bed.config.path).unwrap();
        let problem = setup_problem(open(&bed.config).await);
        assert!(problem.cause.contains("not a relay-bridge database"), "{problem}");
        assert_eq!(fs::read(&bed.config.path).unwrap(), before);
    }
}

#[tokio::test]
async fn a_missing_folder_is_named() {
    let mut bed = bed().await;
    bed.config.path.push_str(".d/broker.db");
    let problem = setup_problem(open(&bed.config).await);
    assert!(problem.cause.contains("folder does not exist"), "{problem}");
}

#[tokio::test]
async fn a_command_that_another_program_inserts_wakes_the_consumer() {
    let bed = bed().await;
    let destinations = &bed.config.destinations;
    let session = bed.session().await;
    let mut commands = session.consume(&destinations.commands, 10).await.unwrap();
    assert!(waits(commands.deliveries.try_next()).await);
    let insert = "INSERT INTO messages (destination, body) VALUES ('relay.outbound', '1');
        INSERT INTO messages (destination, headers, body) VALUES ('relay.outbound', 'junk', 2)";
    other_program(&bed).execute_batch(insert).unwrap();

    let plain = next(&mut commands.deliveries).await;
    assert_eq!(number(&plain.stored), 1);
    let age = Timestamp::now().duration_since(plain.stored.time.unwrap());
    assert!(age.abs() < SignedDuration::from_mins(10));
    assert_eq!(delivered(&mut commands, 1).await, [2]);

    ack(&commands, &plain);
    commands.acks.commit().await.unwrap();
    assert_eq!(bodies(&bed), ["2"]);
}

#[tokio::test]
async fn only_old_events_and_results_expire() {
    let bed = bed().await;
    let destinations = &bed.config.destinations;
    bed.session().await.close().await;
    for (destination, days) in [
        ("events", 36),
        ("events", 34),
        ("results", 8),
        ("results", 6),
        ("outbound", 999),
        ("dead-letters", 999),
        ("inbox", 999),
    ] {
        let time = Timestamp::now() - SignedDuration::from_hours(days * 24);
        let insert = "INSERT INTO messages (destination, time, body)
                      VALUES ('relay.' || ?1, ?2, ?1 || ' ' || ?3)";
        let row = (destination, time.as_microsecond(), days);
        other_program(&bed).execute(insert, row).unwrap();
    }
    fill(&bed.session().await, &destinations.events, [0]).await;
    let kept = "events 34, results 6, outbound 999, dead-letters 999, inbox 999, 0";
    assert_eq!(bodies(&bed).join(", "), kept);
}

#[tokio::test]
async fn a_deleted_file_confirms_nothing_and_is_made_again() {
    let bed = bed().await;
    let destinations = &bed.config.destinations;
    let session = bed.session().await;
    fs::remove_file(&bed.config.path).unwrap();
    assert!(session.publish(&destinations.events, event(1)).await.is_err());
    soon(session.failed()).await;
    session.close().await;

    fill(&bed.session().await, &destinations.events, [2]).await;
    assert_eq!(bodies(&bed), ["2"]);
}

#[tokio::test]
async fn a_write_that_waits_for_the_file_never_lands_after_close() {
    let bed = bed().await;
    let destinations = &bed.config.destinations;
    let (session, _lease) = bed.leader().await;
    let blocker = other_program(&bed);
    blocker.execute_batch("BEGIN IMMEDIATE").unwrap();
    let mut pending = session.publish(&destinations.events, event(1));
    assert!(waits(&mut pending).await);
    session.close().await;
    assert!(pending.await.is_err());
    blocker.execute_batch("COMMIT").unwrap();

    fill(&bed.leader().await.0, &destinations.events, [2]).await;
    assert_eq!(bodies(&bed), ["2"]);
}
