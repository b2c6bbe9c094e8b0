use serde_json::{Value, json};

use super::{Stage, heard};
use crate::support::{Kind, PATIENCE, on_every_broker, on_every_server};

on_every_broker!(tail_and_send_make_a_bot_that_keeps_each_conversations_order);
on_every_server!(a_mistyped_prefix_is_named_and_not_created);

async fn tail_and_send_make_a_bot_that_keeps_each_conversations_order(kind: Kind) {
    let stage = Stage::new(kind).await;
    let _bridge = stage.setup.lead().await;
    let (mut tail, mut send) = (stage.start("tail --json"), stage.start("send --json"));
    tail.says("Listening").await;
    let people = ["ada", "bo", "cy"].map(|name| stage.person(name));
    let texts: Vec<_> = (0..40).map(|n| format!("m{n}")).collect();

    for person in &people {
        tail.says(&person.say("hi").id).await;
    }
    for line in tail.stdout().lines() {
        let chat = &line.parse::<Value>().unwrap()["data"]["chat_id"];
        let command = |text| format!("{}\n", json!({"chat_id": chat, "text": text}));
        send.write(texts.iter().map(command).collect::<String>())
            .await;
        // Results come while stdin is still open.
        send.says(chat.as_str().unwrap()).await;
    }
    assert_eq!(send.end().await.ok().column("status"), ["sent"; 120]);
    for person in &people {
        assert_eq!(heard(person), texts);
    }
    assert_eq!(tail.interrupt().await.ok().json().len(), 3);
}

async fn a_mistyped_prefix_is_named_and_not_created(kind: Kind) {
    let stage = Stage::new(kind).await;
    for arguments in ["send --to ada --text hi", "tail"] {
        let ended = stage.run(arguments).await.with(1, "`--prefix`");
        assert!(ended.stderr.contains(&stage.broker.prefix), "{ended:?}");
    }
}

#[tokio::test]
async fn flags_make_one_command_and_a_key_makes_it_one_message() {
    let stage = Stage::new(Kind::Sqlite).await;
    let _bridge = stage.setup.lead().await;
    let ada = stage.person("ada");
    let send = format!("send --conversation {} --text -5°C --key k1", ada.id());
    let (first, again) = (stage.run(&send).await.ok(), stage.run(&send).await.ok());
    assert_eq!(heard(&ada), ["-5°C"]);
    assert!(first.stdout.contains(&*ada.transcript()[0].message_ids[0]));
    assert_eq!(first.stdout, again.stdout);

    let chats = stage.run("send --action request --path /v1/chats").await;
    assert!(chats.ok().stdout.contains(ada.id()));
    let refused = stage.run("send --action request --path /v1/me").await;
    assert!(refused.with(1, "").stdout.contains("not_allowed"));
    let mistake = stage.run("send --text hi").await;
    mistake.with(2, "needs either `conversation_id` or `to`");
}

#[tokio::test]
async fn untidy_lines_are_taken_and_wrong_ones_are_named_without_stopping_the_rest() {
    let stage = Stage::new(Kind::Sqlite).await;
    let _bridge = stage.setup.lead().await;
    let ada = stage.person("ada");
    let good = json!({"chat_id": ada.id(), "text": "same"});
    let misspelt = json!({"chat_id": ada.id(), "txet": "x"});
    let huge = "x".repeat(5 << 20);
    let input = format!("\u{feff}{good}\r\n\r\ndebugging\r\n{huge}\n{misspelt}\n  {good}");

    let ended = stage.pipe(input, "send").await;
    let ended = ended.with(1, "line 3 was not published: not a whole JSON object");
    let ended = ended.with(1, "line 4 was not published: longer than");
    let starts: Vec<_> = ended.stdout.lines().map(|line| &line[..14]).collect();
    assert_eq!(
        starts,
        ["line 1  sent  ", "line 5  failed", "line 6  sent  "]
    );
    assert!(ended.stdout.contains("did you mean `text`?"));
    assert_eq!(heard(&ada), ["same", "same"]);
    stage
        .pipe(b"\xff\xfe{\0}\0", "send")
        .await
        .with(1, "UTF-16");
    stage.pipe("", "send").await.ok();
}

#[tokio::test]
async fn with_no_bridge_a_command_stays_queued_and_is_sent_later() {
    let stage = Stage::new(Kind::Sqlite).await;
    let ada = stage.person("ada");
    let send = format!("send --conversation {} --text", ada.id());
    let too_early = stage.run(&format!("{send} lost")).await;
    too_early.with(1, "there is no broker in");
    stage.setup.lead().await.terminate().await;

    let waited = stage.run(&format!("{send} one --timeout 200ms")).await;
    waited
        .with(1, "no bridge is answering")
        .with(1, "still queued");
    let queued = stage.run(&format!("{send} two --no-wait")).await;
    queued.with(0, "Queued 1 command");
    let mut bot = stage.start("send --timeout 200ms");
    let command = json!({"chat_id": ada.id(), "text": "three"});
    bot.write(format!("{command}\n")).await;
    bot.says("no bridge is answering").await;

    let _bridge = stage.setup.start();
    stage.sim.agent().wait_sent(3, PATIENCE).await.unwrap();
    bot.says("line 1  sent").await;
    bot.end().await.ok();
    assert_eq!(heard(&ada), ["one", "two", "three"]);
}
