//! The streams, subjects and headers that other clients see.

use async_nats::HeaderMap;
use async_nats::jetstream::stream::{RetentionPolicy, StorageType};
use futures_util::StreamExt;

use super::{client, stream_name};
use crate::contract::testbed::*;
use crate::support::{Kind, TEST_TIMEOUT, eventually};

#[tokio::test]
#[ignore = "needs NATS"]
async fn each_destination_gets_a_stream_and_the_state_a_bucket() {
    use RetentionPolicy::{Limits, WorkQueue};
    let bed = ContractTestbed::new(Kind::Nats).await;
    let (session, _lease) = bed.leader().await;
    let client = client(&bed).await;
    for (name, subject, retention, days) in [
        ("EVENTS", "events.>", Limits, 35),
        ("OUTBOUND", "outbound", WorkQueue, 0),
        ("RESULTS", "results", Limits, 7),
        ("DEAD_LETTERS", "dead-letters", Limits, 0),
        ("INBOX", "inbox", WorkQueue, 0),
        ("BACKLOG", "backlog", Limits, 0),
    ] {
        let stream = client.get_stream(stream_name(&bed, name)).await.unwrap();
        let config = &stream.cached_info().config;
        assert_eq!(config.subjects, [format!("{}.{subject}", bed.config.prefix)]);
        assert_eq!((config.retention, config.storage), (retention, StorageType::File));
        assert_eq!(config.max_age.as_secs(), days * 86_400);
    }

    session.save_state("agent.a-1", "saved".into()).await.unwrap();
    let bucket = client.get_key_value(stream_name(&bed, "STATE")).await.unwrap();
    assert_eq!(bucket.get("state.agent_a-1").await.unwrap().unwrap(), "saved");
    bucket.delete("state.agent_a-1").await.unwrap();
    assert!(session.load_state().await.unwrap().values.is_empty());
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn an_event_is_a_cloud_event_that_is_stored_once() {
    let bed = ContractTestbed::new(Kind::Nats).await;
    let names = bed.config.destinations.clone();
    let session = bed.session().await;
    for id in ["a b", "a b", "a\nb", "a%20b"] {
        let event = typed_event(id, "chat.odd *..type");
        session.publish(&names.events, event).await.unwrap();
    }

    let stream = client(&bed).await.get_stream(stream_name(&bed, "EVENTS")).await.unwrap();
    assert_eq!(stream.cached_info().state.messages, 3);
    let first = stream.get_raw_message(1).await.unwrap();
    let subject = format!("{}.events.chat.odd%20%2A.%.type", bed.config.prefix);
    assert_eq!(first.subject.as_str(), subject);
    for (name, value) in [
        ("Nats-Msg-Id", "a%20b"),
        ("ce-id", "a%20b"),
        ("ce-specversion", "1.0"),
        ("ce-type", "chat.odd%20*..type"),
        ("ce-source", "/relay/agents/agent-1"),
        ("ce-datacontenttype", "application/json"),
    ] {
        assert_eq!(first.headers.get(name).unwrap().as_str(), value);
    }
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_result_is_copied_only_to_an_inbox() {
    let bed = ContractTestbed::new(Kind::Nats).await;
    let names = bed.config.destinations.clone();
    let (session, _lease) = bed.leader().await;
    let bot = client(&bed).await;
    let inbox = bot.client().new_inbox();
    let mut replies = bot.client().subscribe(inbox.clone()).await.unwrap();
    let mut commands = session.consume(&names.commands, 10).await.unwrap();

    for address in ["$JS.API.STREAM.PURGE.X", "_INBOX.a b", "_INBOX.>", "_INBOX.", &inbox] {
        let mut headers = HeaderMap::new();
        headers.insert("Reply-To", address);
        let subject = bed.config.destinations.commands.to_string();
        let published = bot.publish_with_headers(subject, headers, "{}".into());
        published.await.unwrap().await.unwrap();
        let reply_to = next(&mut commands.deliveries).await.stored.reply_to;
        assert_eq!(reply_to.is_some(), address == inbox, "{address}");
        if let Some(to) = reply_to {
            session.reply(&to, message("done")).await;
        }
    }
    assert_eq!(soon(replies.next()).await.unwrap().payload, "done");
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_reader_leaves_no_consumer_behind() {
    let bed = ContractTestbed::new(Kind::Nats).await;
    let names = bed.config.destinations.clone();
    let session = bed.session().await;
    let stream = client(&bed).await.get_stream(stream_name(&bed, "EVENTS")).await.unwrap();
    let consumers = async || stream.get_info().await.unwrap().state.consumer_count;
    let watcher = session.watch(&names.events).await.unwrap();
    assert_eq!(consumers().await, 1);
    drop(watcher);
    eventually("the consumer to go", TEST_TIMEOUT, async || consumers().await == 0).await;
}
