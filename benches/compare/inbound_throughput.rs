//! Catching up with a backlog: the bridge by each transport, against its peers and the baselines.

use std::time::Duration;

use relay_bridge::sim::Sim;

use crate::baselines::{self, Headers};
use crate::event_fixtures::{DEFAULT_SHAPE, Events};
use crate::external::{ExternalProgram, RunningProgram};
use crate::harness::Harness;
use crate::measure::{Measurement, Rounds};
use crate::support::process::Process;
use crate::support::{Bridge, BridgeSetup, Kind, TestBroker};
use crate::transport::{Transport, WEBHOOKS_64, WEBHOOKS_256, start_sim};

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Bridge,
    External(ExternalProgram),
    BareClient(Headers),
}

pub struct Row {
    pub case: String,
    pub contender: Contender,
    pub transport: Transport,
    pub measurement: Measurement,
}

enum Program {
    Bridge(Box<Bridge>),
    External(RunningProgram),
    BareClient(Headers),
}

/// One contender, running, with a Relay and destinations of its own.
struct RunningContender {
    program: Program,
    transport: Transport,
    sim: Sim,
    broker: TestBroker,
}

impl RunningContender {
    async fn start(harness: &Harness<'_>, contender: Contender, transport: Transport) -> Self {
        let (sim, broker) = (start_sim(transport), harness.new_prefix().await);
        let program = match contender {
            Contender::Bridge => {
                Program::Bridge(transport.lead(BridgeSetup::new(&sim, &broker)).await.into())
            }
            Contender::External(other) => Program::External(other.start(&sim, &broker)),
            Contender::BareClient(headers) => Program::BareClient(headers),
        };
        Self { program, transport, sim, broker }
    }

    fn process(&self) -> Option<&Process> {
        match &self.program {
            Program::Bridge(bridge) => Some(&bridge.process),
            Program::External(program) => Some(&program.process),
            Program::BareClient(_) => None,
        }
    }

    async fn round(&self, events: &mut Events, count: usize) -> Duration {
        let port = match &self.program {
            Program::Bridge(bridge) => bridge.webhook_port,
            Program::External(program) => program.webhook_port,
            Program::BareClient(headers) => {
                return baselines::round(
                    &self.broker,
                    *headers,
                    self.transport.in_flight(),
                    events,
                    count,
                );
            }
        };
        self.transport.deliver(&self.sim, port, events.make(count)).await
    }
}

fn cases(harness: &Harness<'_>) -> Vec<(Contender, Transport)> {
    let mut cases = vec![
        (Contender::Bridge, Transport::Socket),
        (Contender::External(ExternalProgram::Sdk), Transport::Socket),
        (Contender::Bridge, Transport::Poll),
    ];
    for transport in [WEBHOOKS_64, WEBHOOKS_256] {
        let all = [
            Contender::Bridge,
            Contender::External(ExternalProgram::MqBridge),
            Contender::External(ExternalProgram::Camel),
            Contender::External(ExternalProgram::BareHandler(Headers::None)),
            Contender::External(ExternalProgram::BareHandler(Headers::AsTheBridge)),
            Contender::BareClient(Headers::None),
            Contender::BareClient(Headers::AsTheBridge),
        ];
        cases.extend(all.map(|contender| (contender, transport)));
    }
    cases.retain(|&(contender, transport)| {
        let has_the_broker = match contender {
            Contender::Bridge => true,
            Contender::External(ExternalProgram::Camel) => harness.kind == Kind::Kafka,
            _ => harness.kind != Kind::Sqlite,
        };
        has_the_broker && harness.wants(&name(contender, transport))
    });
    cases
}

/// The contenders take turns in a random order, so that the machine's slow spells fall on all.
pub async fn compare(harness: &Harness<'_>) -> Vec<Row> {
    harness.heading("Events in", &Measurement::COLUMNS);
    let mut contenders = Vec::new();
    for (contender, transport) in cases(harness) {
        let (running, mut events) = (
            RunningContender::start(harness, contender, transport).await,
            Events::new(DEFAULT_SHAPE),
        );
        let mut round = async |count| running.round(&mut events, count).await;
        // The first event also waits for the contender to start.
        round(1).await;
        let least = match contender {
            Contender::External(other) => other.warm_up(),
            _ => Duration::ZERO,
        };
        let rounds = Rounds::warmed_up(harness, least, round).await;
        contenders.push((contender, running, events, rounds));
    }
    for _ in 0..harness.arguments.rounds {
        let mut turns: Vec<_> = contenders.iter_mut().collect();
        fastrand::shuffle(&mut turns);
        for (_, running, events, rounds) in turns {
            let round = async |count| running.round(events, count).await;
            rounds.add(running.process(), round).await;
        }
    }

    let mut rows = Vec::new();
    for (contender, running, events, rounds) in contenders {
        let (case, measurement) =
            (name(contender, running.transport), rounds.measurement(running.process()));
        events.assert_stored(&running.broker).await;
        measurement.print(&case);
        rows.push(Row { case, contender, transport: running.transport, measurement });
    }
    print_ratios(&rows);
    rows
}

fn name(contender: Contender, transport: Transport) -> String {
    let contender = match contender {
        Contender::Bridge => "relay-bridge".into(),
        Contender::External(other) => other.name(),
        Contender::BareClient(headers) => {
            return format!(
                "{}, {} in flight",
                headers.label("bare client"),
                transport.in_flight()
            );
        }
    };
    match transport {
        Transport::Socket => format!("{contender}, socket"),
        Transport::Poll => format!("{contender}, long poll"),
        Transport::Webhook { connections } => format!("{contender}, {connections} webhooks"),
    }
}

fn print_ratios(rows: &[Row]) {
    let find = |contender, transport| {
        Some(
            rows.iter()
                .find(|row| (row.contender, row.transport) == (contender, transport))?
                .measurement,
        )
    };
    let rate =
        |contender, transport| find(contender, transport).map(|measurement| measurement.per_second);
    let best_peer = |transports: &[Transport]| {
        let peers = [ExternalProgram::Sdk, ExternalProgram::MqBridge, ExternalProgram::Camel]
            .map(Contender::External);
        let theirs = rows
            .iter()
            .filter(|row| peers.contains(&row.contender) && transports.contains(&row.transport));
        theirs.map(|row| row.measurement.per_second).reduce(f64::max)
    };
    let cpu =
        |contender| find(contender, Transport::Socket).map(|measurement| measurement.cpu_micros);
    let (socket, sdk, bare) = (
        rate(Contender::Bridge, Transport::Socket),
        Contender::External(ExternalProgram::Sdk),
        Contender::External(ExternalProgram::BareHandler(Headers::None)),
    );
    println!();
    for (ratio, ours, theirs) in [
        ("socket to the best peer at 64", socket, best_peer(&[Transport::Socket, WEBHOOKS_64])),
        ("socket to the SDK", socket, rate(sdk, Transport::Socket)),
        ("the SDK's CPU per event to the socket's", cpu(sdk), cpu(Contender::Bridge)),
        (
            "socket to the bare client at 64",
            socket,
            rate(Contender::BareClient(Headers::None), WEBHOOKS_64),
        ),
        ("long poll to socket", rate(Contender::Bridge, Transport::Poll), socket),
        (
            "64 webhooks to the best peer",
            rate(Contender::Bridge, WEBHOOKS_64),
            best_peer(&[WEBHOOKS_64]),
        ),
        (
            "64 webhooks to the bare handler",
            rate(Contender::Bridge, WEBHOOKS_64),
            rate(bare, WEBHOOKS_64),
        ),
        (
            "256 webhooks to the best peer",
            rate(Contender::Bridge, WEBHOOKS_256),
            best_peer(&[WEBHOOKS_256]),
        ),
        (
            "256 webhooks to the bare handler",
            rate(Contender::Bridge, WEBHOOKS_256),
            rate(bare, WEBHOOKS_256),
        ),
    ] {
        if let Some((ours, theirs)) = ours.zip(theirs) {
            println!("- {ratio}: {:.2}", ours / theirs);
        }
    }
}
