//! Relay with several agents, the people who write to them, and a bot that sends commands. All
//! that they do is told to the checker.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use relay_bridge::sim::{Agent, Conversation, Generation, Options, Sim, WEBHOOK_SECRET};
use serde_json::json;
use tokio::time::sleep;

use super::checker::{Checker, Fate};
use super::verdict::Verdict;
use crate::support::{Bridge, PATIENCE, Record, Setup, TestBroker, Topic, eventually};

const AGENTS: usize = 3;
const CONVERSATIONS: usize = 200;
/// Few enough that each has commands queued behind the one in flight.
const ANSWERED_CONVERSATIONS: usize = 20;
/// Enough to restart a cluster, but less than the five minutes for which a poll yields to a rival.
pub const RECOVERS_WITHIN: Duration = Duration::from_secs(240);
/// Stands for Relay's 27 minutes of webhook retries.
const RETRY_WINDOW: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Socket,
    /// The long poll of the `cursor` API.
    Cursor,
    /// The long poll of the `after` API.
    After,
    Webhook,
}

impl Transport {
    pub const ALL: [Self; 4] = [Self::Socket, Self::Cursor, Self::After, Self::Webhook];
}

pub struct Person {
    pub agent: Agent,
    pub conversation: Conversation,
}

pub struct Traffic {
    pub sim: Sim,
    pub transport: Transport,
    /// Reached directly, not through any link.
    pub broker: TestBroker,
    /// They take turns among the agents.
    pub people: Vec<Person>,
    pub checker: Checker,
    /// Whether some commands go without the id that RabbitMQ could tell them by.
    pub anonymous_commands: bool,
    commands: usize,
}

impl Traffic {
    pub fn new(broker: TestBroker, transport: Transport) -> Self {
        let generation = match transport {
            Transport::Socket | Transport::Webhook => Generation::Current,
            Transport::Cursor => Generation::Cursor,
            Transport::After => Generation::After,
        };
        let options = Options {
            agents: AGENTS,
            frugal: true,
            heartbeat_interval: Duration::from_secs(2),
            heartbeat_timeout: Duration::from_secs(6),
            webhook_concurrency: 32,
            time_scale: RETRY_WINDOW.as_secs_f64() / 1800.0,
            ..Options::quiet(generation)
        };
        let sim = Sim::start(options).unwrap();
        let agents = sim.agents().into_iter().cycle().take(CONVERSATIONS);
        let people = agents.enumerate().map(|(n, agent)| Person {
            conversation: agent.conversation(&format!("person-{n}")),
            agent,
        });
        Self {
            people: people.collect(),
            checker: Checker::new(transport != Transport::Webhook),
            anonymous_commands: true,
            commands: 0,
            sim,
            transport,
            broker,
        }
    }

    /// Settings that every release takes.
    pub fn setup(&self) -> Setup {
        let mut setup = Setup::new(&self.sim, &self.broker)
            .env("RELAY_AGENT_TOKEN", "")
            .set("outbound.pace", false);
        for (n, agent) in self.sim.agents().iter().enumerate() {
            setup = setup
                .set(&format!("agents.{n}.name"), agent.handle())
                .set(&format!("agents.{n}.token"), agent.token());
            if self.transport == Transport::Webhook {
                setup = setup.set(&format!("agents.{n}.webhook_secret"), WEBHOOK_SECRET);
            }
        }
        setup
    }

    /// Settings for this build, which is told how briefly this Relay retries.
    pub fn current_setup(&self) -> Setup {
        let window = humantime::format_duration(RETRY_WINDOW);
        self.setup().set("webhook.retry_window", window)
    }

    /// Spreads webhooks over the replicas, if that is the transport.
    pub fn deliver_to(&self, replicas: &[Bridge; 2]) {
        if self.transport != Transport::Webhook {
            return;
        }
        for agent in self.sim.agents() {
            let url = |replica: &Bridge| format!("{}/{}", replica.webhook_url(), agent.handle());
            let urls = replicas.each_ref().map(url);
            agent.add_balanced_webhook(&urls, WEBHOOK_SECRET).unwrap();
        }
    }

    pub fn say(&mut self, count: usize) {
        for person in self.people.iter().cycle().take(count) {
            let event = (person.conversation).say("A message of an ordinary length, with an é.");
            self.checker.said(person.agent.id(), &event);
        }
    }

    /// Lets `count` events go at once, and returns when Relay has handed `reached` of them over.
    pub async fn say_and_reach(&mut self, count: usize, reached: usize) {
        let agents = self.sim.agents();
        let goal = agents[0].counts().delivered + reached / AGENTS + 1;
        agents.iter().for_each(|agent| agent.hold_events(true));
        self.say(count);
        agents.iter().for_each(|agent| agent.hold_events(false));
        let reached = agents[0].wait_until(RECOVERS_WITHIN, move |counts| counts.delivered >= goal);
        reached.await.unwrap();
    }

    /// Publishes about `count` commands to the first few people.
    pub async fn command(&mut self, count: usize) {
        let people = (0..ANSWERED_CONVERSATIONS).cycle().take(count);
        self.command_to(people).await;
    }

    /// Publishes a command to each of these people, and returns the commands' numbers. None has an
    /// idempotency key. Two in three have no id either, and one in nine is published twice.
    pub async fn command_to(&mut self, people: impl Iterator<Item = usize>) -> Vec<usize> {
        let (mut numbers, mut records) = (Vec::new(), Vec::new());
        for (turn, person) in people.map(|n| &self.people[n]).enumerate() {
            let anonymous = self.anonymous_commands && turn % 3 != 0;
            let copies = if anonymous && turn % 9 == 1 { 2 } else { 1 };
            let number = self.checker.commanded(copies);
            let command = json!({
                "agent": person.agent.handle(),
                "conversation_id": person.conversation.id(),
                "text": number.to_string(),
                "correlation_id": number.to_string(),
            });
            let record = Record {
                id: (!anonymous).then(|| number.to_string()),
                ..Record::from(&command)
            };
            records.extend(std::iter::repeat_n(record, copies));
            numbers.push(number);
        }
        self.commands += records.len();
        let mut outbound = Topic::open(&self.broker, "outbound").await;
        outbound.publish(records).await;
        numbers
    }

    /// How many have been published.
    pub fn commands(&self) -> usize {
        self.commands
    }

    /// Waits until the replicas have caught up by themselves, one leading and one standing by.
    /// Returns which one leads.
    pub async fn settle(&self, replicas: &[Bridge; 2]) -> usize {
        eventually("the bridge to catch up", RECOVERS_WITHIN, async || {
            let counts = self.sim.agents().into_iter().map(|agent| agent.counts());
            let (events, commands) = counts.fold((0, self.commands), |left, counts| {
                (
                    left.0 + counts.pending(),
                    left.1.saturating_sub(counts.sent),
                )
            });
            if events + commands > 0 {
                return Err(format!("{events} events and {commands} commands are left"));
            }
            leader_of(replicas).await
        })
        .await
    }

    /// Stops the replicas and reads the broker. Reading any sooner could hide what a crash loses.
    pub async fn judge(mut self, replicas: &mut [Bridge; 2]) -> Verdict {
        let mut events = Topic::open(&self.broker, "events").await;
        let leader = self.wait_until_quiet(replicas).await;
        self.note_fates();
        // The check that finds what Relay has dropped may be still to come.
        let deadline = Instant::now() + PATIENCE;
        while self.checker.awaits_backfill() && Instant::now() < deadline {
            read(&mut events, |body| self.checker.stored(body)).await;
            sleep(Duration::from_millis(200)).await;
        }
        for replica in [1 - leader, leader] {
            assert!(replicas[replica].terminate().await.success());
        }
        read(&mut events, |body| self.checker.stored(body)).await;
        let mut results = Topic::open(&self.broker, "results").await;
        read(&mut results, |body| self.checker.result(body)).await;
        for agent in self.sim.agents() {
            (agent.transcript().iter()).for_each(|sent| self.checker.sent(sent));
            assert_eq!(agent.violations(), [""; 0]);
        }
        assert_eq!(self.setup().dead_letter_ids().await, [""; 0]);
        self.checker.verdict()
    }

    /// A webhook's 2xx may rest on the inbox, a send's result follows the send, and a history
    /// check may yet backfill what it should not.
    async fn wait_until_quiet(&self, replicas: &[Bridge; 2]) -> usize {
        let checks_never_end = self.transport == Transport::Webhook;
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
            if before.replace(now.clone()) == Some(now) && status["commands_waiting"] == 0 {
                return Ok(leader);
            }
            sleep(Duration::from_secs(3)).await;
            Err(status)
        })
        .await
    }

    fn note_fates(&mut self) {
        for event in self.sim.agents().iter().flat_map(Agent::events) {
            // Two seconds allow for Relay's clock, which a client reads in whole seconds. An event
            // that Relay has given up may have arrived all the same, at an attempt that timed out.
            let slow = event.acknowledged.map_or(event.deliveries > 1, |(at, _)| {
                at - event.emitted + Duration::from_secs(2) > RETRY_WINDOW
            });
            if self.transport == Transport::Webhook && slow {
                self.checker.set_fate(&event, Fate::Overdue);
            } else if event.lost {
                self.checker.set_fate(&event, Fate::Dropped);
            }
        }
    }
}

/// Which replica leads, if one does and the other stands by.
pub async fn leader_of(replicas: &[Bridge; 2]) -> Result<usize, String> {
    let statuses = join_all(replicas.iter().map(Bridge::status)).await;
    let ready = |role| {
        (statuses.iter()).position(|status| status["role"] == role && status["ready"] == true)
    };
    (ready("standby").and(ready("leader"))).ok_or_else(|| format!("{statuses:?}"))
}

/// A cluster that has just been struck may drop a reader, which then goes on where it was.
async fn read(topic: &mut Topic, mut each: impl FnMut(&[u8]) + Send) {
    eventually("a destination's end", RECOVERS_WITHIN, async || {
        topic.stream(|record| each(&record.body)).await
    })
    .await;
}
