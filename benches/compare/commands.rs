//! Working off a backlog of commands while Relay takes 50 ms over each.

use std::collections::HashMap;
use std::time::Duration;

use relay_bridge::sim::{Effect, Fault, Route};
use serde_json::json;

use crate::measure::{Figures, code_mib, cpu_seconds, peak_mib};
use crate::rig::Rig;
use crate::support::{Certificates, PATIENCE, Setup, Topic};
use crate::way::{Way, relay};

const CONVERSATIONS: usize = 500;
const RELAY_ANSWERS_IN: Duration = Duration::from_millis(50);

pub async fn measure(rig: &Rig<'_>) {
    rig.heading(
        "Commands out, of an ideal 10,000 a second",
        &Figures::COLUMNS,
    );
    let certificates = Certificates::generate();
    for (backlog, tls) in [
        (20_000, Some(&certificates)),
        (200_000, Some(&certificates)),
        (200_000, None),
    ] {
        let protocol = tls.map_or("plain HTTP/1.1", |_| "HTTPS");
        let case = format!("backlog of {backlog}, {protocol}");
        if rig.wants(&case) {
            work_off(rig, backlog, tls).await.print(&case);
        }
    }
}

async fn work_off(rig: &Rig<'_>, backlog: usize, tls: Option<&Certificates>) -> Figures {
    let (sim, broker) = (relay(Way::Socket), rig.fresh().await);
    let agent = sim.agent();
    sim.inject(Fault::new(Route::Send, Effect::Delay(RELAY_ANSWERS_IN)));
    let chats: Vec<_> = (0..CONVERSATIONS)
        .map(|n| agent.conversation(&format!("person-{n}")))
        .collect();
    let command = |n: usize| json!({"conversation_id": chats[n % CONVERSATIONS].id(), "text": format!("{n:080}")});
    let commands: Vec<_> = (0..backlog).map(command).collect();
    Topic::open(&broker, "outbound")
        .await
        .publish(&commands)
        .await;

    let setup = Setup::new(&sim, &broker).set("outbound.pace", false);
    let mut bridge = match tls {
        Some(certificates) => setup.over_https(certificates, sim.address()).await.start(),
        None => setup.start(),
    };
    let sent = agent.wait_sent(backlog, PATIENCE).await.unwrap();
    let figures = Figures {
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
        assert!(
            before < Some(&message.text),
            "a send is doubled or out of order"
        );
    }
    let mut results = 0;
    Topic::open(&broker, "results")
        .await
        .stream(|_| results += 1)
        .await
        .unwrap();
    assert_eq!((agent.counts().sent, results), (backlog, backlog));
    figures
}
