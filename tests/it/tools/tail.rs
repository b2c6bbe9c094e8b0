use jiff::Timestamp;
use serde_json::json;

use super::{Stage, Tool};
use crate::support::{Kind, PATIENCE, Server, Topic, on_every_broker};

on_every_broker!(reading_back_joins_what_comes_and_takes_nothing);

async fn reading_back_joins_what_comes_and_takes_nothing(kind: Kind) {
    let stage = Stage::new(kind).await;
    let _bridge = stage.setup.lead().await;
    let (agent, ada) = (stage.sim.agent(), stage.person("ada"));
    let old = ada.say("old");
    agent.wait_acknowledged(PATIENCE).await.unwrap();
    let mut new = stage.start("tail --json -n 1");
    new.says("Listening").await;

    let since = format!("tail --json -n 1 --since {}", Timestamp::now());
    let all = stage.start("tail --json -n 2 --from-start");
    let next = ada.say("new");
    assert_eq!(new.end().await.ok().column("event_id"), [&*next.id]);
    if kind == Kind::RabbitMq {
        all.end().await.with(2, "keeps no log");
    } else {
        assert_eq!(
            all.end().await.ok().column("event_id"),
            [&*old.id, &*next.id]
        );
        assert_eq!(stage.run(&since).await.ok().column("event_id"), [&*next.id]);
    }
    let mut events = Topic::open(&stage.broker, "events").await;
    assert_eq!(events.at_least(2).await.len(), 2);
}

#[tokio::test]
async fn filters_choose_and_each_message_stays_one_harmless_line() {
    let stage = Stage::new(Kind::Sqlite).await;
    let _bridge = stage.setup.lead().await;
    let (agent, ada) = (stage.sim.agent(), stage.person("ada"));
    let pretty = json!({"event_id": "e1", "event_type": "new.thing", "data": {"a": "\u{9b}2J"}});
    agent.emit_raw("e1", format!("{pretty:#}"));
    ada.say("red\u{1b}[31m\nnext");
    agent.wait_acknowledged(PATIENCE).await.unwrap();

    let json = stage.run("tail --from-start -n 1 --json").await.ok();
    assert!(json.stdout.is_ascii());
    assert_eq!(json.json(), [pretty]);
    let lines = stage.run("tail --from-start -n 1 --type x,Message.* --agent default");
    let expected = format!(r"message.received  {}  red\u{{1b}}[31m\nnext", ada.id());
    assert!(lines.await.ok().stdout.ends_with(&format!("{expected}\n")));

    let commands = ["nobody", "default"]
        .map(|agent| json!({"agent": agent, "chat_id": ada.id(), "text": "hi"}).to_string());
    stage.pipe(commands.join("\n"), "send").await.with(1, "");
    let results = stage.run("tail --results --from-start -n 1 --agent default");
    assert!(results.await.ok().stdout.contains("default  sent    send"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn after_a_lost_connection_nothing_is_missed_or_repeated() {
    let server = Server::start(Kind::Nats).await;
    let (stage, (proxy, url)) = (Stage::on(server.broker()), server.proxy().await);
    let _bridge = stage.setup.lead().await;
    let mut tail = Tool::start(stage.command(&format!("tail --json -n 3 --broker {url}")));
    tail.says("Listening").await;
    let ada = stage.person("ada");
    let before = ada.say("before");
    tail.says(&before.id).await;

    proxy.cut();
    tail.says("Reconnecting").await;
    let during = ada.say("during");
    stage.sim.agent().wait_acknowledged(PATIENCE).await.unwrap();
    proxy.heal();
    tail.says("Listening again").await;
    let ids = [before, during, ada.say("after")].map(|event| event.id.to_string());
    assert_eq!(tail.end().await.ok().column("event_id"), ids);
}
