//! The faults that a schedule draws from.

use std::time::Duration;

use fastrand::Rng;
use relay_bridge::internals::broker::LONGEST_WRITE;
use relay_bridge::internals::broker::memory::WriteFault;
use relay_bridge::sim::{self, Agent, Effect, Route};
use tokio::time::sleep;

use super::testbed::{CONVERSATIONS, SimulatedTestbed};
use crate::faults::checker::EventOutcome;
use crate::faults::traffic::Transport;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Fault {
    CrashLeader,
    CrashStandby,
    StopLeader,
    StopStandby,
    CutLeaderLink,
    /// What the link has held back arrives at the repair, which may be after a takeover.
    HoldLeaderLink,
    HoldBothLinks,
    /// Some writes of both replicas are slow, fail, stay in doubt or land late.
    FaultyWrites,
    /// Relay stores no acknowledgement, and a crash then makes it deliver the events again.
    LoseAcks,
    RelayErrors,
    RelayDown,
    DropSockets,
    /// Relay drops all of one agent's pending events, those in flight included.
    ExpireEvents,
    /// A program with the same token acknowledges events while the bridge cannot reach Relay.
    OtherConsumer,
    /// An ingress refuses a few webhooks, while the others arrive.
    DropWebhooks,
}

impl Fault {
    pub fn applies(self, transport: Transport) -> bool {
        match self {
            Self::OtherConsumer => matches!(transport, Transport::Socket | Transport::Cursor),
            Self::DropWebhooks => transport == Transport::Webhook,
            _ => true,
        }
    }

    /// The fault lasts until [`SimulatedTestbed::repair`].
    pub async fn begin(self, testbed: &mut SimulatedTestbed, random: &mut Rng) {
        if matches!(self, Self::CrashLeader | Self::StopLeader) {
            testbed.note_parked();
        }
        let index = testbed.leader();
        let (leader, standby) = (&testbed.replicas[index], &testbed.replicas[1 - index]);
        let (sim, links) = (&testbed.traffic.sim, [leader.link(), standby.link()]);
        let agents = sim.agents();
        // The last agent is never the victim, so that a false gap event shows.
        let victim = &agents[random.usize(..agents.len() - 1)];
        tracing::info!(leader = index, "fault: {self:?}");
        match self {
            Self::CrashLeader => leader.crash(),
            Self::CrashStandby => standby.crash(),
            Self::StopLeader => drop(leader.stop()),
            Self::StopStandby => drop(standby.stop()),
            Self::CutLeaderLink => leader.link().cut(),
            Self::HoldLeaderLink => leader.link().hold(),
            Self::HoldBothLinks => links.iter().for_each(|link| link.hold()),
            Self::FaultyWrites => {
                let faults = [
                    WriteFault::Delay(up_to(Duration::from_secs(8), random)),
                    WriteFault::Fail,
                    WriteFault::LoseRequest,
                    WriteFault::LoseConfirmation,
                    WriteFault::LandLate(up_to(LONGEST_WRITE, random)),
                    WriteFault::LandLate(LONGEST_WRITE - up_to(Duration::from_millis(50), random)),
                ];
                links.iter().for_each(|link| link.inject_randomly(0.15, &faults));
            }
            Self::LoseAcks => {
                agents.iter().for_each(|agent| agent.lose_acks(true));
                testbed.traffic.say(CONVERSATIONS);
                sleep(up_to(Duration::from_millis(200), random)).await;
                leader.crash();
                for agent in &agents {
                    agent.lose_acks(false);
                    agent.drop_sockets();
                }
            }
            Self::RelayErrors => {
                for effect in [Effect::status(500), Effect::Html(502), Effect::LoseResponse] {
                    sim.inject(sim::Fault::new(Route::Any, effect).share(0.3));
                }
                agents.iter().for_each(|agent| agent.fail_sockets("ack_failed"));
            }
            Self::RelayDown => sim.go_down().await.unwrap(),
            Self::DropSockets => {
                sim.inject(sim::Fault::new(Route::Any, Effect::LoseResponse).times(5));
                agents.iter().for_each(Agent::drop_sockets);
            }
            Self::ExpireEvents => {
                victim.hold_events(true);
                testbed.traffic.say(CONVERSATIONS);
                if testbed.scenario.transport == Transport::After {
                    // A poll past the hole looks to Relay like an acknowledgement of the events
                    // that it had handed over, even if that page never arrived.
                    for event in victim.events().iter().filter(|event| event.is_pending()) {
                        testbed.traffic.checker.set_outcome(event, EventOutcome::Dropped);
                    }
                }
                victim.expire_pending();
                victim.hold_events(false);
            }
            Self::OtherConsumer => {
                sim.go_down().await.unwrap();
                testbed.traffic.say(CONVERSATIONS);
                victim.acknowledge_elsewhere();
            }
            Self::DropWebhooks => victim.drop_webhooks(random.usize(1..4)),
        }
    }
}

pub fn up_to(longest: Duration, random: &mut Rng) -> Duration {
    longest.mul_f64(random.f64())
}
