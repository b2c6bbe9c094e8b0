//! Tests `dead-letters list`, `show`, `redrive` and `drop`.

use relay_bridge::internals::bridge::dead_letters;
use relay_bridge::internals::broker::Session;
use relay_bridge::internals::model::{DeadLetter, DeadLetterKind, Message};
use relay_bridge::sim::{Effect, Fault, Route};
use serde_json::json;

use crate::support::{Kind, TEST_TIMEOUT, Testbed, Topic, on_every_broker, texts_sent_to};

on_every_broker!(failed_commands_are_listed_redriven_in_order_once_and_dropped);

async fn failed_commands_are_listed_redriven_in_order_once_and_dropped(kind: Kind) {
    let bed = Testbed::on(kind).await.unpaced();
    let _bridge = bed.setup.lead().await;
    let ada = bed.person("ada");
    let refusals = Fault::new(Route::Send, Effect::status(403));
    let refusals = bed.sim.inject(refusals);
    let texts: Vec<_> = (0..20).map(|n| format!("m{n}")).collect();
    let command = |text| format!("{}\n", json!({"chat_id": ada.id(), "text": text}));
    let misspelt = format!(r#"{{ "chat_id": "{}", "txt": "é" }}"#, ada.id());
    let input = texts.iter().map(command).collect::<String>() + &misspelt;
    let failed = bed.pipe_to_tool(input, "send --json").await.exits(1);
    refusals.clear();

    let listed = bed.run_tool("dead-letters list --json").await.exits(0);
    let (ids, keys) = (listed.column("id"), listed.column("idempotency_key"));
    assert_eq!(keys, failed.column("idempotency_key"));
    let raw = format!("dead-letters show --raw {}", &ids[20][..10]);
    assert_eq!(bed.run_tool(&raw).await.exits(0).stdout, misspelt);

    let code = &listed.column("code")[0];
    let redrive = format!("dead-letters redrive --code {code}");
    bed.run_tool(&redrive).await.exits_with(0, "Redrove 20 dead letters");
    let sent = bed.sim.agent().wait_sent(20, TEST_TIMEOUT).await.unwrap();
    let used = sent.into_iter().filter_map(|sent| sent.idempotency_key);
    assert_eq!(used.collect::<Vec<_>>(), keys[..20]);
    assert_eq!(texts_sent_to(&ada), texts);

    let dropped = bed.run_tool("dead-letters drop --all --json").await.exits(0);
    assert_eq!(dropped.column("id"), ids[20..]);
    bed.run_tool("dead-letters list").await.exits_with(0, "0 dead letters");
}

/// Lets a bridge create the destinations, and opens a session to them.
async fn open_session(bed: &Testbed) -> Session {
    bed.setup.lead().await.terminate().await;
    bed.broker.open_session().await
}

async fn store(bed: &Testbed, session: &Session, letters: &[DeadLetter]) {
    let destination = bed.broker.destinations().dead_letters;
    for letter in letters {
        let published = dead_letters::publish(session, &destination, letter);
        published.await.unwrap();
    }
}

async fn count_stored(bed: &Testbed, session: &Session) -> u64 {
    let destination = bed.broker.destinations().dead_letters;
    let count = session.dead_letters().count_dead_letters(&destination);
    count.await.unwrap()
}

fn letter(id: &str, body: impl ToString) -> DeadLetter {
    DeadLetter {
        id: id.into(),
        kind: DeadLetterKind::Command,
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
    let bed = Testbed::on_sqlite().await.unpaced();
    let large = letter("large", "0123456789".repeat(450_000));
    let letters = [&large, &letter("twice", "{}"), &large, &letter("twice", "{}")];
    let session = open_session(&bed).await;
    store(&bed, &session, &letters.map(Clone::clone)).await;
    let destination = bed.broker.destinations().dead_letters;
    let browse = session.dead_letters().browse_dead_letters(&destination);
    let mut browser = browse.await.unwrap();
    let mut half = browser.next().await.unwrap().unwrap().1.message;
    half.headers.retain(|(name, _)| name != "bridge-letter");
    let foreign =
        Message { id: Some("foreign".into()), body: b"\xff"[..].into(), ..Message::default() };
    for message in [half.with("bridge-letter", "half".to_owned()), foreign] {
        let published = session.publish(&destination, message);
        published.await.unwrap();
    }

    let listed = bed.run_tool("dead-letters list --json").await.exits(0);
    let states = ["whole", "whole", "unreadable", "incomplete"];
    assert_eq!(listed.column("state"), states);
    let raw = bed.run_tool("dead-letters show large --raw").await.exits(0);
    assert!(raw.stdout.as_bytes() == large.body);
    let partial = bed.run_tool("dead-letters show half --raw").await;
    partial.exits_with(1, "incomplete");
    let foreign = &listed.column("id")[2];
    let shown = bed.run_tool(&format!("dead-letters show --json {foreign}")).await;
    assert_eq!(shown.exits(0).column("body_base64"), ["/w=="]);

    let dropped = bed.run_tool("dead-letters drop --all").await;
    dropped.exits_with(1, "kept half").exits_with(1, "Dropped 2 dead letters");
    let redriven = bed.run_tool("dead-letters redrive half").await;
    redriven.exits_with(1, "Redrove 0 dead letters");
    assert_eq!(count_stored(&bed, &session).await, 2);
    let by_id = format!("dead-letters drop half {foreign}");
    bed.run_tool(&by_id).await.exits(0);
    assert_eq!(count_stored(&bed, &session).await, 0);
}

#[tokio::test]
async fn only_what_is_selected_is_touched() {
    let bed = Testbed::on_sqlite().await.unpaced();
    let [mut old, mut sales, mut other] = ["aa1", "aa2", "bb"].map(|id| letter(id, "{}"));
    old.time = "2020-01-01T00:00:00Z".parse().unwrap();
    (sales.agent, other.code) = (Some("sales".into()), "2001".into());
    let session = open_session(&bed).await;
    store(&bed, &session, &[old, sales, other]).await;

    for (selection, ids) in [
        ("--since 1h", &["aa2", "bb"][..]),
        ("--agent sales", &["aa2"]),
        ("--code Expired --agent default", &["aa1"]),
        ("B aa1", &["aa1", "bb"]),
    ] {
        let dry_run = format!("dead-letters redrive --dry-run --json {selection}");
        assert_eq!(bed.run_tool(&dry_run).await.exits(0).column("id"), ids);
    }
    for (arguments, status, words) in [
        ("drop", 2, "`--all`"),
        ("redrive", 2, "`--all`"),
        ("drop ", 2, "it is empty"),
        ("drop bb aa", 2, "2 ids start with `aa`"),
        ("drop bb cc", 1, "no dead letter has the id `cc`"),
        ("drop --all --dry-run", 0, "Would drop 3"),
    ] {
        let output = bed.run_tool(&format!("dead-letters {arguments}")).await;
        output.exits_with(status, words);
    }
    let shown = bed.run_tool("dead-letters show bb").await.exits(0);
    assert!(shown.stdout.contains(r"reason too\u{1b}[2J late"));
    assert_eq!(count_stored(&bed, &session).await, 3);
    let mut commands = Topic::open(&bed.broker, "outbound").await;
    assert!(commands.all().await.is_empty());
}

#[tokio::test]
async fn a_redriven_command_stays_in_its_batch_and_an_earlier_cancel_spares_it() {
    let bed = Testbed::on_sqlite().await;
    let _bridge = bed.setup.lead().await;
    let ada = bed.person("ada");
    bed.sim.inject(Fault::new(Route::Send, Effect::status(403)).times(1));
    let send = format!("send --conversation {} --text hi --batch sale --json", ada.id());
    let failed = bed.run_tool(&send).await.exits(1).json_lines().remove(0);
    bed.run_tool("send --action cancel --batch sale").await.exits(0);

    bed.run_tool("dead-letters redrive --all").await.exits_with(0, "Redrove 1 dead letter");
    let sent = Topic::open(&bed.broker, "results").await.at_least(3).await[2].json();
    assert_eq!((&sent["status"], &sent["batch"]), (&json!("sent"), &json!("sale")));
    assert_eq!(sent["idempotency_key"], failed["idempotency_key"]);
    assert_eq!(texts_sent_to(&ada), ["hi"]);
}

#[tokio::test]
async fn a_letter_that_is_redriven_twice_arrives_once_whether_command_or_event() {
    let bed = Testbed::on_sqlite().await.unpaced();
    let ada = bed.person("ada");
    let envelope = json!({"event_id": "e1", "event_type": "new.thing", "agent_id": "a"});
    let mut event = letter("event", &envelope);
    event.kind = DeadLetterKind::Event;
    let command = json!({"chat_id": ada.id(), "text": "once"});
    let letters = [letter("command", command), event];
    let session = open_session(&bed).await;
    for _ in 0..2 {
        store(&bed, &session, &letters).await;
        let redriven = bed.run_tool("dead-letters redrive --all").await;
        redriven.exits_with(0, "Redrove 2");
    }

    let mut bridge = bed.setup.lead().await;
    let mut events = Topic::open(&bed.broker, "events").await;
    events.at_least(1).await;
    Topic::open(&bed.broker, "results").await.at_least(2).await;
    bridge.terminate().await;
    let stored: Vec<_> = events.all().await.iter().map(|event| event.json()).collect();
    assert_eq!(stored, [envelope]);
    assert_eq!(texts_sent_to(&ada), ["once"]);
}
