//! What is published comes back as it went in, or is refused.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use relay_bridge::internals::broker::{BrokerError, OrderedPublisher, Session};
use relay_bridge::internals::model::{Attributes, Message};

use super::on_every_adapter;
use super::testbed::*;

on_every_adapter!(
    bytes_and_headers_come_back_unchanged,
    attributes_come_back_unchanged,
    one_conversation_keeps_its_order,
    a_bulk_publisher_has_no_more_in_flight_than_a_slow_link_carries_in_time,
    the_size_limit_is_a_sharp_edge,
    odd_types_and_ids_are_stored_or_refused,
);

const ODD_TEXT: [&str; 9] = [
    "",
    " padded ",
    "two\r\nlines\n",
    "tab\tand nul\0",
    "100%",
    "%41 %0A",
    "\"quoted\": a, b; c",
    "größe 日本語 👍",
    "\u{a0}\u{2028}\u{85}",
];

fn headers(message: &Message) -> BTreeMap<&str, &str> {
    let headers = message.headers.iter();
    headers.map(|(name, value)| (&**name, &**value)).collect()
}

async fn bytes_and_headers_come_back_unchanged(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let names = &bed.config.destinations;
    let (session, _lease) = bed.leader().await;
    let mut inbox = session.consume(&names.inbox, 10).await.unwrap();
    let mut results = session.watch(&names.results).await.unwrap();
    let bodies = [(0..=255).collect(), Vec::new(), b"{ \"a\" : 1.0 }\r\n".to_vec()];
    for (id, body) in bodies.into_iter().enumerate() {
        let odd = ODD_TEXT.iter().enumerate();
        let odd = odd.map(|(n, text)| (format!("odd-{n}").into(), text.to_string()));
        let sent = Message { body: body.into(), headers: odd.collect(), ..message(id) };
        for to in [&names.inbox, &names.results] {
            session.publish(to, sent.clone()).await.unwrap();
        }
        let consumed = next(&mut inbox.deliveries).await.stored;
        for found in [consumed, next(&mut results).await] {
            assert_eq!(found.message.body, sent.body);
            assert_eq!(found.message.id, sent.id);
            assert_eq!(headers(&found.message), headers(&sent));
            assert_eq!(found.message.attributes, None);
            assert_eq!(found.reply_to, None);
        }
    }
}

async fn attributes_come_back_unchanged(adapter: Adapter) {
    let mut bed = ContractTestbed::new(adapter).await;
    bed.config.several_agents = true;
    let names = &bed.config.destinations;
    let session = bed.session().await;
    let mut events = session.watch(&names.events).await.unwrap();
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let mut full = event("full").with("traceparent", trace.to_owned());
    let attributes = full.attributes.as_deref_mut().unwrap();
    *attributes = Attributes {
        subject: Some(ODD_TEXT.concat()),
        time: Some("2027-01-02T03:04:05.678Z".into()),
        sender_kind: Some("user".into()),
        ..attributes.clone()
    };
    // Another agent may get the same id.
    let mut twin = event("bare");
    let attributes = twin.attributes.as_deref_mut().unwrap();
    attributes.agent = "sales".into();
    attributes.source = "/relay/agents/agent-2".into();

    for sent in [full, event("bare"), twin] {
        let published = session.publish(&names.events, sent.clone());
        published.await.unwrap();
        let found = next(&mut events).await.message;
        assert_eq!(found.attributes, sent.attributes);
        assert_eq!(headers(&found), headers(&sent));
        assert_eq!(found.id, sent.id);
    }
}

async fn one_conversation_keeps_its_order(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let names = &bed.config.destinations;
    let session = bed.session().await;
    let mut events = session.watch(&names.events).await.unwrap();
    if session.pipelines_in_order() {
        let mut pending: Vec<_> =
            (0..200).map(|n| session.publish(&names.events, event(n))).collect();
        // The order of the calls counts, not that of the polls.
        pending.reverse();
        soon(try_join_all(pending)).await.unwrap();
    } else {
        fill(&session, &names.events, 0..200).await;
    }
    let found = take(&mut events, 200).await;
    assert_eq!(numbers(&found), Vec::from_iter(0..200));
}

async fn the_size_limit_is_a_sharp_edge(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let names = &bed.config.destinations;
    let session = bed.session().await;
    let limit = session.size_limit(&names.events).unwrap();
    let sized =
        |size: usize| Message { body: vec![b'x'; size].into(), ..event(format!("{size:012}")) };
    let takes = async |message| match soon(session.publish(&names.events, message)).await {
        Ok(_) => true,
        Err(BrokerError::Refused(_)) => false,
        Err(error) => panic!("neither stored nor refused: {error}"),
    };

    // Each broker spells headers its own way, but an event's take less than a kilobyte.
    let (mut largest, mut refused) = (limit - 1024, limit);
    assert!(takes(sized(largest)).await);
    assert!(!takes(sized(refused)).await, "headers count");
    while refused - largest > 1 {
        let size = largest.midpoint(refused);
        match takes(sized(size)).await {
            true => largest = size,
            false => refused = size,
        }
    }

    let mut events = session.watch(&names.events).await.unwrap();
    let at_the_edge = Message { body: sized(largest).body, ..sized(0) };
    assert!(!takes(sized(refused)).await);
    assert!(takes(at_the_edge).await);
    assert_eq!(next(&mut events).await.message.body.len(), largest);
}

async fn odd_types_and_ids_are_stored_or_refused(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let names = &bed.config.destinations;
    let session = bed.session().await;
    let mut events = session.watch(&names.events).await.unwrap();
    let long = ["x".repeat(300), "é.".repeat(3000), "y".repeat(70_000)];
    let separators = [".", "a..b", ".a.", "*", "a.>", "#", "a b", "a\nb", "a%20b"];
    let odd = (ODD_TEXT.into_iter().chain(separators)).chain(long.iter().map(String::as_str));

    for (n, text) in odd.enumerate() {
        let odd_type = typed_event(&format!("type-{n}"), text);
        for sent in [odd_type, typed_event(text, "message.received")] {
            match soon(session.publish(&names.events, sent.clone())).await {
                Ok(_) => {
                    let found = next(&mut events).await.message;
                    assert_eq!(found.attributes, sent.attributes);
                    assert_eq!(found.body, sent.body);
                }
                Err(BrokerError::Refused(_)) => {}
                Err(error) => panic!("odd text {n} ended the session: {error}"),
            }
        }
    }
    fill(&session, &names.events, [7]).await;
    assert_eq!(number(&next(&mut events).await), 7);
}

async fn a_bulk_publisher_has_no_more_in_flight_than_a_slow_link_carries_in_time(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let mut publisher = OrderedPublisher::new(&Session::new(bed.session().await));
    let mut pushed = 0;
    while publisher.has_room() {
        let (order_key, body) = (Some(pushed.to_string()), vec![b'x'; 5000].into());
        let message = Message { order_key, body, ..message(pushed) };
        publisher.push(&bed.config.destinations.inbox, message, ());
        pushed += 1;
    }
    // Under half of the deadline, at 500 kB a second.
    assert!((100..500).contains(&pushed), "{pushed} messages");
    for _ in 0..pushed {
        publisher.next().await.unwrap().outcome.unwrap();
    }
    assert!(publisher.is_empty() && publisher.has_room());
}
