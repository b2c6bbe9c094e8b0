//! Relay's side of a benchmark. All work but the writing is done before the clock starts.

use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use relay_bridge::internals::config::signing_keys;
use relay_bridge::sim::{Agent, WEBHOOK_SECRET};
use ring::hmac;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{TEST_TIMEOUT, eventually};

pub fn signing_key() -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, &signing_keys(WEBHOOK_SECRET).unwrap()[0])
}

/// Whole HTTP requests, signed.
pub fn webhooks(events: impl Iterator<Item = (String, Bytes)>) -> Vec<Vec<u8>> {
    let (key, now) = (signing_key(), jiff::Timestamp::now().as_second());
    let requests = events.map(|(id, body)| {
        let signature = hmac::sign(&key, &[format!("{id}.{now}.").as_bytes(), &body].concat());
        let head = format!(
            "POST /webhooks/relay HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n\
             content-length: {}\r\nwebhook-id: {id}\r\nwebhook-timestamp: {now}\r\n\
             webhook-signature: v1,{}\r\n\r\n",
            body.len(),
            STANDARD.encode(signature),
        );
        [head.as_bytes(), &body].concat()
    });
    requests.collect()
}

pub struct Connection {
    stream: TcpStream,
    answer: Vec<u8>,
}

impl Connection {
    pub async fn open(port: u16) -> Self {
        let connect = async || TcpStream::connect(("127.0.0.1", port)).await;
        let stream = eventually("the webhook port", TEST_TIMEOUT, connect).await;
        stream.set_nodelay(true).unwrap();
        let answer = Vec::with_capacity(2048);
        Self { stream, answer }
    }

    /// Returns whether the answer was a 2xx.
    pub async fn post(&mut self, request: &[u8]) -> bool {
        self.stream.write_all(request).await.unwrap();
        self.answer.clear();
        while !is_whole(&self.answer) {
            let read = self.stream.read_buf(&mut self.answer).await.unwrap();
            assert_ne!(read, 0, "the connection was closed");
        }
        self.answer.starts_with(b"HTTP/1.1 2")
    }
}

fn is_whole(answer: &[u8]) -> bool {
    let answer = std::str::from_utf8(answer).unwrap();
    let Some((head, body)) = answer.split_once("\r\n\r\n") else {
        return false;
    };
    let mut headers = head.lines().filter_map(|line| line.split_once(": "));
    match headers.find(|(name, _)| name.eq_ignore_ascii_case("content-length")) {
        Some((_, length)) => body.len() >= length.parse().unwrap(),
        None => head.starts_with("HTTP/1.1 204") || body.ends_with("0\r\n\r\n"),
    }
}

/// Keeps one request in flight on each connection, and repeats a refused one as Relay would.
pub fn post_all(port: u16, connections: usize, requests: &[Vec<u8>]) -> Duration {
    on_one_thread(post_on_each(port, connections, requests))
}

/// Runs `work` on a runtime of one thread, where a wake-up costs no system call.
pub fn on_one_thread<T>(work: impl Future<Output = T>) -> T {
    tokio::task::block_in_place(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.unwrap().block_on(work)
    })
}

async fn post_on_each(port: u16, connections: usize, requests: &[Vec<u8>]) -> Duration {
    let mut open = Vec::new();
    for _ in 0..connections {
        open.push(Connection::open(port).await);
    }
    let (waiting, started) = (&Mutex::new(requests.iter()), Instant::now());
    let senders = open.iter_mut().map(|connection| async move {
        while let Some(request) = { waiting.lock().next() } {
            while !connection.post(request).await {
                assert!(started.elapsed() < TEST_TIMEOUT, "webhooks are refused");
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
    });
    let senders: FuturesUnordered<_> = senders.collect();
    senders.count().await;
    started.elapsed()
}

/// Releases the held backlog, and times the socket or poll until Relay has every acknowledgement.
pub async fn release(agent: &Agent) -> Duration {
    let started = Instant::now();
    agent.hold_events(false);
    agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap();
    started.elapsed()
}

pub fn hold(agent: &Agent, events: impl Iterator<Item = (String, Bytes)>) {
    agent.hold_events(true);
    for (id, body) in events {
        agent.emit_raw(&id, body);
    }
}
