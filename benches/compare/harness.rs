//! The benchmark's own broker, its arguments, and the headings of its tables.

use std::time::{Duration, Instant};

use crate::baselines::Headers;
use crate::event_fixtures::{DEFAULT_SHAPE, Events};
use crate::support::{BridgeSetup, Kind, Options, Server, TestBroker};
use crate::transport::Transport;
use crate::{Arguments, Section, baselines};

const KAFKA_WARMS_UP_IN: Duration = Duration::from_secs(45);

pub struct Harness<'a> {
    pub kind: Kind,
    pub server: Option<Server>,
    pub arguments: &'a Arguments,
}

/// Production settings. The tests' defaults favour a quick start over speed.
pub fn server_options() -> Options {
    Options::default().env("KAFKA_JVM_OPTIONS", "-Xms1g -Xmx1g")
}

impl<'a> Harness<'a> {
    pub async fn start(kind: Kind, arguments: &'a Arguments) -> Self {
        let server = match kind {
            Kind::Sqlite => None,
            _ if arguments.url.is_some() => None,
            _ => Some(Server::start_with(kind, server_options()).await),
        };
        let harness = Self { kind, server, arguments };
        // Publishing a backlog warms Kafka up by itself.
        if let Some(server) = &harness.server
            && arguments.sections != [Section::Backlog]
        {
            harness.warm_up(|| server.broker(), |setup| setup).await;
        }
        harness
    }

    /// Loads Kafka for a while, so that the first contender does not pay for its JIT compiler.
    pub async fn warm_up(
        &self,
        broker: impl Fn() -> TestBroker,
        adjust: impl Fn(BridgeSetup) -> BridgeSetup,
    ) {
        let started = Instant::now();
        while self.kind == Kind::Kafka && started.elapsed() < KAFKA_WARMS_UP_IN {
            let broker = broker();
            Transport::Socket.measure(self, &broker, DEFAULT_SHAPE, &adjust).await;
            baselines::round(&broker, Headers::None, 64, &mut Events::new(DEFAULT_SHAPE), 100_000);
        }
    }

    /// A new prefix, with destinations as the bridge creates them. Every contender gets one.
    pub async fn new_prefix(&self) -> TestBroker {
        let fresh = match (&self.server, &self.arguments.url) {
            (Some(server), _) => server.broker(),
            (None, Some(url)) => TestBroker::at(self.kind, url),
            (None, None) => TestBroker::shared(self.kind).await,
        };
        fresh.open_session().await.close().await;
        fresh
    }

    pub fn wants(&self, case: &str) -> bool {
        let only = &self.arguments.only;
        only.is_empty() || only.iter().any(|word| case.contains(word))
    }

    /// Starts a Markdown table.
    pub fn heading(&self, title: &str, columns: &[&str]) {
        println!("\n### {title}: {:?}\n", self.kind);
        println!("| {} |\n|{}", columns.join(" | "), " --- |".repeat(columns.len()));
    }
}
