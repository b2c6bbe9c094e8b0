//! What can go wrong, and the seeded order in which it does.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use relay_bridge::sim::{self, Effect, Route};
use tokio::time::sleep;

use super::world::{Servers, World};
use crate::support::Proxy;
use crate::support::servers::Signal;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// With its last acknowledgements lost, and the replay renumbered.
    KillLeader,
    KillStandby,
    FreezeLeader,
    TerminateLeader,
    CutRelayLink,
    SilenceRelayLink,
    RelayErrors,
    DropSockets,
    CutBrokerLink,
    SilenceBrokerLink,
    FreezeBroker,
    /// Every node at once.
    KillBroker,
    KillOneNode,
}

/// Deals every fault once, shuffled, before it deals any again.
pub struct Deck {
    random: Rng,
    kinds: Vec<Fault>,
    left: Vec<Fault>,
    dealt: BTreeMap<Fault, usize>,
}

impl Deck {
    pub fn new(seed: u64, servers: &Servers) -> Self {
        use Fault::*;
        let mut kinds = vec![KillLeader, KillStandby, FreezeLeader, TerminateLeader];
        kinds.extend([CutRelayLink, SilenceRelayLink, RelayErrors, DropSockets]);
        if !servers.links.is_empty() {
            kinds.extend([CutBrokerLink, SilenceBrokerLink, FreezeBroker, KillBroker]);
        }
        let mut left = Vec::new();
        if servers.links.len() > 1 {
            kinds.push(KillOneNode);
            left.push(KillOneNode);
        }
        Self {
            random: Rng::with_seed(seed + servers.kind as u64),
            dealt: BTreeMap::new(),
            kinds,
            left,
        }
    }

    /// The fault for a leg's round, and the randomness for its details. Each leg opens with the
    /// crash, so that no run is too short to test the read-back.
    pub fn deal(&mut self, round: usize) -> (Fault, Rng) {
        if self.left.is_empty() {
            self.left.clone_from(&self.kinds);
            self.random.shuffle(&mut self.left);
        }
        let fault = if round == 0 {
            Fault::KillLeader
        } else {
            self.left.pop().unwrap()
        };
        *self.dealt.entry(fault).or_default() += 1;
        (fault, self.random.fork())
    }

    pub fn dealt(&self) -> String {
        format!("{:?}", self.dealt)
    }
}

impl Fault {
    /// Breaks something, calls `meanwhile`, lets it last, and repairs it.
    pub async fn strike(
        self,
        world: &mut World<'_>,
        random: &mut Rng,
        meanwhile: impl FnOnce(&mut World),
    ) {
        // On either side of the lease's six seconds.
        let lasts = Duration::from_millis(random.u64(500..9000));
        let node = random.usize(..world.servers.links.len().max(1));
        self.begin(world, node, random).await;
        meanwhile(world);
        match self {
            Self::KillLeader | Self::KillStandby | Self::TerminateLeader | Self::DropSockets => {}
            Self::KillBroker => {}
            Self::CutRelayLink | Self::CutBrokerLink | Self::RelayErrors => sleep(lasts / 4).await,
            _ => sleep(lasts).await,
        }
        world.repair().await;
    }

    async fn begin(self, world: &mut World<'_>, node: usize, random: &mut Rng) {
        let (agent, leader) = (world.sim.agent(), world.leader);
        match self {
            Self::KillLeader => {
                agent.lose_acks(true);
                sleep(Duration::from_millis(random.u64(..30))).await;
                world.replicas[leader].kill();
            }
            Self::KillStandby => world.replicas[1 - leader].kill(),
            Self::FreezeLeader => world.replicas[leader].process.signal(Signal::SIGSTOP),
            Self::TerminateLeader => assert!(world.replicas[leader].terminate().await.success()),
            Self::CutRelayLink => world.relay_link.cut(),
            Self::SilenceRelayLink => world.relay_link.black_hole(),
            Self::RelayErrors => {
                for effect in [Effect::status(500), Effect::Html(502), Effect::LoseResponse] {
                    world
                        .sim
                        .inject(sim::Fault::new(Route::Any, effect).share(0.3));
                }
                agent.fail_sockets("ack_failed");
            }
            Self::DropSockets => {
                world
                    .sim
                    .inject(sim::Fault::new(Route::Any, Effect::LoseResponse).times(20));
                agent.drop_sockets();
                sleep(Duration::from_millis(200)).await;
            }
            Self::CutBrokerLink => world.servers.links.iter().for_each(Proxy::cut),
            Self::SilenceBrokerLink => world.servers.links.iter().for_each(Proxy::black_hole),
            Self::FreezeBroker => world.servers.nodes().iter().for_each(|node| node.freeze()),
            Self::KillBroker => world
                .servers
                .nodes()
                .iter_mut()
                .for_each(|node| node.kill()),
            Self::KillOneNode => world.servers.nodes()[node].kill(),
        }
    }
}
