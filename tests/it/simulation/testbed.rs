//! Two replicas between an in-process Relay and the in-memory broker.

use std::fmt::{self, Write};
use std::ops::AddAssign;
use std::sync::Arc;
use std::time::Duration;

use relay_bridge::internals::broker::memory::{Flavor, MemoryBroker};
use relay_bridge::internals::config::Config;
use relay_bridge::internals::model::{Destination, Destinations, Message};
use relay_bridge::internals::telemetry::{Metrics, Role};
use relay_bridge::sim::{self, Effect, Route, Sim, WEBHOOK_SECRET};
use tokio::time::sleep;

use super::replica::Replica;
use crate::faults::traffic::{Command, Traffic, Transport};
use crate::faults::verdict::Verdict;
use crate::support::eventually;

/// Two for each agent.
pub const CONVERSATIONS: usize = 6;
pub const FLAVORS: [Flavor; 3] = [Flavor::PartitionedLog, Flavor::Stream, Flavor::Queue];
/// Less than the five minutes for which a poll yields to a rival.
const RECOVERS_WITHIN: Duration = Duration::from_secs(240);
/// Stands for Relay's 27 minutes of webhook retries, and outlasts any one fault.
const RETRY_WINDOW: Duration = Duration::from_secs(60);
/// Longer than a history check waits before it backfills.
const QUIET_FOR: Duration = Duration::from_secs(45);
/// Until a first leader has saved the time of its start, no successor looks for missed messages.
const FIRST_START_SAVED_WITHIN: Duration = Duration::from_secs(1);
/// A command that has waited for a minute is parked.
pub const PARKED_WITHIN: Duration = Duration::from_secs(63);
const BACKLOG_READ_WITHIN: Duration = Duration::from_secs(3);
/// Without a log, a leader keeps a finished page for two minutes if its commands may come again.
const SWEPT_WITHIN: Duration = Duration::from_secs(140);
pub const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub flavor: Flavor,
    pub transport: Transport,
    /// The most that a request or an answer takes between a replica and the broker.
    pub latency: Duration,
    /// `outbound.window`.
    pub window: usize,
    /// Whether Relay has its rate limits, and the bridge paces itself.
    pub is_paced: bool,
}

impl Scenario {
    /// The bridge's defaults and Relay's limits, with a broker nearby.
    pub fn usual(flavor: Flavor) -> Self {
        let latency = Duration::from_millis(2);
        Self { flavor, transport: Transport::Socket, latency, window: 10_000, is_paced: true }
    }
}

pub struct SimulatedTestbed {
    pub scenario: Scenario,
    pub traffic: Traffic,
    pub broker: MemoryBroker,
    pub replicas: Arc<[Replica; 2]>,
    pub expected_dead_letters: usize,
    config: Config,
    last_leader: Option<usize>,
    takeovers: usize,
    losses_with_parked: usize,
}

/// The checker's verdict, and how hard the faults have struck.
#[derive(Default)]
pub struct Outcome {
    pub verdict: Verdict,
    pub takeovers: usize,
    /// Crashes and stops of a leader that had commands parked.
    pub losses_with_parked: usize,
    pub writes_in_doubt: usize,
    pub late_writes: usize,
    /// Deliveries by Relay of an event that it had delivered before.
    pub repeated_events: usize,
    /// Sends that Relay answered from their idempotency key.
    pub repeated_sends: usize,
    /// Runs in which only the daily check could find what Relay had dropped.
    pub daily_checks: usize,
    /// What happened when, for comparing two runs. Not added up.
    pub timeline: Vec<String>,
}

impl SimulatedTestbed {
    /// Returns once one replica leads and the other stands by.
    pub async fn start(scenario: Scenario) -> Self {
        let sim = Sim::in_process(sim::Options {
            seed: fastrand::u64(..),
            rate_limits: scenario.is_paced,
            ..scenario.transport.relay_options(RETRY_WINDOW)
        });
        let (config, broker) = (config(scenario, &sim), MemoryBroker::new(scenario.flavor));
        let replicas = Arc::new([(); 2].map(|()| {
            let client = broker.client();
            client.link.set_latency(scenario.latency);
            Replica::start(client, &config, &sim)
        }));
        for (agent, agent_config) in sim.agents().iter().zip(&config.agents) {
            agent.renumber_on_replay(true);
            if scenario.transport == Transport::Webhook {
                balance_webhooks(agent, &agent_config.webhook_path, replicas.clone());
            }
        }
        let mut testbed = Self {
            traffic: Traffic::new(sim, scenario.transport, CONVERSATIONS),
            expected_dead_letters: 0,
            last_leader: None,
            takeovers: 0,
            losses_with_parked: 0,
            scenario,
            broker,
            replicas,
            config,
        };
        testbed.traffic.checker.commands.is_partitioned = scenario.flavor == Flavor::PartitionedLog;
        testbed.repair().await;
        // A first start backfills less, so some events are stored before any fault.
        testbed.traffic.say(CONVERSATIONS);
        testbed.settle().await;
        sleep(FIRST_START_SAVED_WITHIN).await;
        testbed
    }

    pub fn destinations(&self) -> &Destinations {
        &self.config.broker.destinations
    }

    /// Publishes a command to each of these people.
    pub fn command_to(&mut self, people: impl Iterator<Item = usize>, batch: Option<&'static str>) {
        let commands = self.traffic.write_commands(people, batch);
        commands.into_iter().for_each(|command| self.publish(command));
    }

    pub fn publish(&self, command: Command) {
        let message = Message {
            id: command.record.id,
            order_key: command.conversation_id,
            body: command.record.body,
            ..Message::default()
        };
        self.broker.append(&self.destinations().commands, message);
    }

    /// Until the repair, Relay answers each send to this person with 429 and this `Retry-After`.
    pub fn stall(&self, person: usize, seconds: u64) {
        let fault = sim::Fault::new(Route::Send, Effect::retry_after(429, seconds));
        self.traffic.sim.inject(fault.conversation(&self.traffic.people[person].conversation));
    }

    pub fn leader_metrics(&mut self) -> Metrics {
        let leader = self.leader();
        self.replicas[leader].metrics()
    }

    /// Call it before the leader is crashed or stopped.
    pub fn note_parked(&mut self) {
        let leads = self.find(Role::Leader).is_some();
        let has_parked = self.leader_metrics().commands_parked.get() > 0;
        self.losses_with_parked += usize::from(leads && has_parked);
    }

    /// The index of the replica that leads now, or else of the one that was last seen to.
    pub fn leader(&mut self) -> usize {
        if let Some(leader) = self.find(Role::Leader) {
            let before = self.last_leader.replace(leader);
            self.takeovers += usize::from(before.is_some_and(|before| before != leader));
        }
        self.last_leader.unwrap_or(0)
    }

    fn find(&self, role: Role) -> Option<usize> {
        self.replicas.iter().position(|replica| replica.role() == Some(role))
    }

    /// Ends every fault, and restarts what has crashed or stopped.
    pub async fn repair(&self) {
        let sim = &self.traffic.sim;
        sim.come_back().unwrap();
        sim.clear_faults();
        let send_takes = Effect::Delay(Duration::from_millis(20));
        sim.inject(sim::Fault::new(Route::Send, send_takes));
        self.replicas.iter().for_each(|replica| replica.link().heal());
        for replica in self.replicas.iter() {
            replica.revive(&self.config, sim).await;
        }
    }

    /// Waits until the replicas have caught up by themselves, one leading and one standing by.
    pub async fn settle(&mut self) {
        let Destinations { commands, inbox, .. } = self.destinations();
        eventually("the bridge to catch up", RECOVERS_WITHIN, async || {
            self.traffic.are_events_acknowledged()?;
            let waiting = [commands, inbox].map(|queue| self.broker.count_unacknowledged(queue));
            let roles = [Role::Leader, Role::Standby].map(|role| self.find(role));
            let held =
                roles[0].map(|leader| self.replicas[leader].metrics().commands_waiting.get());
            match (waiting, held, roles) {
                ([0, 0], Some(0), [Some(_), Some(_)]) => Ok(()),
                other => Err(format!("{other:?}")),
            }
        })
        .await;
        self.leader();
    }

    /// Lets the bridge finish, stops it, and gives the checker all that the broker holds. Panics if
    /// a guarantee is broken.
    pub async fn judge(mut self) -> Outcome {
        self.settle().await;
        // A leader that has just begun shows no waiting commands until it has read its backlog.
        sleep(BACKLOG_READ_WITHIN).await;
        self.settle().await;
        let leader = self.leader();
        self.replicas[1 - leader].stop().await;
        self.traffic.note_event_outcomes(RETRY_WINDOW);
        // A history check may yet backfill what Relay has dropped, or what it should not.
        sleep(match self.traffic.transport {
            Transport::Webhook => RETRY_WINDOW * 2,
            _ => QUIET_FOR,
        })
        .await;
        self.replicas[leader].stop().await;
        // A lost leader can leave a blob that no state lists. Only a new leader removes it.
        if self.blobs() > 0 {
            self.lead_for(SWEPT_WITHIN).await;
        }
        let checked = self.check_events(0);
        let needs_daily_check = self.traffic.checker.awaits_backfill();
        if needs_daily_check {
            self.run_daily_check().await;
            self.check_events(checked);
        }
        for result in self.broker.messages(&self.destinations().results) {
            self.traffic.checker.commands.result(&result.message.body);
        }
        let losses = self.replicas.iter().flat_map(Replica::session_losses);
        self.traffic.checker.commands.session_losses = Some(losses.collect());

        let mut outcome = Outcome {
            losses_with_parked: self.losses_with_parked,
            takeovers: self.takeovers,
            daily_checks: needs_daily_check.into(),
            timeline: self.timeline(),
            ..Outcome::default()
        };
        for counts in self.replicas.iter().map(|replica| replica.link().counts()) {
            outcome.writes_in_doubt += counts.in_doubt;
            outcome.late_writes += counts.landed_late;
        }
        for counts in self.traffic.sim.agents().iter().map(sim::Agent::counts) {
            outcome.repeated_events += counts.deliveries - counts.delivered;
            outcome.repeated_sends += counts.replayed_sends;
        }
        self.log_unusual_events();
        let dead_letters = self.broker.count_unacknowledged(&self.destinations().dead_letters);
        let blobs = self.blobs();
        outcome.verdict = self.traffic.verdict();
        // Without a log, events and results are stored at least once.
        let may_repeat = if self.scenario.flavor.has_log() { 0 } else { usize::MAX };
        outcome.verdict.assert_guarantees_hold(may_repeat);
        assert_eq!(dead_letters, self.expected_dead_letters, "dead letters");
        assert_eq!(blobs, 0, "blobs are left in the backlog");
        outcome
    }

    fn blobs(&self) -> usize {
        self.broker.count_unacknowledged(&self.destinations().backlog)
    }

    /// Some losses give the bridge no sign, such as another consumer's while a poll stays
    /// connected. A day passes faster with no replica running, and the check is then overdue.
    async fn run_daily_check(&self) {
        tracing::info!("a day passes");
        sleep(DAY).await;
        self.lead_for(RETRY_WINDOW).await;
    }

    /// Runs one replica, while both are stopped.
    async fn lead_for(&self, time: Duration) {
        self.replicas[0].revive(&self.config, &self.traffic.sim).await;
        sleep(time).await;
        self.replicas[0].stop().await;
    }

    /// Shows the checker all events but the first `checked`. Returns how many it has now seen.
    fn check_events(&mut self, checked: usize) -> usize {
        let events = self.broker.messages(&self.destinations().events);
        for event in &events[checked..] {
            self.traffic.checker.stored(&event.message.body);
        }
        events.len()
    }

    /// Helps to explain a failure, by naming each message that is not stored exactly once.
    fn log_unusual_events(&self) {
        if !tracing::enabled!(tracing::Level::INFO) {
            return;
        }
        let stored = self.broker.messages(&self.destinations().events);
        for agent in self.traffic.sim.agents() {
            for event in agent.events() {
                let id = event.message_id.as_deref().unwrap();
                let bodies = stored.iter().map(|stored| &stored.message.body);
                let copies = bodies.filter(|body| String::from_utf8_lossy(body).contains(id));
                if let copies @ (0 | 2..) = copies.count() {
                    let (agent, said_at, dropped) = (agent.handle(), event.created_at, event.lost);
                    tracing::info!(agent, event.index, %said_at, event.deliveries, dropped, copies);
                }
            }
        }
    }

    /// Leaves out the ids that the bridge draws from the system's generator.
    fn timeline(&self) -> Vec<String> {
        let stored = |destination: Destination| {
            let messages = self.broker.messages(&destination).into_iter();
            messages.map(move |stored| {
                let conversation = stored.message.attributes.and_then(|event| event.subject);
                let (position, time) = (stored.position, stored.time);
                format!("{destination}: {conversation:?}, {position:?} at {time:?}")
            })
        };
        let mut timeline =
            Vec::from_iter(self.destinations().required().into_iter().flat_map(stored));
        for agent in self.traffic.sim.agents() {
            timeline.extend(agent.events().iter().map(|event| {
                let took = event.acknowledged.map(|(at, _)| at - event.emitted);
                format!("{}: {} deliveries in {took:?}", event.id, event.deliveries)
            }));
            let sends = agent.transcript().into_iter();
            timeline.extend(sends.map(|sent| format!("{}: {}", sent.text, sent.created_at)));
            timeline.push(format!("{:?}", agent.counts()));
        }
        timeline
    }
}

/// Nothing connects to its URLs: each replica is given its Relay and its broker.
fn config(scenario: Scenario, sim: &Sim) -> Config {
    let (retry_window, Scenario { window, is_paced, .. }) = (RETRY_WINDOW.as_secs(), scenario);
    let mut toml = format!(
        "relay.url = 'http://127.0.0.1:1'
         broker.url = 'sqlite:unused'
         webhook.retry_window = '{retry_window}s'
         outbound.window = {window}
         outbound.pace = {is_paced}\n"
    );
    for agent in sim.agents() {
        let (name, token) = (agent.handle(), agent.token());
        writeln!(toml, "[[agents]]\nname = '{name}'\ntoken = '{token}'").unwrap();
        if scenario.transport == Transport::Webhook {
            writeln!(toml, "webhook_secret = '{WEBHOOK_SECRET}'").unwrap();
        }
    }
    Config::from_toml(&toml).unwrap()
}

/// Gives each attempt to a random replica, whether or not that one is running.
fn balance_webhooks(agent: &sim::Agent, path: &str, replicas: Arc<[Replica; 2]>) {
    let handler = move |request| {
        let (replicas, chosen) = (replicas.clone(), fastrand::usize(..2));
        async move { replicas[chosen].answer_webhook(request).await }
    };
    agent.add_webhook_handler(path, WEBHOOK_SECRET, handler).unwrap();
}

impl AddAssign for Outcome {
    fn add_assign(&mut self, other: Self) {
        self.verdict += other.verdict;
        self.losses_with_parked += other.losses_with_parked;
        self.takeovers += other.takeovers;
        self.daily_checks += other.daily_checks;
        self.writes_in_doubt += other.writes_in_doubt;
        self.late_writes += other.late_writes;
        self.repeated_events += other.repeated_events;
        self.repeated_sends += other.repeated_sends;
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} takeovers, {} leaders lost with commands parked, {} writes in doubt, \
             {} late writes, {} events and {} sends repeated, {} daily checks{}",
            self.takeovers,
            self.losses_with_parked,
            self.writes_in_doubt,
            self.late_writes,
            self.repeated_events,
            self.repeated_sends,
            self.daily_checks,
            self.verdict
        )
    }
}
