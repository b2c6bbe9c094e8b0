use relay_bridge::broker::{Destination, Message, Session};
use relay_bridge::cli::connect;
use relay_bridge::config::BrokerConfig;
use relay_bridge::dead_letter::{self, DeadLetter};
use relay_bridge::sim::{Effect, Fault, Route};
use serde_json::json;

use super::{Stage, heard};
use crate::support::{Kind, PATIENCE, Topic, on_every_broker};

on_every_broker!(failed_commands_are_listed_redriven_in_order_once_and_dropped);

async fn failed_commands_are_listed_redriven_in_order_once_and_dropped(kind: Kind) {
    let stage = Stage::new(kind).await;
    let _bridge = stage.setup.lead().await;
    let ada = stage.person("ada");
    let refusals = Fault::new(Route::Send, Effect::status(403));
    let refusals = stage.sim.inject(refusals);
    let texts: Vec<_> = (0..20).map(|n| format!("m{n}")).collect();
    let command = |text| format!("{}\n", json!({"chat_id": ada.id(), "text": text}));
    let misspelt = format!(r#"{{ "chat_id": "{}", "txt": "é" }}"#, ada.id());
    let input = texts.iter().map(command).collect::<String>() + &misspelt;
    let failed = stage.pipe(input, "send --json").await.with(1, "");
    refusals.clear();

    let listed = stage.run("dead-letters list --json").await.ok();
    let (ids, keys) = (listed.column("id"), listed.column("idempotency_key"));
    assert_eq!(keys, failed.column("idempotency_key"));
    let raw = format!("dead-letters show --raw {}", &ids[20][..10]);
    assert_eq!(stage.run(&raw).await.ok().stdout, misspelt);

    let code = &listed.column("code")[0];
    let redrive = format!("dead-letters redrive --code {code}");
    stage.run(&redrive).await.with(0, "Redrove 20 dead letters");
    let sent = stage.sim.agent().wait_sent(20, PATIENCE).await.unwrap();
    let used = sent.into_iter().filter_map(|sent| sent.idempotency_key);
    assert_eq!(used.collect::<Vec<_>>(), keys[..20]);
    assert_eq!(heard(&ada), texts);

    let dropped = stage.run("dead-letters drop --all --json").await.ok();
    assert_eq!(dropped.column("id"), ids[20..]);
    stage
        .run("dead-letters list")
        .await
        .with(0, "0 dead letters");
}

/// A prefix that a bridge has made, and a session through which to plant letters in it.
async fn planted(stage: &Stage, letters: &[DeadLetter]) -> Session {
    stage.setup.lead().await.terminate().await;
    let config = BrokerConfig::from_url(&stage.broker.url, &stage.broker.prefix).unwrap();
    let session = connect::open(&config, connect::Purpose::Other)
        .await
        .unwrap();
    for letter in letters {
        letter.publish(&session).await.unwrap();
    }
    session
}

fn letter(id: &str, body: impl ToString) -> DeadLetter {
    DeadLetter {
        id: id.into(),
        kind: dead_letter::Kind::Command,
        agent: Some("default".into()),
        code: "expired".into(),
        reason: "too\u{1b}[2J late".into(),
        idempotency_key: Some(format!("key-{id}")),
        time: jiff::Timestamp::now(),
        body: body.to_string().into(),
    }
}

#[tokio::test]
async fn pieces_are_joined_repeats_count_once_and_flawed_letters_are_kept() {
    let stage = Stage::new(Kind::Sqlite).await;
    let large = letter("large", "0123456789".repeat(450_000));
    let letters = [
        &large,
        &letter("twice", "{}"),
        &large,
        &letter("twice", "{}"),
    ];
    let session = planted(&stage, &letters.map(Clone::clone)).await;
    let mut browser = session.broker().browse_dead_letters().await.unwrap();
    let mut half = browser.next().await.unwrap().unwrap().1.message;
    (half.headers).retain(|(name, _)| name != "bridge-letter");
    let foreign = Message {
        id: Some("foreign".into()),
        body: b"\xff"[..].into(),
        ..Message::default()
    };
    for message in [half.with("bridge-letter", "half".to_owned()), foreign] {
        let published = session.publish(Destination::DeadLetters, message);
        published.await.unwrap();
    }

    let listed = stage.run("dead-letters list --json").await.ok();
    let states = ["whole", "whole", "unreadable", "incomplete"];
    assert_eq!(listed.column("state"), states);
    let raw = stage.run("dead-letters show large --raw").await.ok();
    assert!(raw.stdout.as_bytes() == large.body);
    let partial = stage.run("dead-letters show half --raw").await;
    partial.with(1, "incomplete");
    let foreign = &listed.column("id")[2];
    let shown = stage
        .run(&format!("dead-letters show --json {foreign}"))
        .await;
    assert_eq!(shown.ok().column("body_base64"), ["/w=="]);

    let dropped = stage.run("dead-letters drop --all").await;
    dropped
        .with(1, "kept half")
        .with(1, "Dropped 2 dead letters");
    let redriven = stage.run("dead-letters redrive half").await;
    redriven.with(1, "Redrove 0 dead letters");
    assert_eq!(session.broker().count_dead_letters().await.unwrap(), 2);
    let by_id = format!("dead-letters drop half {foreign}");
    stage.run(&by_id).await.ok();
    assert_eq!(session.broker().count_dead_letters().await.unwrap(), 0);
}

#[tokio::test]
async fn only_what_is_selected_is_touched() {
    let stage = Stage::new(Kind::Sqlite).await;
    let [mut old, mut sales, mut other] = ["aa1", "aa2", "bb"].map(|id| letter(id, "{}"));
    old.time = "2020-01-01T00:00:00Z".parse().unwrap();
    (sales.agent, other.code) = (Some("sales".into()), "2001".into());
    let session = planted(&stage, &[old, sales, other]).await;

    for (selection, ids) in [
        ("--since 1h", &["aa2", "bb"][..]),
        ("--agent sales", &["aa2"]),
        ("--code Expired --agent default", &["aa1"]),
        ("B aa1", &["aa1", "bb"]),
    ] {
        let dry_run = format!("dead-letters redrive --dry-run --json {selection}");
        assert_eq!(stage.run(&dry_run).await.ok().column("id"), ids);
    }
    for (arguments, status, words) in [
        ("drop", 2, "`--all`"),
        ("redrive", 2, "`--all`"),
        ("drop ", 2, "it is empty"),
        ("drop bb aa", 2, "2 ids start with `aa`"),
        ("drop bb cc", 1, "no dead letter has the id `cc`"),
        ("drop --all --dry-run", 0, "Would drop 3"),
    ] {
        let ended = stage.run(&format!("dead-letters {arguments}")).await;
        ended.with(status, words);
    }
    let shown = stage.run("dead-letters show bb").await.ok();
    assert!(shown.stdout.contains(r"reason too\u{1b}[2J late"));
    assert_eq!(session.broker().count_dead_letters().await.unwrap(), 3);
    let mut commands = Topic::open(&stage.broker, "outbound").await;
    assert!(commands.all().await.is_empty());
}

#[tokio::test]
async fn a_letter_that_is_redriven_twice_arrives_once_whether_command_or_event() {
    let stage = Stage::new(Kind::Sqlite).await;
    let ada = stage.person("ada");
    let envelope = json!({"event_id": "e1", "event_type": "new.thing", "agent_id": "a"});
    let mut event = letter("event", &envelope);
    event.kind = dead_letter::Kind::Event;
    let command = json!({"chat_id": ada.id(), "text": "once"});
    let letters = [letter("command", command), event];
    let session = planted(&stage, &[]).await;
    for _ in 0..2 {
        for letter in &letters {
            letter.publish(&session).await.unwrap();
        }
        let redriven = stage.run("dead-letters redrive --all").await;
        redriven.with(0, "Redrove 2");
    }

    let mut bridge = stage.setup.lead().await;
    let mut events = Topic::open(&stage.broker, "events").await;
    events.at_least(1).await;
    Topic::open(&stage.broker, "results")
        .await
        .at_least(2)
        .await;
    bridge.terminate().await;
    let stored: Vec<_> = events
        .all()
        .await
        .iter()
        .map(|event| event.json())
        .collect();
    assert_eq!(stored, [envelope]);
    assert_eq!(heard(&ada), ["once"]);
}
