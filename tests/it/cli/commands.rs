//! Tests `commands list` and `commands cancel`.

use relay_bridge::internals::broker::{ConfiguredConnector, Session};
use relay_bridge::internals::config::BrokerConfig;
use relay_bridge::sim::{Conversation, Effect, Fault, Injected, Route};
use serde_json::{Value, json};

use crate::support::{
    Kind, Record, TEST_TIMEOUT, Testbed, Topic, eventually, on_every_broker, texts_sent_to,
};

on_every_broker!(
    a_parked_backlog_is_listed_and_only_what_is_selected_is_cancelled,
    with_no_leader_a_cancel_stays_queued_and_spares_later_commands,
);

/// More than the leader holds without parking.
const BROADCAST: usize = 3000;

/// Sends to `person`, whose texts count from `0`.
fn sends(agent: &str, person: &Conversation, batch: Option<&str>, count: usize) -> Vec<Record> {
    let command = |n: usize| json!({"agent": agent, "chat_id": person.id(), "batch": batch, "text": n.to_string()});
    (0..count).map(|n| Record::from(&command(n))).collect()
}

/// Publishes the commands, and returns once Relay leaves `started` of them unanswered.
async fn hold(bed: &Testbed, commands: Vec<Record>, started: usize) -> Injected {
    let hang = bed.sim.inject(Fault::new(Route::Send, Effect::Hang));
    Topic::open(&bed.broker, "outbound").await.publish(commands).await;
    eventually("the first sends", TEST_TIMEOUT, async || hang.hits() >= started).await;
    hang
}

async fn answer(bed: &Testbed, arguments: &str) -> Value {
    let output = bed.run_tool(&format!("commands {arguments} --json --timeout 100s")).await;
    output.exits(0).json_lines().remove(0)
}

async fn wait_until_nothing_waits(bed: &Testbed) {
    let is_idle = async || answer(bed, "list").await["waiting"] == 0;
    eventually("an empty backlog", TEST_TIMEOUT, is_idle).await;
}

async fn a_parked_backlog_is_listed_and_only_what_is_selected_is_cancelled(kind: Kind) {
    let bed = Testbed::on(kind).await.with_agents(2).unpaced();
    let bridge = bed.setup.lead().await;
    let (ada, bo, cy) =
        (bed.person("ada"), bed.person("bo"), bed.sim.agents()[1].conversation("cy"));
    let commands = [
        sends("agent-1", &ada, Some("sale"), BROADCAST),
        sends("agent-1", &bo, None, 2),
        sends("agent-2", &cy, Some("sale"), 3),
    ];
    let hang = hold(&bed, commands.concat(), 3).await;
    bridge.wait_metric("commands_parked", 1).await;
    bridge.wait_metric(r#"agent_commands_waiting{agent="agent-1"}"#, 3002).await;

    (bed.run_tool("commands list --limit 2 --timeout 100s").await.exits(0))
        .has_line(&["3005 commands waiting, 3002 not started"])
        .has_line(&["   3002  ", "agent-1"])
        .has_line(&["   3000  ", "agent-1  sale"])
        .has_line(&["      3  ", "agent-2", cy.id()])
        .has_line(&["1 more not shown"]);
    let of_one = answer(&bed, "list --agent agent-2 --batch sale").await;
    assert_eq!((&of_one["waiting"], &of_one["cancellable"]), (&json!(3), &json!(2)));
    assert_eq!(of_one["conversations"]["largest"][0]["name"], cy.id());

    for flag in ["--dry-run", "--json"] {
        let unclear = bed.run_tool(&format!("commands cancel --batch sale {flag}")).await;
        unclear.exits_with(2, "2 agents have such commands (agent-1, agent-2)");
        let unknown = format!("commands cancel --batch sale --agent nobody {flag}");
        bed.run_tool(&unknown).await.exits_with(1, "unknown_agent");
    }
    let cancel = "cancel --batch Sale --agent agent-1";
    let dry_run = answer(&bed, &format!("{cancel} --dry-run")).await;
    assert_eq!(dry_run, json!({"agent": "agent-1", "cancellable": BROADCAST - 1, "started": 1}));
    assert_eq!(
        answer(&bed, cancel).await,
        json!({"agent": "agent-1", "cancelled": BROADCAST - 1, "started": 1})
    );
    let of_bo = bed.run_tool(&format!("commands cancel --conversation {}", bo.id())).await;
    of_bo
        .exits(0)
        .has_line(&["Cancelled 1 command of agent agent-1"])
        .has_line(&["1 more had started"]);
    assert_eq!(
        answer(&bed, "cancel --batch none").await,
        json!({"agent": null, "cancelled": 0, "started": 0})
    );

    hang.clear();
    bridge.wait_metric(r#"commands_cancelled_total{agent="agent-1"}"#, 3000).await;
    wait_until_nothing_waits(&bed).await;
    assert_eq!([&ada, &bo].map(texts_sent_to), [["0"], ["0"]]);
    assert_eq!(texts_sent_to(&cy), ["0", "1", "2"]);
    bed.run_tool("dead-letters list").await.exits_with(0, "0 dead letters");
}

async fn with_no_leader_a_cancel_stays_queued_and_spares_later_commands(kind: Kind) {
    let bed = Testbed::on(kind).await.unpaced();
    bed.setup.lead().await.terminate().await;
    let (ada, bo) = (bed.person("ada"), bed.person("bo"));
    let earlier = [sends("default", &ada, Some("a"), 5), sends("default", &bo, Some("b"), 5)];
    let hang = hold(&bed, earlier.concat(), 0).await;
    for (arguments, is_queued) in [
        ("list", false),
        ("cancel --batch c --dry-run", false),
        ("cancel --batch a", true),
        ("cancel --batch b --agent default", true),
    ] {
        let output = bed.run_tool(&format!("commands {arguments} --timeout 200ms")).await;
        let output = output.exits_with(1, "no bridge is leading");
        assert_eq!(output.stderr.contains("The cancel stays queued"), is_queued, "{output:?}");
    }
    bed.publish_command(&json!({"action": "list", "expires_at": "2020-01-01T00:00:00Z"})).await;
    bed.publish_command(&json!({"chat_id": ada.id(), "batch": "a", "text": "later"})).await;

    let bridge = bed.setup.lead().await;
    bridge.wait_metric(r#"commands_cancelled_total{agent="default"}"#, 8).await;
    hang.clear();
    wait_until_nothing_waits(&bed).await;
    // The first of each may have started before the leader read the cancel.
    let rest = |person| Vec::from_iter(texts_sent_to(person).into_iter().filter(|it| it != "0"));
    assert_eq!([&ada, &bo].map(rest), [vec!["later"], vec![]]);
    bed.run_tool("dead-letters list").await.exits_with(0, "0 dead letters");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn without_a_backlog_a_list_works_and_a_dry_run_fails_like_the_cancel() {
    let bed = Testbed::on(Kind::Nats).await.unpaced();
    let config = BrokerConfig::from_url(&bed.broker.url, &bed.broker.prefix).unwrap();
    let required = config.destinations.required();
    Session::open(&ConfiguredConnector(config), &required).await.unwrap().0.close().await;
    let _bridge = bed.setup.clone().set("broker.create", false).lead().await;
    let _hang = hold(&bed, sends("default", &bed.person("ada"), Some("sale"), 3), 1).await;

    for flag in ["--dry-run", "--json"] {
        let output = bed.run_tool(&format!("commands cancel --batch sale {flag}")).await;
        output.exits_with(1, "`cancel` needs the backlog");
    }
    assert_eq!(answer(&bed, "list").await["waiting"], 3);
}

#[tokio::test]
async fn every_tool_shows_a_batchs_name_as_harmless_text() {
    let bed = Testbed::on_sqlite().await.unpaced();
    let _bridge = bed.setup.lead().await;
    let (name, shown) = ("Red\u{1b}[31m\n\u{9b}2J", r"Red\u{1b}[31m\n\u{9b}2J");
    let _hang = hold(&bed, sends("default", &bed.person("ada"), Some(name), 3), 1).await;
    let mut tail = bed.start_tool("tail --results");
    tail.wait_for_output("Listening").await;

    bed.run_tool("commands list").await.exits(0).has_line(&["      3  ", shown]);
    let json = bed.run_tool("commands list --json").await.exits(0);
    assert!(json.stdout.is_ascii());
    assert_eq!(json.json_lines()[0]["batches"]["largest"][0]["name"], name);
    let listed = bed.run_tool("send --action list").await.exits(0);
    assert_eq!(listed.stdout, "sent    list  3 commands waiting, 2 not started\n");
    let cancelled = bed.run_tool(&format!("send --action cancel --batch {name}")).await.exits(0);
    assert_eq!(cancelled.stdout, format!("sent    cancel  batch {shown}  2 commands cancelled\n"));
    tail.wait_for_output(&format!("batch {shown}  cancelled: ")).await;
}

#[tokio::test]
async fn a_mistake_in_the_flags_needs_no_broker_to_be_refused() {
    let bed = Testbed::on_sqlite().await;
    let too_long = format!("cancel --dry-run --batch {}", "x".repeat(1001));
    for (arguments, words) in [
        ("cancel", "give `--batch`, `--conversation` or both"),
        ("cancel --agent default --dry-run", "give `--batch`"),
        ("cancel --conversation c1 --batch ", "it is empty"),
        ("cancel --conversation c1\r", "`conversation_id`"),
        (&too_long, "longer than 1000 bytes"),
        ("list --limit 101", "100 at most"),
    ] {
        bed.run_tool(&format!("commands {arguments}")).await.exits_with(2, words);
    }
}
