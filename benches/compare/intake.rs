//! Catching up with a backlog: the bridge by each transport, against its peers and the baselines.

use std::time::Duration;

use relay_bridge::sim::{Generation, Options, Sim};

use crate::contender::Other;
use crate::events::{Events, Shape, USUAL};
use crate::measure::{Figures, rounds};
use crate::rig::Rig;
use crate::support::process::Process;
use crate::support::{Kind, Setup, TestBroker};
use crate::{bare, load};

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Socket,
    Poll,
    Webhook { connections: usize },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Who {
    Bridge,
    Other(Other),
    BareClient,
}

pub struct Row {
    pub case: String,
    pub who: Who,
    pub way: Way,
    pub figures: Figures,
}

pub const AT_64: Way = Way::Webhook { connections: 64 };
const AT_256: Way = Way::Webhook { connections: 256 };

pub fn relay(way: Way) -> Sim {
    let generation = if way == Way::Poll {
        Generation::Cursor
    } else {
        Generation::Current
    };
    Sim::start(Options {
        frugal: true,
        ..Options::quiet(generation)
    })
    .unwrap()
}

/// Where a round's events go, and whose use of the machine counts.
pub struct Target<'a> {
    pub sim: &'a Sim,
    pub broker: &'a TestBroker,
    pub process: &'a Process,
    pub webhook_port: u16,
}

impl Target<'_> {
    pub async fn round(&self, way: Way, events: &mut Events, count: usize) -> Duration {
        if let Way::Webhook { connections } = way {
            return load::post_all(
                self.webhook_port,
                connections,
                &load::webhooks(events.make(count)),
            );
        }
        load::hold(&self.sim.agent(), events.make(count));
        load::release(&self.sim.agent()).await
    }

    pub async fn measure(
        &self,
        rig: &Rig<'_>,
        way: Way,
        shape: Shape,
        warm_up: Duration,
    ) -> Figures {
        let mut events = Events::new(shape);
        // The first event also waits for the contender to start.
        self.round(way, &mut events, 1).await;
        let round = async |count| self.round(way, &mut events, count).await;
        let figures = rounds(rig, Some(self.process), warm_up, round).await;
        events.assert_stored(self.broker).await;
        figures
    }
}

/// The bridge with default settings, but for what `adjust` changes.
pub async fn bridge(
    rig: &Rig<'_>,
    broker: &TestBroker,
    way: Way,
    shape: Shape,
    adjust: impl FnOnce(Setup) -> Setup,
) -> Figures {
    let sim = relay(way);
    let setup = adjust(Setup::new(&sim, broker));
    let bridge = match way {
        Way::Webhook { .. } => setup.webhooks().lead().await,
        Way::Socket | Way::Poll => setup.lead().await,
    };
    let target = Target {
        sim: &sim,
        broker,
        process: &bridge.process,
        webhook_port: bridge.webhook_port,
    };
    target.measure(rig, way, shape, Duration::ZERO).await
}

async fn other(rig: &Rig<'_>, other: Other, way: Way) -> Figures {
    let (sim, broker) = (relay(way), rig.fresh().await);
    let running = other.start(&sim, &broker);
    let target = Target {
        sim: &sim,
        broker: &broker,
        process: &running.process,
        webhook_port: running.webhook_port,
    };
    target.measure(rig, way, USUAL, other.warm_up()).await
}

pub async fn compare(rig: &Rig<'_>) -> Vec<Row> {
    let mut cases = vec![
        (Who::Bridge, Way::Socket),
        (Who::Other(Other::Sdk), Way::Socket),
        (Who::Bridge, Way::Poll),
    ];
    for way in [AT_64, AT_256] {
        let others = [Other::MqBridge, Other::Camel, Other::BareHandler].map(Who::Other);
        let all = [Who::Bridge]
            .into_iter()
            .chain(others)
            .chain([Who::BareClient]);
        cases.extend(all.map(|who| (who, way)));
    }
    cases.retain(|(who, _)| match who {
        Who::Bridge => true,
        Who::Other(Other::Camel) => rig.kind == Kind::Kafka,
        _ => rig.kind != Kind::Sqlite,
    });

    rig.heading("Events in", &Figures::COLUMNS);
    let mut rows = Vec::new();
    for (who, way) in cases {
        let case = name(who, way);
        if !rig.wants(&case) {
            continue;
        }
        let figures = match (who, way) {
            (Who::BareClient, Way::Webhook { connections }) => {
                bare::ceiling(rig, connections).await
            }
            (Who::Other(which), _) => other(rig, which, way).await,
            _ => bridge(rig, &rig.fresh().await, way, USUAL, |setup| setup).await,
        };
        figures.print(&case);
        rows.push(Row {
            case,
            who,
            way,
            figures,
        });
    }
    print_ratios(&rows);
    rows
}

fn name(who: Who, way: Way) -> String {
    let who = match (who, way) {
        (Who::BareClient, Way::Webhook { connections }) => {
            return format!("bare client, {connections} in flight");
        }
        (Who::Other(other), _) => other.name(),
        _ => "relay-bridge",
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
        Who::Other(Other::BareHandler),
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
            rate(Who::BareClient, AT_64),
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
