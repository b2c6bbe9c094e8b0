//! Cases that the bridge was not tuned for: other events, tracing, a standby, latency and TLS.

use std::time::Duration;

use crate::event_fixtures::{DEFAULT_SHAPE, EventShape};
use crate::harness::{Harness, server_options};
use crate::measure::Measurement;
use crate::support::{BridgeSetup, Certificates, Kind, Server, TestBroker};
use crate::transport::{Transport, WEBHOOKS_64, start_sim};

pub async fn measure(harness: &Harness<'_>) {
    harness.heading("Other cases, by socket unless named", &Measurement::COLUMNS);
    for (case, shape) in [
        ("the usual 700 bytes and 200 conversations", DEFAULT_SHAPE),
        ("one conversation", EventShape { conversations: 1, ..DEFAULT_SHAPE }),
        ("100-byte events", EventShape { bytes: 100, ..DEFAULT_SHAPE }),
        ("500 kB events", EventShape { bytes: 500_000, ..DEFAULT_SHAPE }),
    ] {
        if harness.wants(case) {
            Transport::Socket
                .measure(harness, &harness.new_prefix().await, shape, |setup| setup)
                .await
                .print(case);
        }
    }
    traced(harness, "every event traced").await;
    through_a_standby(harness, "64 webhooks through a standby").await;
    if let Some(server) = &harness.server {
        distant_broker(harness, server, "a broker 2 ms away").await;
        over_tls(harness, "TLS to the broker").await;
    }
}

async fn traced(harness: &Harness<'_>, case: &str) {
    if !harness.wants(case) {
        return;
    }
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let discard = axum::Router::new().fallback(async |_: bytes::Bytes| ());
    let collector = tokio::spawn(axum::serve(listener, discard).into_future());
    let trace = |setup: BridgeSetup| setup.env("OTEL_EXPORTER_OTLP_ENDPOINT", url);
    Transport::Socket
        .measure(harness, &harness.new_prefix().await, DEFAULT_SHAPE, trace)
        .await
        .print(case);
    collector.abort();
}

/// Timed until the leader has stored the last event. CPU and memory are the leader's.
async fn through_a_standby(harness: &Harness<'_>, case: &str) {
    if !harness.wants(case) {
        return;
    }
    let (sim, broker) = (start_sim(WEBHOOKS_64), harness.new_prefix().await);
    let setup = BridgeSetup::new(&sim, &broker).webhooks();
    let (leader, standby) = (setup.lead().await, setup.start());
    standby.wait_role("standby").await;
    let mut events = crate::event_fixtures::Events::new(DEFAULT_SHAPE);
    let round = async |count| {
        let started = std::time::Instant::now();
        let answered = WEBHOOKS_64.deliver(&sim, standby.webhook_port, events.make(count)).await;
        let prepared = started.elapsed() - answered;
        let stored = async || leader.status().await["totals"]["events_published"] == events.made;
        crate::support::eventually("the leader", crate::support::TEST_TIMEOUT, stored).await;
        started.elapsed() - prepared
    };
    crate::measure::rounds(harness, &leader.process, round).await.print(case);
    events.assert_stored(&broker).await;
}

async fn distant_broker(harness: &Harness<'_>, server: &Server, case: &str) {
    if !harness.wants(case) {
        return;
    }
    let (proxy, url) = server.proxy().await;
    proxy.delay_replies(Duration::from_millis(2));
    let through_proxy = |setup: BridgeSetup| setup.set("broker.url", url);
    Transport::Socket
        .measure(harness, &harness.new_prefix().await, DEFAULT_SHAPE, through_proxy)
        .await
        .print(case);
}

async fn over_tls(harness: &Harness<'_>, case: &str) {
    if !harness.wants(case) {
        return;
    }
    let certificates = Certificates::generate();
    let identity = &certificates.server;
    let (cert, key, both) =
        (identity.cert.display(), identity.key.display(), identity.key_and_cert.display());
    let options = match harness.kind {
        Kind::Kafka => server_options()
            .kafka_protocol("SSL")
            .config(format!("ssl.keystore.type=PEM\nssl.keystore.location={both}")),
        Kind::Nats => server_options()
            .config(format!("tls {{ cert_file: \"{cert}\", key_file: \"{key}\" }}\nallow_non_tls: true")),
        _ => server_options().config(format!(
            "listeners.ssl.1 = 127.0.0.1:{{spare_port}}\nssl_options.certfile = {cert}\nssl_options.keyfile = {key}"
        )),
    };
    let server = Server::start_with(harness.kind, options).await;
    // The check of what was stored goes through a port without TLS.
    let (secured, plain) = match harness.kind {
        Kind::Kafka => (format!("kafkas://127.0.0.1:{}", server.port()), server.port() + 1),
        Kind::Nats => (format!("tls://127.0.0.1:{}", server.port()), server.port()),
        _ => (format!("amqps://guest:guest@127.0.0.1:{}", server.spare_port()), server.port()),
    };
    let secure = |setup: BridgeSetup| {
        setup.set("broker.url", &secured).set("broker.tls.ca_file", certificates.ca.display())
    };
    let broker = || TestBroker::at(harness.kind, harness.kind.url([plain]));
    harness.warm_up(broker, secure).await;
    Transport::Socket.measure(harness, &broker(), DEFAULT_SHAPE, secure).await.print(case);
}
