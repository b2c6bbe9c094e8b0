//! Tests `send`.

use serde_json::{Value, json};

use crate::support::{
    Kind, TEST_TIMEOUT, Testbed, on_every_broker, on_every_server, texts_sent_to,
};

on_every_broker!(tail_and_send_make_a_bot_that_keeps_each_conversations_order);
on_every_server!(a_mistyped_prefix_is_named_and_not_created);

async fn tail_and_send_make_a_bot_that_keeps_each_conversations_order(kind: Kind) {
    let bed = Testbed::on(kind).await.unpaced();
    let _bridge = bed.setup.lead().await;
    let (mut tail, mut send) = (bed.start_tool("tail --json"), bed.start_tool("send --json"));
    tail.wait_for_output("Listening").await;
    let people = ["ada", "bo", "cy"].map(|name| bed.person(name));
    let texts: Vec<_> = (0..40).map(|n| format!("m{n}")).collect();

    for person in &people {
        tail.wait_for_output(&person.say("hi").id).await;
    }
    for line in tail.stdout().lines() {
        let chat = &line.parse::<Value>().unwrap()["data"]["chat_id"];
        let command = |text| format!("{}\n", json!({"chat_id": chat, "text": text}));
        send.write(texts.iter().map(command).collect::<String>()).await;
        // Results come while stdin is still open.
        send.wait_for_output(chat.as_str().unwrap()).await;
    }
    assert_eq!(send.finish().await.exits(0).column("status"), ["sent"; 120]);
    for person in &people {
        assert_eq!(texts_sent_to(person), texts);
    }
    assert_eq!(tail.interrupt().await.exits(0).json_lines().len(), 3);
}

async fn a_mistyped_prefix_is_named_and_not_created(kind: Kind) {
    let bed = Testbed::on(kind).await.unpaced();
    for arguments in ["send --to ada --text hi", "tail"] {
        let output = bed.run_tool(arguments).await.exits_with(1, "`--prefix`");
        assert!(output.stderr.contains(&bed.broker.prefix), "{output:?}");
    }
}

#[tokio::test]
async fn flags_make_one_command_and_a_key_makes_it_one_message() {
    let bed = Testbed::on_sqlite().await.unpaced();
    let _bridge = bed.setup.lead().await;
    let ada = bed.person("ada");
    let send = format!("send --conversation {} --text -5°C --key k1", ada.id());
    let (first, again) = (bed.run_tool(&send).await.exits(0), bed.run_tool(&send).await.exits(0));
    assert_eq!(texts_sent_to(&ada), ["-5°C"]);
    assert!(first.stdout.contains(&*ada.transcript()[0].message_ids[0]));
    assert_eq!(first.stdout, again.stdout);

    let bulk = format!("send --conversation {} --text sale --batch sale-42 --json", ada.id());
    assert_eq!(bed.run_tool(&bulk).await.exits(0).column("batch"), ["sale-42"]);

    let chats = bed.run_tool("send --action request --path /v1/chats").await;
    assert!(chats.exits(0).stdout.contains(ada.id()));
    let refused = bed.run_tool("send --action request --path /v1/me").await;
    assert!(refused.exits(1).stdout.contains("not_allowed"));
    let mistake = bed.run_tool("send --text hi").await;
    mistake.exits_with(2, "needs either `conversation_id` or `to`");
}

#[tokio::test]
async fn untidy_lines_are_taken_and_wrong_ones_are_named_without_stopping_the_rest() {
    let bed = Testbed::on_sqlite().await.unpaced();
    let _bridge = bed.setup.lead().await;
    let ada = bed.person("ada");
    let good = json!({"chat_id": ada.id(), "text": "same"});
    let misspelt = json!({"chat_id": ada.id(), "txet": "x"});
    let huge = "x".repeat(5 << 20);
    let input = format!("\u{feff}{good}\r\n\r\ndebugging\r\n{huge}\n{misspelt}\n  {good}");

    let output = bed.pipe_to_tool(input, "send").await;
    let output = output.exits_with(1, "line 3 was not published: not a whole JSON object");
    let output = output.exits_with(1, "line 4 was not published: longer than");
    let starts: Vec<_> = output.stdout.lines().map(|line| &line[..14]).collect();
    assert_eq!(starts, ["line 1  sent  ", "line 5  failed", "line 6  sent  "]);
    assert!(output.stdout.contains("did you mean `text`?"));
    assert_eq!(texts_sent_to(&ada), ["same", "same"]);
    bed.pipe_to_tool(b"\xff\xfe{\0}\0", "send").await.exits_with(1, "UTF-16");
    bed.pipe_to_tool("", "send").await.exits(0);
}

#[tokio::test]
async fn with_no_bridge_a_command_stays_queued_and_is_sent_later() {
    let bed = Testbed::on_sqlite().await.unpaced();
    let ada = bed.person("ada");
    let send = format!("send --conversation {} --text", ada.id());
    let too_early = bed.run_tool(&format!("{send} lost")).await;
    too_early.exits_with(1, "there is no broker in");
    bed.setup.lead().await.terminate().await;

    let waited = bed.run_tool(&format!("{send} one --timeout 200ms")).await;
    waited.exits_with(1, "no bridge is answering").exits_with(1, "still queued");
    let queued = bed.run_tool(&format!("{send} two --no-wait")).await;
    queued.exits_with(0, "Queued 1 command");
    let mut bot = bed.start_tool("send --timeout 200ms");
    let command = json!({"chat_id": ada.id(), "text": "three"});
    bot.write(format!("{command}\n")).await;
    bot.wait_for_output("no bridge is answering").await;

    let _bridge = bed.setup.start();
    bed.sim.agent().wait_sent(3, TEST_TIMEOUT).await.unwrap();
    bot.wait_for_output("line 1  sent").await;
    bot.finish().await.exits(0);
    assert_eq!(texts_sent_to(&ada), ["one", "two", "three"]);
}
