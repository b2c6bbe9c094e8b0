//! The cases that nobody tuned for.

use std::time::Duration;

use crate::events::{Shape, USUAL};
use crate::measure::Figures;
use crate::rig::{Rig, server_options};
use crate::support::{Certificates, Kind, Server, Setup, TestBroker};
use crate::way::{AT_64, Way, relay};

pub async fn measure(rig: &Rig<'_>) {
    rig.heading("Other cases, by socket unless named", &Figures::COLUMNS);
    for (case, shape) in [
        ("the usual 700 bytes and 200 conversations", USUAL),
        (
            "one conversation",
            Shape {
                conversations: 1,
                ..USUAL
            },
        ),
        (
            "100-byte events",
            Shape {
                bytes: 100,
                ..USUAL
            },
        ),
        (
            "500 kB events",
            Shape {
                bytes: 500_000,
                ..USUAL
            },
        ),
    ] {
        if rig.wants(case) {
            Way::Socket
                .measure(rig, &rig.fresh().await, shape, |setup| setup)
                .await
                .print(case);
        }
    }
    traced(rig, "every event traced").await;
    through_a_standby(rig, "64 webhooks through a standby").await;
    if let Some(server) = &rig.server {
        far_away(rig, server, "a broker 2 ms away").await;
        over_tls(rig, "TLS to the broker").await;
    }
}

async fn traced(rig: &Rig<'_>, case: &str) {
    if !rig.wants(case) {
        return;
    }
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let discard = axum::Router::new().fallback(async |_: bytes::Bytes| ());
    let collector = tokio::spawn(axum::serve(listener, discard).into_future());
    let trace = |setup: Setup| setup.env("OTEL_EXPORTER_OTLP_ENDPOINT", url);
    Way::Socket
        .measure(rig, &rig.fresh().await, USUAL, trace)
        .await
        .print(case);
    collector.abort();
}

/// Timed until the leader has stored the last event. CPU and memory are the leader's.
async fn through_a_standby(rig: &Rig<'_>, case: &str) {
    if !rig.wants(case) {
        return;
    }
    let (sim, broker) = (relay(AT_64), rig.fresh().await);
    let setup = Setup::new(&sim, &broker).webhooks();
    let (leader, standby) = (setup.lead().await, setup.start());
    standby.wait_role("standby").await;
    let mut events = crate::events::Events::new(USUAL);
    let round = async |count| {
        let started = std::time::Instant::now();
        let answered = AT_64
            .deliver(&sim, standby.webhook_port, events.make(count))
            .await;
        let prepared = started.elapsed() - answered;
        let stored = async || leader.status().await["totals"]["events_published"] == events.made;
        crate::support::eventually("the leader", crate::support::PATIENCE, stored).await;
        started.elapsed() - prepared
    };
    crate::measure::rounds(rig, &leader.process, round)
        .await
        .print(case);
    events.assert_stored(&broker).await;
}

async fn far_away(rig: &Rig<'_>, server: &Server, case: &str) {
    if !rig.wants(case) {
        return;
    }
    let (proxy, url) = server.proxy().await;
    proxy.delay_replies(Duration::from_millis(2));
    let through_proxy = |setup: Setup| setup.set("broker.url", url);
    Way::Socket
        .measure(rig, &rig.fresh().await, USUAL, through_proxy)
        .await
        .print(case);
}

async fn over_tls(rig: &Rig<'_>, case: &str) {
    if !rig.wants(case) {
        return;
    }
    let certificates = Certificates::generate();
    let identity = &certificates.server;
    let (cert, key, both) = (
        identity.cert.display(),
        identity.key.display(),
        identity.key_and_cert.display(),
    );
    let options = match rig.kind {
        Kind::Kafka => server_options()
            .kafka_protocol("SSL")
            .config(format!("ssl.keystore.type=PEM\nssl.keystore.location={both}")),
        Kind::Nats => server_options()
            .config(format!("tls {{ cert_file: \"{cert}\", key_file: \"{key}\" }}\nallow_non_tls: true")),
        _ => server_options().config(format!(
            "listeners.ssl.1 = 127.0.0.1:{{spare_port}}\nssl_options.certfile = {cert}\nssl_options.keyfile = {key}"
        )),
    };
    let server = Server::start_with(rig.kind, options).await;
    // The check of what was stored goes through a port without TLS.
    let (secured, plain) = match rig.kind {
        Kind::Kafka => (
            format!("kafkas://127.0.0.1:{}", server.port()),
            server.port() + 1,
        ),
        Kind::Nats => (format!("tls://127.0.0.1:{}", server.port()), server.port()),
        _ => (
            format!("amqps://guest:guest@127.0.0.1:{}", server.spare_port()),
            server.port(),
        ),
    };
    let secure = |setup: Setup| {
        setup
            .set("broker.url", &secured)
            .set("broker.tls.ca_file", certificates.ca.display())
    };
    let broker = || TestBroker::at(rig.kind, rig.kind.url([plain]));
    rig.warm_up(broker, secure).await;
    Way::Socket
        .measure(rig, &broker(), USUAL, secure)
        .await
        .print(case);
}
