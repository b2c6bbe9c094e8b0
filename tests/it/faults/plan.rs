//! Which faults strike on which transport, in what order, and under how much load.

use std::collections::BTreeSet;

use clap::ValueEnum;
use fastrand::Rng;

use super::fault::Fault::{self, *};
use super::traffic::Transport::{self, *};
use crate::support::Kind;

/// One transport, and the faults that it goes through.
pub type TransportRun = (Transport, Vec<Fault>);

pub struct Plan {
    pub seed: u64,
    pub nodes: usize,
    pub events_per_fault: usize,
    pub commands_per_fault: usize,
    pub runs: Vec<TransportRun>,
}

impl Plan {
    /// The short run, unless the `FAULTS_*` variables ask for another.
    pub fn from_environment(kind: Kind) -> Self {
        let long = number("FAULTS_LONG") == Some(1);
        let seed = number("FAULTS_SEED").unwrap_or(1) as u64;
        let nodes = match kind {
            Kind::Sqlite => 0,
            // Three nodes of NATS cost little, so even the short run has them.
            _ if long || kind == Kind::Nats => 3,
            _ => 1,
        };
        let only = std::env::var("FAULTS_ONLY").ok().map(|name| {
            Fault::from_str(&name, true).unwrap_or_else(|error| panic!("FAULTS_ONLY: {error}"))
        });
        let counts = (number("FAULTS_PER_TRANSPORT").map(|count| [count; 4]))
            .or(long.then_some([40, 20, 20, 20]))
            .or(only.map(|_| [1; 4]));
        let mut random = Rng::with_seed(seed + kind as u64);
        let runs = counts.map_or_else(
            || short_run(kind),
            |counts| {
                let runs = Transport::ALL.into_iter().zip(counts);
                runs.filter_map(|(transport, count)| {
                    let mut faults = only.map_or(Fault::value_variants().into(), |one| vec![one]);
                    faults.retain(|fault| fault.applies(transport, nodes));
                    (!faults.is_empty()).then(|| (transport, shuffled(faults, count, &mut random)))
                })
                .collect()
            },
        );
        assert!(!runs.is_empty(), "{only:?} cannot strike {kind:?}");
        Self {
            seed,
            nodes,
            events_per_fault: if long { 10_000 } else { 400 },
            commands_per_fault: if long { 1000 } else { 100 },
            runs,
        }
    }
}

/// Each transport starts with a crash, which tests the read-back. The other faults are spread over the
/// brokers.
fn short_run(kind: Kind) -> Vec<TransportRun> {
    let runs: &[(Transport, &[Fault])] = match kind {
        Kind::Kafka => &[
            (Socket, &[HoldBrokerLink, OtherConsumer]),
            (Cursor, &[SilenceBrokerLinks]),
            (After, &[ExpireEvents]),
            (Webhook, &[DropWebhooks]),
        ],
        Kind::Nats => &[
            (Socket, &[KillOneNode, ExpireEvents]),
            (Cursor, &[HoldRelayLink]),
            (Webhook, &[HoldBrokerLink]),
        ],
        Kind::RabbitMq => &[
            (Socket, &[HoldBrokerLink, ExpireEvents]),
            (After, &[KillBroker, CutBrokerLinks]),
            (Webhook, &[FreezeBroker, DropWebhooks]),
        ],
        Kind::Sqlite => &[
            (Socket, &[DropSockets, SilenceRelayLinks, OtherConsumer]),
            (Cursor, &[ExpireEvents, RelayErrors, OtherConsumer]),
            (After, &[FreezeLeader, CutRelayLinks]),
            (Webhook, &[DropWebhooks, KillStandby, TerminateLeader]),
        ],
    };
    let runs = runs.iter();
    runs.map(|(transport, faults)| (*transport, [&[KillLeader], *faults].concat())).collect()
}

/// Every fault comes once before any comes again.
fn shuffled(mut faults: Vec<Fault>, count: usize, random: &mut Rng) -> Vec<Fault> {
    let rounds = std::iter::repeat_with(|| {
        random.shuffle(&mut faults);
        faults.clone()
    });
    rounds.flatten().take(count).collect()
}

fn number(name: &str) -> Option<usize> {
    let value = std::env::var(name).ok()?.parse();
    Some(value.unwrap_or_else(|_| panic!("{name} is not a number")))
}

#[test]
fn the_short_run_has_every_fault() {
    let runs = [Kind::Kafka, Kind::Nats, Kind::RabbitMq, Kind::Sqlite].map(short_run);
    let faults = runs.iter().flatten().flat_map(|(_, faults)| faults);
    let all = BTreeSet::from_iter(Fault::value_variants());
    assert_eq!(BTreeSet::from_iter(faults), all);
}
