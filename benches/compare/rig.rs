//! One broker of the benchmark's own, and the size of the rounds.

use std::time::{Duration, Instant};

use relay_bridge::broker;
use relay_bridge::config::BrokerConfig;

use crate::bare::Headers;
use crate::events::{Events, USUAL};
use crate::support::{Kind, Options, Server, Setup, TestBroker};
use crate::way::Way;
use crate::{Arguments, bare};

const KAFKA_WARMS_UP_IN: Duration = Duration::from_secs(45);

pub struct Rig<'a> {
    pub kind: Kind,
    pub server: Option<Server>,
    pub arguments: &'a Arguments,
}

/// A server as it runs in production, where the tests' options favour a quick start.
pub fn server_options() -> Options {
    Options::default().env("KAFKA_JVM_OPTIONS", "-Xms1g -Xmx1g")
}

impl<'a> Rig<'a> {
    pub async fn start(kind: Kind, arguments: &'a Arguments) -> Self {
        let server = match kind {
            Kind::Sqlite => None,
            _ if arguments.url.is_some() => None,
            _ => Some(Server::start_with(kind, server_options()).await),
        };
        let rig = Self {
            kind,
            server,
            arguments,
        };
        if let Some(server) = &rig.server {
            rig.warm_up(|| server.broker(), |setup| setup).await;
        }
        rig
    }

    /// Or the first contender would pay for Kafka's JIT compiler.
    pub async fn warm_up(&self, broker: impl Fn() -> TestBroker, adjust: impl Fn(Setup) -> Setup) {
        let started = Instant::now();
        while self.kind == Kind::Kafka && started.elapsed() < KAFKA_WARMS_UP_IN {
            let broker = broker();
            Way::Socket.measure(self, &broker, USUAL, &adjust).await;
            bare::round(&broker, Headers::None, 64, &mut Events::new(USUAL), 100_000);
        }
    }

    /// New destinations, as the bridge makes them. Every contender writes to such.
    pub async fn fresh(&self) -> TestBroker {
        let fresh = match (&self.server, &self.arguments.url) {
            (Some(server), _) => server.broker(),
            (None, Some(url)) => TestBroker::at(self.kind, url),
            (None, None) => TestBroker::shared(self.kind).await,
        };
        let config = BrokerConfig::from_url(&fresh.url, &fresh.prefix).unwrap();
        let session = broker::connect(&config).await.unwrap();
        session.prepare().await.unwrap();
        session.close().await;
        fresh
    }

    pub fn wants(&self, case: &str) -> bool {
        let only = &self.arguments.only;
        only.is_empty() || only.iter().any(|word| case.contains(word))
    }

    /// Starts a Markdown table.
    pub fn heading(&self, title: &str, columns: &[&str]) {
        println!("\n### {title}: {:?}\n", self.kind);
        println!(
            "| {} |\n|{}",
            columns.join(" | "),
            " --- |".repeat(columns.len())
        );
    }
}
