//! The faults that strike a testbed.

use std::time::Duration;

use fastrand::Rng;
use relay_bridge::sim::{self, Agent, Effect, Route};
use tokio::time::sleep;

use super::testbed::FaultTestbed;
use super::traffic::Transport;
use crate::support::Proxy;
use crate::support::servers::Signal;

/// Longer than a request or a poll may take, so that a successor no longer expects a late one.
const RELAY_HOLD: Duration = Duration::from_secs(48);
/// How many messages, over all agents, are said just before Relay drops one agent's.
const MESSAGES_BEFORE_A_DROP: usize = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Fault {
    /// Relay also loses the leader's last acknowledgements, and renumbers the events that it replays.
    KillLeader,
    KillStandby,
    FreezeLeader,
    TerminateLeader,
    CutRelayLinks,
    SilenceRelayLinks,
    /// The leader's requests are held up, it dies, and they arrive long after the takeover.
    HoldRelayLink,
    RelayErrors,
    DropSockets,
    /// Relay drops all of one agent's pending events, those in flight included.
    ExpireEvents,
    /// A program with the same token acknowledges events while the bridge cannot reach Relay.
    OtherConsumer,
    /// An ingress refuses a few webhooks, while the others arrive.
    DropWebhooks,
    CutBrokerLinks,
    SilenceBrokerLinks,
    /// Only the leader is cut off, and its bytes arrive after the standby has taken over.
    HoldBrokerLink,
    FreezeBroker,
    /// Every node at once.
    KillBroker,
    KillOneNode,
}

impl Fault {
    pub fn applies(self, transport: Transport, nodes: usize) -> bool {
        match self {
            Self::OtherConsumer => matches!(transport, Transport::Socket | Transport::Cursor),
            Self::DropWebhooks => transport == Transport::Webhook,
            Self::CutBrokerLinks | Self::SilenceBrokerLinks | Self::HoldBrokerLink => nodes > 0,
            Self::FreezeBroker | Self::KillBroker => nodes > 0,
            Self::KillOneNode => nodes > 1,
            _ => true,
        }
    }

    /// Breaks something, lets people say `meanwhile` more messages, lets it last, and repairs it.
    pub async fn inject(self, testbed: &mut FaultTestbed<'_>, random: &mut Rng, meanwhile: usize) {
        // Some faults are shorter than the lease's six seconds, and some longer.
        let lasts = Duration::from_millis(random.u64(500..9000));
        self.begin(testbed, random).await;
        testbed.deployment.traffic.say(meanwhile);
        match self {
            Self::KillLeader | Self::KillStandby | Self::TerminateLeader | Self::KillBroker => {}
            Self::DropSockets | Self::ExpireEvents | Self::OtherConsumer | Self::DropWebhooks => {}
            Self::CutRelayLinks | Self::CutBrokerLinks | Self::RelayErrors => {
                sleep(lasts / 4).await
            }
            Self::SilenceRelayLinks | Self::SilenceBrokerLinks => sleep(lasts).await,
            Self::FreezeLeader | Self::FreezeBroker | Self::KillOneNode => sleep(lasts).await,
            Self::HoldBrokerLink => deliver_late(testbed, lasts / 4).await,
            Self::HoldRelayLink => {
                sleep(Duration::from_millis(500)).await;
                testbed.replicas[testbed.leader].kill();
                deliver_late(testbed, RELAY_HOLD).await;
            }
        }
        testbed.repair().await;
    }

    async fn begin(self, testbed: &mut FaultTestbed<'_>, random: &mut Rng) {
        let (sim, leader) = (&testbed.deployment.traffic.sim, testbed.leader);
        let agents = sim.agents();
        // The last agent is never the victim, so that a false gap event shows.
        let victim = &agents[random.usize(..agents.len() - 1)];
        match self {
            Self::KillLeader => {
                agents.iter().for_each(|agent| agent.lose_acks(true));
                sleep(Duration::from_millis(random.u64(..30))).await;
                testbed.replicas[leader].kill();
            }
            Self::KillStandby => testbed.replicas[1 - leader].kill(),
            Self::FreezeLeader => testbed.replicas[leader].process.signal(Signal::SIGSTOP),
            Self::TerminateLeader => assert!(testbed.replicas[leader].terminate().await.success()),
            Self::CutRelayLinks => testbed.relay_links.iter().for_each(Proxy::cut),
            Self::SilenceRelayLinks => testbed.relay_links.iter().for_each(Proxy::black_hole),
            Self::HoldRelayLink => testbed.relay_links[leader].hold(),
            Self::RelayErrors => {
                for effect in [Effect::status(500), Effect::Html(502), Effect::LoseResponse] {
                    sim.inject(sim::Fault::new(Route::Any, effect).share(0.3));
                }
                agents.iter().for_each(|agent| agent.fail_sockets("ack_failed"));
            }
            Self::DropSockets => {
                sim.inject(sim::Fault::new(Route::Any, Effect::LoseResponse).times(20));
                agents.iter().for_each(Agent::drop_sockets);
                sleep(Duration::from_millis(200)).await;
            }
            Self::ExpireEvents => {
                victim.hold_events(true);
                testbed.deployment.traffic.say(MESSAGES_BEFORE_A_DROP);
                assert!(victim.expire_pending() > 0);
                victim.hold_events(false);
            }
            Self::OtherConsumer => {
                testbed.relay_links.iter().for_each(Proxy::cut);
                victim.hold_events(true);
                testbed.deployment.traffic.say(MESSAGES_BEFORE_A_DROP);
                assert!(!victim.acknowledge_elsewhere().is_empty());
                victim.hold_events(false);
            }
            Self::DropWebhooks => victim.drop_webhooks(random.usize(1..10)),
            Self::CutBrokerLinks => testbed.servers.all_links().for_each(Proxy::cut),
            Self::SilenceBrokerLinks => testbed.servers.all_links().for_each(Proxy::black_hole),
            Self::HoldBrokerLink => testbed.servers.links[leader].iter().for_each(Proxy::hold),
            Self::FreezeBroker => testbed.servers.nodes().iter().for_each(|node| node.freeze()),
            Self::KillBroker => testbed.servers.nodes().iter_mut().for_each(|node| node.kill()),
            Self::KillOneNode => random.choice(testbed.servers.nodes()).unwrap().kill(),
        }
    }
}

/// Releases the old leader's bytes this long after the takeover. What people say next shows
/// whether they have stopped the successor.
async fn deliver_late(testbed: &mut FaultTestbed<'_>, after: Duration) {
    testbed.replicas[1 - testbed.leader].wait_role("leader").await;
    sleep(after).await;
    testbed.repair().await;
    sleep(Duration::from_secs(1)).await;
    testbed.deployment.traffic.say(10);
}
