//! Traffic for replicas of the real binary, on a real broker.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use relay_bridge::sim::{Options, Sim, WEBHOOK_SECRET};
use tokio::time::sleep;

use super::traffic::{AGENTS, Command, Traffic, Transport};
use super::verdict::Verdict;
use crate::support::{Bridge, BridgeSetup, TEST_TIMEOUT, TestBroker, Topic, eventually};

const CONVERSATIONS: usize = 200;
/// Few enough that each has commands queued behind the one in flight.
pub const ANSWERED_CONVERSATIONS: usize = 20;
/// Enough to restart a cluster, but less than the five minutes for which a poll yields to a rival.
pub const RECOVERS_WITHIN: Duration = Duration::from_secs(240);
/// Stands for Relay's 27 minutes of webhook retries.
const RETRY_WINDOW: Duration = Duration::from_secs(10);

pub struct Deployment {
    pub traffic: Traffic,
    /// Reached directly, not through any link.
    broker: TestBroker,
}

impl Deployment {
    pub fn new(broker: TestBroker, transport: Transport) -> Self {
        let options = Options {
            heartbeat_interval: Duration::from_secs(2),
            heartbeat_timeout: Duration::from_secs(6),
            ..transport.relay_options(RETRY_WINDOW)
        };
        let sim = Sim::start(options).unwrap();
        let traffic = Traffic::new(sim, transport, CONVERSATIONS);
        Self { traffic, broker }
    }

    /// Settings that every release takes.
    pub fn setup(&self) -> BridgeSetup {
        let mut setup = BridgeSetup::new(&self.traffic.sim, &self.broker)
            .env("RELAY_AGENT_TOKEN", "")
            .set("outbound.pace", false);
        for (n, agent) in self.traffic.sim.agents().iter().enumerate() {
            setup = setup
                .set(&format!("agents.{n}.name"), agent.handle())
                .set(&format!("agents.{n}.token"), agent.token());
            if self.traffic.transport == Transport::Webhook {
                setup = setup.set(&format!("agents.{n}.webhook_secret"), WEBHOOK_SECRET);
            }
        }
        setup
    }

    /// Settings for this build, which is told how briefly this Relay retries.
    pub fn current_setup(&self) -> BridgeSetup {
        let window = humantime::format_duration(RETRY_WINDOW);
        self.setup().set("webhook.retry_window", window)
    }

    /// Spreads webhooks over the replicas, if that is the transport.
    pub fn deliver_to(&self, replicas: &[Bridge; 2]) {
        if self.traffic.transport != Transport::Webhook {
            return;
        }
        for agent in self.traffic.sim.agents() {
            let url = |replica: &Bridge| format!("{}/{}", replica.webhook_url(), agent.handle());
            let urls = replicas.each_ref().map(url);
            agent.add_balanced_webhook(&urls, WEBHOOK_SECRET).unwrap();
        }
    }

    /// Lets `count` events go at once, and returns when Relay has handed `reached` of them over.
    pub async fn say_and_reach(&mut self, count: usize, reached: usize) {
        let agents = self.traffic.sim.agents();
        let goal = agents[0].counts().delivered + reached / AGENTS + 1;
        agents.iter().for_each(|agent| agent.hold_events(true));
        self.traffic.say(count);
        agents.iter().for_each(|agent| agent.hold_events(false));
        let reached = agents[0].wait_until(RECOVERS_WITHIN, move |counts| counts.delivered >= goal);
        reached.await.unwrap();
    }

    /// Publishes about `count` commands to the first few people.
    pub async fn command(&mut self, count: usize) {
        let people = (0..ANSWERED_CONVERSATIONS).cycle().take(count);
        self.command_to(people, None).await;
    }

    /// Publishes a command to each of these people, and returns the commands' numbers.
    pub async fn command_to(
        &mut self,
        people: impl Iterator<Item = usize>,
        batch: Option<&'static str>,
    ) -> Vec<usize> {
        let commands = self.traffic.write_commands(people, batch);
        let mut numbers = Vec::from_iter(commands.iter().map(|command| command.number));
        numbers.dedup();
        self.publish(commands).await;
        numbers
    }

    pub async fn publish(&self, commands: Vec<Command>) {
        let mut outbound = Topic::open(&self.broker, "outbound").await;
        outbound.publish(commands.into_iter().map(|command| command.record)).await;
    }

    /// Waits until the replicas have caught up by themselves, one leading and one standing by.
    /// Returns which one leads.
    pub async fn settle(&self, replicas: &[Bridge; 2]) -> usize {
        eventually("the bridge to catch up", RECOVERS_WITHIN, async || {
            self.traffic.are_events_acknowledged()?;
            self.traffic.are_commands_sent()?;
            let leader = leader_of(replicas).await?;
            match replicas[leader].status().await["commands_waiting"].take() {
                waiting if waiting == 0 => Ok(leader),
                waiting => Err(format!("{waiting} commands wait")),
            }
        })
        .await
    }

    /// Stops the replicas and reads the broker. Reading any sooner could hide what a crash loses.
    pub async fn judge(mut self, replicas: &mut [Bridge; 2]) -> Verdict {
        let mut events = Topic::open(&self.broker, "events").await;
        let leader = self.wait_until_quiet(replicas).await;
        self.traffic.note_event_outcomes(RETRY_WINDOW);
        let checker = &mut self.traffic.checker;
        // The check that finds what Relay has dropped may be still to come.
        let deadline = Instant::now() + TEST_TIMEOUT;
        while checker.awaits_backfill() && Instant::now() < deadline {
            read(&mut events, |body| checker.stored(body)).await;
            sleep(Duration::from_millis(200)).await;
        }
        for replica in [1 - leader, leader] {
            assert!(replicas[replica].terminate().await.success());
        }
        read(&mut events, |body| checker.stored(body)).await;
        let mut results = Topic::open(&self.broker, "results").await;
        read(&mut results, |body| checker.commands.result(body)).await;
        assert_eq!(self.setup().dead_letter_ids().await, [""; 0]);
        self.traffic.verdict()
    }

    /// Waits until the leader's totals stop changing. Relay cannot see that an event still waits in
    /// the inbox, that a result is not stored yet, or that a history check is running.
    async fn wait_until_quiet(&self, replicas: &[Bridge; 2]) -> usize {
        let checks_never_end = self.traffic.transport == Transport::Webhook;
        if checks_never_end {
            sleep(RETRY_WINDOW * 2).await;
        }
        let mut before = None;
        eventually("the bridge to fall quiet", RECOVERS_WITHIN, async || {
            let leader = self.settle(replicas).await;
            let mut status = replicas[leader].status().await;
            if checks_never_end {
                status["totals"]["history_requests"].take();
            }
            let now = [&status["instance"], &status["totals"]].map(ToString::to_string);
            if before.replace(now.clone()) == Some(now) {
                return Ok(leader);
            }
            sleep(Duration::from_secs(3)).await;
            Err(status)
        })
        .await
    }
}

/// Which replica leads, if one does and the other stands by.
pub async fn leader_of(replicas: &[Bridge; 2]) -> Result<usize, String> {
    let statuses = join_all(replicas.iter().map(Bridge::status)).await;
    let ready =
        |role| statuses.iter().position(|status| status["role"] == role && status["ready"] == true);
    (ready("standby").and(ready("leader"))).ok_or_else(|| format!("{statuses:?}"))
}

/// Retries, because a cluster may drop a reader just after a fault. The reader keeps its position.
async fn read(topic: &mut Topic, mut each: impl FnMut(&[u8]) + Send) {
    eventually("a destination's end", RECOVERS_WITHIN, async || {
        topic.stream(|record| each(&record.body)).await
    })
    .await;
}
