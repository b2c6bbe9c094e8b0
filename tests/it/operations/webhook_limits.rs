//! The webhook port's limits on size, time, memory and connections.

use relay_bridge::internals::relay::{MAX_BODY_BYTES, MAX_CONNECTIONS, MAX_HEADER_BYTES};
use relay_bridge::sim::WEBHOOK_SECRET;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::support::{Bridge, TEST_TIMEOUT, Testbed};

const START: &str = "POST /webhooks/relay HTTP/1.1\r\nhost: bridge\r\n";
const FORGED: &str = "webhook-id: a\r\nwebhook-timestamp: 1\r\nwebhook-signature: v1,AAAA\r\n";

async fn start_with_webhooks() -> (Testbed, Bridge) {
    let bed = Testbed::on_sqlite().await;
    let bridge = bed.setup.clone().webhooks().lead().await;
    let agent = bed.sim.agent();
    agent.add_webhook(&bridge.webhook_url(), WEBHOOK_SECRET).unwrap();
    (bed, bridge)
}

/// The bridge may hang up before it has read everything.
async fn send(bridge: &Bridge, head: &str, body: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", bridge.webhook_port)).await.unwrap();
    stream.write_all(head.as_bytes()).await.ok();
    stream.write_all(body).await.ok();
    stream
}

/// The status of the answer, or nothing if the connection ends without one.
async fn status(mut stream: TcpStream) -> Option<String> {
    let mut start = [0; "HTTP/1.1 200".len()];
    timeout(TEST_TIMEOUT, stream.read_exact(&mut start)).await.unwrap().ok()?;
    Some(String::from_utf8_lossy(&start[9..]).into())
}

fn head_with_length(length: usize) -> String {
    format!("{START}{FORGED}content-length: {length}\r\n\r\n")
}

#[tokio::test]
async fn what_is_too_large_or_too_slow_is_refused() {
    let (bed, bridge) = start_with_webhooks().await;
    let slow_head = send(&bridge, START, b"").await;
    let slow_body = send(&bridge, &head_with_length(100), b"{").await;
    let padding = "a".repeat(MAX_HEADER_BYTES);
    let chunked = format!("{START}{FORGED}transfer-encoding: chunked\r\n\r\nffffff\r\n");
    for (head, body, expected) in [
        (format!("{START}\r\n"), 0, "401"),
        (head_with_length(MAX_BODY_BYTES + 1), 0, "413"),
        (chunked, MAX_BODY_BYTES + 1, "413"),
        (format!("{START}padding: {padding}\r\n\r\n"), 0, "431"),
    ] {
        let stream = send(&bridge, &head, &vec![b' '; body]).await;
        assert_eq!(status(stream).await.as_deref(), Some(expected));
    }
    bed.round_trip(&bed.sim.agent()).await;
    assert_eq!(status(slow_body).await.as_deref(), Some("503"));
    assert_eq!(status(slow_head).await, None);
    bridge.wait_metric("webhook_connections_dropped_total", 1).await;
}

#[tokio::test]
async fn many_unsigned_requests_cost_bounded_memory_and_no_real_delivery() {
    rlimit::increase_nofile_limit(16_384).unwrap();
    let (bed, bridge) = start_with_webhooks().await;
    let (agent, before) = (bed.sim.agent(), bridge.process.peak_memory_mib());
    let (person, body) = (agent.conversation("ana"), vec![b' '; MAX_BODY_BYTES - 1]);
    let (unfinished, mut connections) = (head_with_length(MAX_BODY_BYTES), Vec::new());
    // Together they offer 340 MiB, and none finishes its request.
    for n in 0..MAX_CONNECTIONS + 400 {
        let length = if n % 35 == 0 { body.len() } else { 15_000 };
        connections.push(send(&bridge, &unfinished, &body[..length]).await);
        if n % 100 == 0 {
            person.say("hello");
        }
    }
    let counts = agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap();
    assert_eq!((counts.acknowledged, counts.webhook_failures), (15, 0));
    let grown = bridge.process.peak_memory_mib() - before;
    assert!(grown < 128, "it grew by {grown} MiB");
}

#[tokio::test]
async fn past_the_connection_limit_the_oldest_unfinished_request_is_dropped() {
    rlimit::increase_nofile_limit(16_384).unwrap();
    let (bed, bridge) = start_with_webhooks().await;
    let mut connections = Vec::new();
    for _ in 0..MAX_CONNECTIONS + 1 {
        connections.push(send(&bridge, &head_with_length(2), b"{").await);
    }
    // At its deadline it would have had a 503.
    assert_eq!(status(connections.remove(0)).await, None);
    bed.round_trip(&bed.sim.agent()).await;
    assert_eq!(bed.sim.agent().counts().webhook_failures, 0);
}
