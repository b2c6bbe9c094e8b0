//! Tests `tail`.

use std::time::Duration;

use jiff::Timestamp;
use relay_bridge::sim::{Generation, Options};
use serde_json::json;
use tokio::time::sleep;

use crate::support::{Kind, Server, TEST_TIMEOUT, Testbed, Topic, on_every_broker};

on_every_broker!(reading_back_joins_what_comes_and_takes_nothing);

async fn reading_back_joins_what_comes_and_takes_nothing(kind: Kind) {
    let bed = Testbed::on(kind).await;
    let _bridge = bed.setup.lead().await;
    let (agent, ada) = (bed.sim.agent(), bed.person("ada"));
    let old = ada.say("old");
    agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap();
    let mut new = bed.start_tool("tail --json -n 1");
    new.wait_for_output("Listening").await;

    let since = format!("tail --json -n 1 --since {}", Timestamp::now());
    if kind == Kind::Kafka {
        // The fence's timestamps lag a little, until a later renewal of the lease.
        sleep(Duration::from_secs(3)).await;
    }
    let all = bed.start_tool("tail --json -n 2 --from-start");
    let next = ada.say("new");
    assert_eq!(new.finish().await.exits(0).column("event_id"), [&*next.id]);
    if kind == Kind::RabbitMq {
        all.finish().await.exits_with(2, "keeps no log");
    } else {
        assert_eq!(all.finish().await.exits(0).column("event_id"), [&*old.id, &*next.id]);
        assert_eq!(bed.run_tool(&since).await.exits(0).column("event_id"), [&*next.id]);
    }
    let mut events = Topic::open(&bed.broker, "events").await;
    assert_eq!(events.at_least(2).await.len(), 2);
}

#[tokio::test]
async fn filters_choose_and_each_message_stays_one_harmless_line() {
    let bed = Testbed::on_sqlite().await;
    let _bridge = bed.setup.lead().await;
    let (agent, ada) = (bed.sim.agent(), bed.person("ada"));
    let pretty = json!({"event_id": "e1", "event_type": "new.thing", "data": {"a": "\u{9b}2J"}});
    agent.emit_raw("e1", format!("{pretty:#}"));
    ada.say("red\u{1b}[31m\nnext");
    agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap();

    let json = bed.run_tool("tail --from-start -n 1 --json").await.exits(0);
    assert!(json.stdout.is_ascii());
    assert_eq!(json.json_lines(), [pretty]);
    let lines = bed.run_tool("tail --from-start -n 1 --type x,Message.* --agent default");
    let expected = format!(r"message.received  {}  red\u{{1b}}[31m\nnext", ada.id());
    assert!(lines.await.exits(0).stdout.ends_with(&format!("{expected}\n")));

    let commands = ["nobody", "default"]
        .map(|agent| json!({"agent": agent, "chat_id": ada.id(), "text": "hi"}).to_string());
    bed.pipe_to_tool(commands.join("\n"), "send").await.exits(1);
    let results = bed.run_tool("tail --results --from-start -n 1 --agent default");
    assert!(results.await.exits(0).stdout.contains("default  sent    send"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn after_a_lost_connection_nothing_is_missed_or_repeated() {
    let server = Server::start(Kind::Nats).await;
    let bed = Testbed::new(Options::quiet(Generation::Current), server.broker());
    let (proxy, url) = server.proxy().await;
    let _bridge = bed.setup.lead().await;
    let mut tail = bed.start_tool(&format!("tail --json -n 3 --broker {url}"));
    tail.wait_for_output("Listening").await;
    let ada = bed.person("ada");
    let before = ada.say("before");
    tail.wait_for_output(&before.id).await;

    proxy.cut();
    tail.wait_for_output("Reconnecting").await;
    let during = ada.say("during");
    bed.sim.agent().wait_acknowledged(TEST_TIMEOUT).await.unwrap();
    proxy.heal();
    tail.wait_for_output("Listening again").await;
    let ids = [before, during, ada.say("after")].map(|event| event.id.to_string());
    assert_eq!(tail.finish().await.exits(0).column("event_id"), ids);
}
