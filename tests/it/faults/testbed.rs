//! Two replicas between Relay and a broker, each with breakable links of its own to both.

use std::time::Duration;

use fastrand::Rng;
use relay_bridge::sim::{self, Effect, Route};

use super::deployment::{ANSWERED_CONVERSATIONS, Deployment, RECOVERS_WITHIN, leader_of};
use super::servers::Servers;
use super::traffic::{Selection, Transport};
use super::verdict::Verdict;
use crate::support::servers::Signal;
use crate::support::{Bridge, Proxy, eventually};

const BATCH: &str = "sale";
/// Two people to whom Relay takes no send until the repair. Only the second's commands are cancelled.
const STALLED: [usize; 2] = [ANSWERED_CONVERSATIONS, ANSWERED_CONVERSATIONS + 1];

pub struct FaultTestbed<'a> {
    pub replicas: [Bridge; 2],
    /// Which of the replicas led before the current fault.
    pub leader: usize,
    pub relay_links: [Proxy; 2],
    pub servers: &'a mut Servers,
    pub deployment: Deployment,
    commands_per_fault: usize,
}

impl<'a> FaultTestbed<'a> {
    pub async fn start(
        servers: &'a mut Servers,
        transport: Transport,
        commands_per_fault: usize,
    ) -> Self {
        let (broker, broker_urls) = servers.broker().await;
        let deployment = Deployment::new(broker, transport);
        let relay_port = deployment.traffic.sim.address().port();
        let relay_links = [Proxy::to(relay_port).await, Proxy::to(relay_port).await];
        let [first, second] = [0, 1].map(|replica| {
            let relay_url = format!("http://127.0.0.1:{}", relay_links[replica].port());
            deployment
                .current_setup()
                .set("outbound.window", commands_per_fault / 2)
                .set("broker.url", &broker_urls[replica])
                .env("RELAY_API_URL", relay_url)
        });
        let replicas = [first.lead().await, second.start()];
        deployment.deliver_to(&replicas);
        for agent in deployment.traffic.sim.agents() {
            agent.renumber_on_replay(true);
        }
        let mut testbed =
            Self { leader: 0, replicas, relay_links, servers, deployment, commands_per_fault };
        testbed.repair().await;
        // A first start backfills less, so some events are stored before any fault.
        testbed.deployment.traffic.say(10);
        testbed.settle().await;
        testbed
    }

    /// Returns once commands are parked that can be neither sent nor cancelled before the repair.
    pub async fn park_commands(&mut self) {
        let traffic = &mut self.deployment.traffic;
        for person in STALLED {
            let hang = sim::Fault::new(Route::Send, Effect::Hang);
            traffic.sim.inject(hang.conversation(&traffic.people[person].conversation));
        }
        let half_a_window = std::iter::repeat_n(STALLED[0], self.commands_per_fault / 4);
        self.deployment.command_to(half_a_window, None).await;
        self.leader = eventually("parked commands", RECOVERS_WITHIN, async || {
            let leader = leader_of(&self.replicas).await?;
            let parked = self.replicas[leader].status().await["commands_parked"].as_u64();
            (parked > Some(0)).then_some(leader).ok_or(format!("{parked:?}"))
        })
        .await;
    }

    /// Publishes a round's commands, a third of them as a batch, and a cancel near their end.
    pub async fn command_and_cancel(&mut self, random: &mut Rng) {
        let (traffic, count) = (&mut self.deployment.traffic, self.commands_per_fault);
        let answered = |count| (0..ANSWERED_CONVERSATIONS).cycle().take(count);
        let stalled = |count| std::iter::repeat_n(STALLED[1], count);
        let selection = random.choice([Selection::Batch(BATCH), Selection::Conversation]).unwrap();
        let commands = [
            traffic.write_commands(stalled(count / 10).chain(answered(count * 2 / 3)), None),
            traffic.write_commands(stalled(count / 10).chain(answered(count / 3)), Some(BATCH)),
            vec![traffic.write_cancel(STALLED[1], selection)],
            traffic.write_commands(stalled(2), Some(BATCH)),
        ];
        self.deployment.publish(commands.concat()).await;
    }

    /// Ends every fault, and restarts what has died.
    pub async fn repair(&mut self) {
        let sim = &self.deployment.traffic.sim;
        sim.clear_faults();
        sim.inject(sim::Fault::new(Route::Send, Effect::Delay(Duration::from_millis(20))));
        sim.agents().iter().for_each(|agent| agent.lose_acks(false));
        self.relay_links.iter().for_each(Proxy::heal);
        for replica in &mut self.replicas {
            match replica.process.is_running() {
                true => replica.process.signal(Signal::SIGCONT),
                false => replica.restart(),
            }
        }
        self.servers.repair().await;
    }

    pub async fn settle(&mut self) {
        self.leader = self.deployment.settle(&self.replicas).await;
    }

    pub async fn judge(mut self) -> Verdict {
        self.deployment.judge(&mut self.replicas).await
    }
}
