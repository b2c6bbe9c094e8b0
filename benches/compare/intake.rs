//! Catching up with a backlog: the bridge by each transport, against its peers and the baselines.

use std::time::Duration;

use relay_bridge::sim::Sim;

use crate::bare::{self, Headers};
use crate::contender::{Other, Running};
use crate::events::{Events, USUAL};
use crate::measure::{Figures, Rounds};
use crate::rig::Rig;
use crate::support::process::Process;
use crate::support::{Bridge, Kind, Setup, TestBroker};
use crate::way::{AT_64, AT_256, Way, relay};

#[derive(Clone, Copy, PartialEq)]
pub enum Who {
    Bridge,
    Other(Other),
    BareClient(Headers),
}

pub struct Row {
    pub case: String,
    pub who: Who,
    pub way: Way,
    pub figures: Figures,
}

enum Program {
    Bridge(Box<Bridge>),
    Other(Running),
    BareClient(Headers),
}

/// One contender, running, with a Relay and destinations of its own.
struct Entrant {
    program: Program,
    way: Way,
    sim: Sim,
    broker: TestBroker,
}

impl Entrant {
    async fn start(rig: &Rig<'_>, who: Who, way: Way) -> Self {
        let (sim, broker) = (relay(way), rig.fresh().await);
        let program = match who {
            Who::Bridge => Program::Bridge(way.lead(Setup::new(&sim, &broker)).await.into()),
            Who::Other(other) => Program::Other(other.start(&sim, &broker)),
            Who::BareClient(headers) => Program::BareClient(headers),
        };
        Self {
            program,
            way,
            sim,
            broker,
        }
    }

    fn process(&self) -> Option<&Process> {
        match &self.program {
            Program::Bridge(bridge) => Some(&bridge.process),
            Program::Other(running) => Some(&running.process),
            Program::BareClient(_) => None,
        }
    }

    async fn round(&self, events: &mut Events, count: usize) -> Duration {
        let port = match &self.program {
            Program::Bridge(bridge) => bridge.webhook_port,
            Program::Other(running) => running.webhook_port,
            Program::BareClient(headers) => {
                return bare::round(&self.broker, *headers, self.way.in_flight(), events, count);
            }
        };
        self.way.deliver(&self.sim, port, events.make(count)).await
    }
}

fn cases(rig: &Rig<'_>) -> Vec<(Who, Way)> {
    let mut cases = vec![
        (Who::Bridge, Way::Socket),
        (Who::Other(Other::Sdk), Way::Socket),
        (Who::Bridge, Way::Poll),
    ];
    for way in [AT_64, AT_256] {
        let all = [
            Who::Bridge,
            Who::Other(Other::MqBridge),
            Who::Other(Other::Camel),
            Who::Other(Other::BareHandler(Headers::None)),
            Who::Other(Other::BareHandler(Headers::AsTheBridge)),
            Who::BareClient(Headers::None),
            Who::BareClient(Headers::AsTheBridge),
        ];
        cases.extend(all.map(|who| (who, way)));
    }
    cases.retain(|&(who, way)| {
        let has_the_broker = match who {
            Who::Bridge => true,
            Who::Other(Other::Camel) => rig.kind == Kind::Kafka,
            _ => rig.kind != Kind::Sqlite,
        };
        has_the_broker && rig.wants(&name(who, way))
    });
    cases
}

/// The contenders take turns in a random order, so that the machine's slow spells fall on all.
pub async fn compare(rig: &Rig<'_>) -> Vec<Row> {
    rig.heading("Events in", &Figures::COLUMNS);
    let mut field = Vec::new();
    for (who, way) in cases(rig) {
        let (entrant, mut events) = (Entrant::start(rig, who, way).await, Events::new(USUAL));
        let mut round = async |count| entrant.round(&mut events, count).await;
        // The first event also waits for the contender to start.
        round(1).await;
        let least = match who {
            Who::Other(other) => other.warm_up(),
            _ => Duration::ZERO,
        };
        let rounds = Rounds::warmed_up(rig, least, round).await;
        field.push((who, entrant, events, rounds));
    }
    for _ in 0..rig.arguments.rounds {
        let mut turns: Vec<_> = field.iter_mut().collect();
        fastrand::shuffle(&mut turns);
        for (_, entrant, events, rounds) in turns {
            let round = async |count| entrant.round(events, count).await;
            rounds.add(entrant.process(), round).await;
        }
    }

    let mut rows = Vec::new();
    for (who, entrant, events, rounds) in field {
        let (case, figures) = (name(who, entrant.way), rounds.figures(entrant.process()));
        events.assert_stored(&entrant.broker).await;
        figures.print(&case);
        rows.push(Row {
            case,
            who,
            way: entrant.way,
            figures,
        });
    }
    print_ratios(&rows);
    rows
}

fn name(who: Who, way: Way) -> String {
    let who = match who {
        Who::Bridge => "relay-bridge".into(),
        Who::Other(other) => other.name(),
        Who::BareClient(headers) => {
            return format!(
                "{}, {} in flight",
                headers.on("bare client"),
                way.in_flight()
            );
        }
    };
    match way {
        Way::Socket => format!("{who}, socket"),
        Way::Poll => format!("{who}, long poll"),
        Way::Webhook { connections } => format!("{who}, {connections} webhooks"),
    }
}

fn print_ratios(rows: &[Row]) {
    let find = |who, way| {
        Some(
            rows.iter()
                .find(|row| (row.who, row.way) == (who, way))?
                .figures,
        )
    };
    let rate = |who, way| find(who, way).map(|figures| figures.per_second);
    let best_peer = |ways: &[Way]| {
        let peers = [Other::Sdk, Other::MqBridge, Other::Camel].map(Who::Other);
        let theirs = rows
            .iter()
            .filter(|row| peers.contains(&row.who) && ways.contains(&row.way));
        theirs.map(|row| row.figures.per_second).reduce(f64::max)
    };
    let cpu = |who| find(who, Way::Socket).map(|figures| figures.cpu_micros);
    let (socket, sdk, bare) = (
        rate(Who::Bridge, Way::Socket),
        Who::Other(Other::Sdk),
        Who::Other(Other::BareHandler(Headers::None)),
    );
    println!();
    for (ratio, ours, theirs) in [
        (
            "socket to the best peer at 64",
            socket,
            best_peer(&[Way::Socket, AT_64]),
        ),
        ("socket to the SDK", socket, rate(sdk, Way::Socket)),
        (
            "the SDK's CPU per event to the socket's",
            cpu(sdk),
            cpu(Who::Bridge),
        ),
        (
            "socket to the bare client at 64",
            socket,
            rate(Who::BareClient(Headers::None), AT_64),
        ),
        ("long poll to socket", rate(Who::Bridge, Way::Poll), socket),
        (
            "64 webhooks to the best peer",
            rate(Who::Bridge, AT_64),
            best_peer(&[AT_64]),
        ),
        (
            "64 webhooks to the bare handler",
            rate(Who::Bridge, AT_64),
            rate(bare, AT_64),
        ),
        (
            "256 webhooks to the best peer",
            rate(Who::Bridge, AT_256),
            best_peer(&[AT_256]),
        ),
        (
            "256 webhooks to the bare handler",
            rate(Who::Bridge, AT_256),
            rate(bare, AT_256),
        ),
    ] {
        if let Some((ours, theirs)) = ours.zip(theirs) {
            println!("- {ratio}: {:.2}", ours / theirs);
        }
    }
}
