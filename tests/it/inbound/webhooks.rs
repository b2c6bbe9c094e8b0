//! Webhooks: signatures, repeats, and what a 2xx stands for.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use relay_bridge::sim::Generation::{Current, Cursor};
use relay_bridge::sim::WEBHOOK_SECRET;
use ring::hmac;

use super::testbed::{InboundTestbed, wait_total};
use crate::support::bridge::http_client;
use crate::support::{TEST_TIMEOUT, eventually};

const OTHER_SECRET: &str = "whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";
const UNKNOWN_SECRET: &str = "whsec_dGhpcyBzZWNyZXQgaXMgbm90IGNvbmZpZ3VyZWQgISE=";

/// Sends an event as Relay would have signed it `age` seconds ago, and returns the status.
async fn post(url: &str, secret: &str, age: i64, id: &str) -> u16 {
    let body = format!(r#"{{"event_id":"{id}","event_type":"t"}}"#);
    let time = Timestamp::now().as_second() - age;
    let key = hmac::Key::new(hmac::HMAC_SHA256, &STANDARD.decode(&secret[6..]).unwrap());
    let signature = STANDARD.encode(hmac::sign(&key, format!("{id}.{time}.{body}").as_bytes()));
    let request = (http_client().post(url).header("webhook-id", id))
        .header("webhook-timestamp", time)
        .header("webhook-signature", format!("v2,other v1,{signature}"));
    request.body(body).send().await.unwrap().status().as_u16()
}

async fn ids(bed: &InboundTestbed) -> Vec<String> {
    let stored = bed.stored().await;
    stored.into_iter().filter_map(|record| record.id).collect()
}

#[tokio::test]
async fn each_secret_is_taken_and_only_an_unsigned_request_is_refused_for_good() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let secrets = format!("{WEBHOOK_SECRET} {OTHER_SECRET}");
    let bridge = bed.setup.clone().env("RELAY_WEBHOOK_SECRET", secrets).lead().await;
    let url = bridge.webhook_url();
    let unsigned = http_client().post(&url).body("{}").send().await.unwrap();
    assert_eq!(unsigned.status(), 401);
    for (path, secret, age, id, status) in [
        ("", UNKNOWN_SECRET, 0, "wrong secret", 503),
        ("", WEBHOOK_SECRET, 600, "old", 503),
        ("", WEBHOOK_SECRET, -600, "early", 503),
        ("/nobody", WEBHOOK_SECRET, 0, "wrong path", 503),
        ("", WEBHOOK_SECRET, 0, "first", 200),
        ("", OTHER_SECRET, 0, "second", 200),
        ("", OTHER_SECRET, 0, "first", 200),
    ] {
        assert_eq!(post(&format!("{url}{path}"), secret, age, id).await, status, "{id}");
    }
    let mut events = bed.topic("events").await;
    events.at_least(2).await;
    assert_eq!(ids(&bed).await, ["first", "second"]);
}

#[tokio::test]
async fn no_2xx_comes_before_the_receipt_from_a_leader_or_a_standby() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let setup = bed.setup.clone().webhooks();
    let (leader, standby) = (setup.lead().await, setup.start());
    standby.wait_role("standby").await;
    let urls = [leader.webhook_url(), standby.webhook_url()];
    let both = async || {
        tokio::join!(post(&urls[0], WEBHOOK_SECRET, 0, "e"), post(&urls[1], WEBHOOK_SECRET, 0, "e"))
    };
    let stall = bed.stall();
    assert_eq!(both().await, (503, 503));
    drop(stall);
    eventually("two 2xx", TEST_TIMEOUT, async || both().await == (200, 200)).await;
    assert_eq!(post(&urls[1], WEBHOOK_SECRET, 0, "last").await, 200);
    bed.topic("events").await.at_least(2).await;
    assert_eq!(ids(&bed).await, ["e", "last"]);
}

#[tokio::test]
async fn a_repeat_after_a_restart_is_stored_once() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let (mut bridge, _) = bed.lead_with_webhooks().await;
    let said = bed.say_and_wait(400).await;
    assert!(bridge.terminate().await.success());
    bridge.restart();
    bed.agent.redeliver(&said[0]);
    bed.agent.redeliver(&said[399]);
    wait_total(&bridge, "events_duplicate", 2).await;
    assert!(bed.assert_exact().await.is_empty());
}

#[tokio::test]
async fn a_change_of_transport_stores_each_event_once() {
    for generation in [Current, Cursor] {
        let bed = InboundTestbed::on_sqlite(generation).await;
        let mut pulling = bed.pulling().await;
        bed.agent.lose_acks(true);
        bed.say(300);
        wait_total(&pulling, "events_published", 300).await;
        assert!(pulling.terminate().await.success());

        let (mut hooked, webhook) = bed.lead_with_webhooks().await;
        bed.say(300);
        wait_total(&hooked, "events_published", 300).await;
        assert!(hooked.terminate().await.success());

        webhook.remove();
        bed.agent.lose_acks(false);
        let _pulling = bed.pulling().await;
        bed.acknowledged().await;
        let mut stored = ids(&bed).await;
        let mut said: Vec<_> =
            bed.agent.events().iter().map(|event| event.id.to_string()).collect();
        stored.sort();
        said.sort();
        assert!(stored == said, "{} stored of {}", stored.len(), said.len());
    }
}
