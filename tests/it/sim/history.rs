//! Paging through conversations and messages.

use jiff::{SignedDuration, Timestamp};
use relay_bridge::sim::Generation::{Current, Cursor};
use serde_json::Value;

use super::client::{Client, refusal};

fn column<'a>(rows: &'a Value, field: &str) -> Vec<&'a str> {
    rows.as_array().unwrap().iter().map(|row| row[field].as_str().unwrap()).collect()
}

fn cursor(page: &Value) -> String {
    url::form_urlencoded::byte_serialize(page["next_cursor"].as_str().unwrap().as_bytes()).collect()
}

#[tokio::test]
async fn a_history_cursor_is_good_for_its_own_order_only() {
    let client = Client::quiet(Current);
    let chat = client.agent.conversation("person");
    let yesterday = Timestamp::now() - SignedDuration::from_hours(24);
    let events = [chat.say_at("a", yesterday), chat.say("b"), chat.say("c")];
    assert_eq!(events[0].created_at.as_millisecond(), yesterday.as_millisecond() + 1883);
    assert!(events.is_sorted_by(|one, next| one.created_at < next.created_at));
    let [a, b, c] = events.each_ref().map(|event| event.message_id.as_deref().unwrap());

    let path = format!("/v1/chats/{}/messages?limit=2", chat.id());
    for (order, first, last) in [("asc", [a, b], c), ("desc", [c, b], a)] {
        let (_, page) = client.get(&format!("{path}&order={order}")).await;
        assert_eq!(column(&page["messages"], "id"), first);
        let (_, page) = client.get(&format!("{path}&order={order}&cursor={}", cursor(&page))).await;
        assert_eq!(
            (column(&page["messages"], "id"), &page["next_cursor"]),
            (vec![last], &Value::Null)
        );
    }
    let next = format!("{path}&cursor={}", cursor(&client.get(&path).await.1));
    assert_eq!(refusal(client.get(&format!("{next}&order=desc")).await), "400 1005");

    client.agent.repeat_history_cursor(true);
    assert!(next.ends_with(&cursor(&client.get(&next).await.1)));
    chat.hide_history(true);
    assert_eq!(refusal(client.get(&path).await), "403 2003");
}

#[tokio::test]
async fn on_cursor_the_newest_comes_first() {
    let client = Client::quiet(Cursor);
    let [one, two, three] = ["one", "two", "three"].map(|name| client.agent.conversation(name));
    for (chat, text) in [(&one, "a"), (&three, "b"), (&two, "c"), (&one, "d")] {
        chat.say(text);
    }
    let (_, page) = client.get("/v1/conversations?limit=2").await;
    assert_eq!(column(&page["conversations"], "id"), [one.id(), two.id()]);
    let (_, page) = client.get(&format!("/v1/conversations?cursor={}", cursor(&page))).await;
    assert_eq!(column(&page["conversations"], "id"), [three.id()]);

    for (query, texts) in
        [("", vec!["d", "a"]), ("?before_sequence=2", vec!["a"]), ("?before_sequence=1", vec![])]
    {
        let (_, page) =
            client.get(&format!("/v1/conversations/{}/messages{query}", one.id())).await;
        assert_eq!(column(&page["messages"], "fallback_text"), texts);
    }
}
