//! Working off a backlog of commands while Relay takes 50 ms over each, and sending with no backlog.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use relay_bridge::sim::{Conversation, Effect, Fault, Route};
use serde_json::json;

use crate::harness::Harness;
use crate::measure::{Measurement, code_mib, cpu_seconds, peak_mib, quantile};
use crate::support::{BridgeSetup, Certificates, TEST_TIMEOUT, Topic};
use crate::transport::{Transport, start_sim};

const CONVERSATIONS: usize = 500;
const RELAY_ANSWERS_IN: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
struct Case {
    backlog: usize,
    https: bool,
    keyed: bool,
}

const DEFAULT_CASE: Case = Case { backlog: 200_000, https: true, keyed: true };

pub async fn measure(harness: &Harness<'_>) {
    harness.heading("Commands out, of an ideal 10,000 a second", &Measurement::COLUMNS);
    for (name, case) in [
        ("a backlog of 20,000", Case { backlog: 20_000, ..DEFAULT_CASE }),
        ("a backlog of 200,000", DEFAULT_CASE),
        ("200,000 without keys", Case { keyed: false, ..DEFAULT_CASE }),
        ("200,000 over plain HTTP/1.1", Case { https: false, ..DEFAULT_CASE }),
    ] {
        if harness.wants(name) {
            send_backlog(harness, case).await.print(name);
        }
    }
    if harness.wants("no backlog") {
        harness.heading(
            "Commands with no backlog",
            &["At once", "ms until all are sent, median", "p99"],
        );
        send_rounds(harness).await;
    }
}

/// Relay answers at once, and each round is published when the last one has been sent.
async fn send_rounds(harness: &Harness<'_>) {
    const ROUNDS: usize = 200;
    let (sim, broker) = (start_sim(Transport::Socket), harness.new_prefix().await);
    let _bridge = BridgeSetup::new(&sim, &broker).set("outbound.pace", false).lead().await;
    let (agent, mut topic, mut sent) = (sim.agent(), Topic::open(&broker, "outbound").await, 0);
    for at_once in [1, 200] {
        let chats =
            Vec::from_iter((0..at_once).map(|n| agent.conversation(&format!("person-{n}"))));
        let mut took = Vec::new();
        for _ in 0..ROUNDS {
            let command = |(chat, n): (&Conversation, usize)| json!({"conversation_id": chat.id(), "text": "Hi", "idempotency_key": format!("reply-{n}")});
            let (commands, published) =
                (Vec::from_iter(chats.iter().zip(sent..).map(command)), Instant::now());
            topic.publish(&commands).await;
            sent += at_once;
            agent.wait_until(TEST_TIMEOUT, move |counts| counts.sent >= sent).await.unwrap();
            took.push(published.elapsed().as_secs_f64() * 1000.0);
        }
        let (median, p99) = (quantile(&mut took, 0.5), quantile(&mut took, 0.99));
        println!("| {at_once} | {median:.2} | {p99:.2} |");
    }
}

async fn send_backlog(harness: &Harness<'_>, case: Case) -> Measurement {
    let (backlog, certificates) = (case.backlog, Certificates::generate());
    let (sim, broker) = (start_sim(Transport::Socket), harness.new_prefix().await);
    let agent = sim.agent();
    sim.inject(Fault::new(Route::Send, Effect::Delay(RELAY_ANSWERS_IN)));
    let chats: Vec<_> =
        (0..CONVERSATIONS).map(|n| agent.conversation(&format!("person-{n}"))).collect();
    let command = |n: usize| {
        let (chat, text) = (chats[n % CONVERSATIONS].id(), format!("{n:080}"));
        let key = case.keyed.then(|| format!("reply-{n}"));
        json!({"conversation_id": chat, "text": text, "idempotency_key": key})
    };
    let commands: Vec<_> = (0..backlog).map(command).collect();
    Topic::open(&broker, "outbound").await.publish(&commands).await;

    let setup = BridgeSetup::new(&sim, &broker).set("outbound.pace", false);
    let mut bridge = match case.https {
        true => setup.over_https(&certificates, sim.address()).await.start(),
        false => setup.start(),
    };
    let sent = agent.wait_sent(backlog, TEST_TIMEOUT).await.unwrap();
    let measurement = Measurement {
        per_second: backlog as f64
            / (sent[backlog - 1].received - sent[0].received + RELAY_ANSWERS_IN).as_secs_f64(),
        cpu_micros: cpu_seconds(&bridge.process) * 1e6 / backlog as f64,
        peak_mib: peak_mib(&bridge.process),
        code_mib: code_mib(&bridge.process),
    };

    assert!(bridge.terminate().await.success());
    let mut latest = HashMap::new();
    for message in &sent {
        let before = latest.insert(&message.conversation_id, &message.text);
        assert!(before < Some(&message.text), "a send is doubled or out of order");
    }
    let mut results = 0;
    Topic::open(&broker, "results").await.stream(|_| results += 1).await.unwrap();
    assert_eq!((agent.counts().sent, results), (backlog, backlog));
    measurement
}
