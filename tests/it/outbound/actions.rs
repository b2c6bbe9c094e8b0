//! Every action, on every version of Relay's API.

use relay_bridge::sim::{Effect, Fault, Generation, Options, Route, Spelling};
use serde_json::{Value, json};

use super::testbed::{OutboundTestbed, text, texts, with};

macro_rules! variants {
    ($($name:ident: $generation:ident, $spelling:ident, $early:literal;)+) => {$(
        #[tokio::test]
        async fn $name() {
            every_action_works(Generation::$generation, Spelling::$spelling, $early).await;
        }
    )+};
}

variants! {
    every_action_works_on_current: Current, Chat, false;
    every_action_works_on_early_current: Current, Chat, true;
    every_action_works_on_cursor: Cursor, Conversation, false;
    every_action_works_on_early_cursor: Cursor, Conversation, true;
    every_action_works_on_after_with_chats: After, Chat, false;
    every_action_works_on_after_with_conversations: After, Conversation, false;
}

async fn every_action_works(generation: Generation, spelling: Spelling, early_revision: bool) {
    let options = Options { spelling, early_revision, ..Options::quiet(generation) };
    let bed = &mut OutboundTestbed::against(options).await;
    a_reply_arrives_and_its_result_says_how(bed).await;
    parts_reach_relay_as_written(bed).await;
    a_long_text_is_cut_between_paragraphs_and_survives_a_lost_answer(bed).await;
    any_key_makes_one_message(bed).await;
    a_handle_starts_a_conversation_where_relay_can(bed).await;
    a_group_is_answered(bed).await;
    reactions_typing_and_receipts_arrive(bed, spelling).await;
    a_request_reads_history(bed, spelling).await;
    assert_eq!(bed.agent.violations(), [""; 0]);
}

async fn a_reply_arrives_and_its_result_says_how(bed: &mut OutboundTestbed) {
    let person = bed.agent.conversation("ana");
    let question = person.say("Hello?").message_id.unwrap();
    let reply = json!({
        "chat_id": person.id(), "text": "Hé \"you\"\n", "reply_to": {"message_id": &*question},
        "idempotency_key": "reply-to-ana", "correlation_id": "mine-17",
        "expires_at": "2999-01-01T00:00:00Z",
    });
    let result = bed.performed(reply).await;
    let [sent] = &person.transcript()[..] else {
        panic!("not one message");
    };
    assert_eq!(sent.text, "Hé \"you\"\n");
    assert_eq!(sent.reply_to.as_deref(), Some(&*question));
    result["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let expected = json!({
        "status": "sent", "action": "send", "agent": "default", "conversation_id": person.id(),
        "idempotency_key": "reply-to-ana", "correlation_id": "mine-17",
        "message_ids": [&*sent.message_ids[0]], "time": result["time"],
    });
    assert_eq!(result, expected);
}

async fn parts_reach_relay_as_written(bed: &mut OutboundTestbed) {
    let person = bed.agent.conversation("parts");
    let numbers = r#""data": {"z":1.10, "a":123456789012345678901234567890,"e":1E2}"#;
    let parts = |kind| format!(r#"[{{"type":"{kind}",{numbers}}}]"#);
    let command = |kind| format!(r#"{{"chat_id":"{}","parts":{}}}"#, person.id(), parts(kind));
    let known = match bed.sim.generation() {
        Generation::Current => "place",
        _ => "data",
    };
    bed.performed(command(known)).await;
    assert_eq!(person.transcript()[0].parts.get(), parts(known));

    // It is Relay that refuses a type.
    bed.refused(command("hologram")).await;
    let mut requests = bed.sim.requests().into_iter();
    let request = requests.rfind(|it| it.route == Some(Route::Send)).unwrap();
    assert!(String::from_utf8_lossy(&request.body).contains(&parts("hologram")));
}

async fn a_long_text_is_cut_between_paragraphs_and_survives_a_lost_answer(
    bed: &mut OutboundTestbed,
) {
    let person = bed.agent.conversation("reader");
    let paragraphs = ["a", "b", "c"].map(|word| vec![word; 3000].join(" "));
    // On `cursor` the three messages are one request.
    let skip = usize::from(bed.sim.generation() != Generation::Cursor);
    let lose = Fault::new(Route::Send, Effect::LoseResponse);
    let lost = bed.sim.inject(lose.after(skip).times(1));
    let result = bed.performed(text(&person, &paragraphs.join("\n\n"))).await;
    assert_eq!(lost.hits(), 1);
    assert!(texts(&person).join("\n") == paragraphs.join("\n"));
    // An early `cursor` names only a request's first message.
    let transcript = person.transcript();
    let ids = result["message_ids"].as_array().unwrap();
    assert!(ids.len() >= transcript.len());
    let made = transcript.iter().flat_map(|sent| &sent.message_ids);
    assert!(ids.iter().zip(made).all(|(id, made)| *id == **made));
}

async fn any_key_makes_one_message(bed: &mut OutboundTestbed) {
    let person = bed.agent.conversation("keys");
    let long = "k".repeat(900);
    let keys = ["1", "ключ 🔑\r\n", " edge ", &long, "msg_01k1aaaaaaaaaaaaaaaaaaaaa1"];
    for key in keys {
        let command = with(text(&person, "same"), json!({"idempotency_key": key}));
        let (first, again) = (bed.performed(&command).await, bed.performed(&command).await);
        assert_eq!(first["message_ids"], again["message_ids"]);
        assert_eq!(first["idempotency_key"], key);
    }
    assert_eq!(texts(&person).len(), keys.len());

    // A bot that answers a redelivered event in other words is told so, and the queue goes on.
    let changed = with(text(&person, "other"), json!({"idempotency_key": "1"}));
    bed.refused(changed).await;
    bed.performed(text(&person, "next")).await;
    assert_eq!(texts(&person)[keys.len()..], ["next"]);
}

async fn a_handle_starts_a_conversation_where_relay_can(bed: &mut OutboundTestbed) {
    let (person, _) = (bed.agent.conversation("bo"), bed.agent.conversation("cy"));
    let command = json!({"to": "bo", "text": "First"});
    if bed.sim.generation() != Generation::Current {
        return assert_eq!(bed.refused(command).await, "unsupported");
    }
    assert_eq!(bed.performed(command).await["conversation_id"], person.id());
    let both = json!({"to": ["bo", "cy"], "text": "Both"});
    assert_eq!(bed.refused(&both).await, "invalid_command");
    let result = bed.performed(with(both, json!({"group": true}))).await;
    let sent = bed.agent.transcript().pop().unwrap();
    assert_eq!(result["conversation_id"], *sent.conversation_id);
    assert_eq!(texts(&person), ["First"]);
}

/// On `cursor`, one invocation must carry all of a long answer.
async fn a_group_is_answered(bed: &mut OutboundTestbed) {
    let group = bed.agent.group("team");
    let event: Value = serde_json::from_slice(&group.say("Anyone?").body).unwrap();
    let invocation = &event["data"]["invocation_id"];
    assert_eq!(invocation.is_string(), bed.sim.generation() == Generation::Cursor);
    let answer = text(&group, &"word ".repeat(2500));
    bed.performed(with(answer, json!({"invocation_id": invocation}))).await;
    assert_eq!(texts(&group).join(" ").split_whitespace().count(), 2500);
}

async fn reactions_typing_and_receipts_arrive(bed: &mut OutboundTestbed, spelling: Spelling) {
    let person = bed.agent.conversation("di");
    let message = person.say("Look").message_id.unwrap();
    let act = |action| json!({"action": action, "conversation_id": person.id()});
    let about = |action, emoji| with(act(action), json!({"message_id": &*message, "emoji": emoji}));
    let commands = [
        about("react", "👍"),
        about("unreact", "🦀"),
        act("typing"),
        act("stop_typing"),
        about("read", ""),
    ];
    for command in commands {
        assert_eq!(bed.performed(&command).await["action"], command["action"]);
    }
    let actions = bed.agent.actions();
    assert!(actions.iter().all(|it| &*it.conversation_id == person.id()));
    let seen = actions.iter().map(|it| (it.name, it.reaction.as_deref()));
    let like = if spelling == Spelling::Chat { "like" } else { "👍" };
    let expected = [
        ("react", Some(like)),
        ("unreact", Some("🦀")),
        ("typing", None),
        ("stop_typing", None),
        ("read", None),
    ];
    assert_eq!(seen.collect::<Vec<_>>(), expected);

    let foreign_part = match bed.sim.generation() {
        Generation::After => json!({"part_index": 0}),
        _ => json!({"part_id": "prt_1"}),
    };
    let code = bed.refused(with(about("react", "👍"), foreign_part)).await;
    assert_eq!(code, "unsupported");
}

async fn a_request_reads_history(bed: &mut OutboundTestbed, spelling: Spelling) {
    let person = bed.agent.conversation("ed");
    let said = person.say("Remember me").message_id.unwrap();
    let chats = if spelling == Spelling::Chat { "chats" } else { "conversations" };
    let path = format!("/v1/{chats}/{}/messages?limit=5", person.id());
    let result = bed.performed(json!({"action": "request", "path": path})).await;
    assert_eq!(result["response"]["messages"][0]["id"], *said);
}
