//! Relay with several agents, the people who write to them, and a bot that sends commands. All
//! that they do is told to the checker. It knows neither the broker nor how the bridge is run.

use std::time::Duration;

use relay_bridge::sim::{Agent, Conversation, Generation, Options, Sim};
use serde_json::json;

use super::checker::{Checker, EventOutcome};
use super::verdict::Verdict;
use crate::support::Record;

pub const AGENTS: usize = 3;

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

    /// For a Relay that offers this transport, and retries a webhook for `retry_window` at most.
    pub fn relay_options(self, retry_window: Duration) -> Options {
        let api_version = match self {
            Self::Socket | Self::Webhook => Generation::Current,
            Self::Cursor => Generation::Cursor,
            Self::After => Generation::After,
        };
        Options {
            agents: AGENTS,
            frugal: true,
            webhook_concurrency: 32,
            time_scale: retry_window.as_secs_f64() / 1800.0,
            ..Options::quiet(api_version)
        }
    }
}

pub struct Person {
    pub agent: Agent,
    pub conversation: Conversation,
}

/// A command that the caller is to publish.
#[derive(Clone)]
pub struct Command {
    /// Its number with the checker. Equal commands share one.
    pub number: usize,
    pub conversation_id: String,
    pub record: Record,
}

pub struct Traffic {
    pub sim: Sim,
    pub transport: Transport,
    /// They take turns among the agents.
    pub people: Vec<Person>,
    pub checker: Checker,
    /// Whether some commands go without the id that RabbitMQ could tell them by.
    pub anonymous_commands: bool,
    commands: usize,
}

impl Traffic {
    pub fn new(sim: Sim, transport: Transport, conversations: usize) -> Self {
        let agents = sim.agents().into_iter().cycle().take(conversations);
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
        }
    }

    pub fn say(&mut self, count: usize) {
        for person in self.people.iter().cycle().take(count) {
            let event = person.conversation.say("A message of an ordinary length, with an é.");
            self.checker.said(person.agent.id(), &event);
        }
    }

    /// Writes a command to each of these people. None has an idempotency key. Two in three have
    /// no id either, and one in nine comes twice.
    pub fn write_commands(&mut self, people: impl Iterator<Item = usize>) -> Vec<Command> {
        let mut commands = Vec::new();
        for (turn, person) in people.map(|n| &self.people[n]).enumerate() {
            let anonymous = self.anonymous_commands && turn % 3 != 0;
            let copies = if anonymous && turn % 9 == 1 { 2 } else { 1 };
            let number = self.checker.commanded(copies);
            let body = json!({
                "agent": person.agent.handle(),
                "conversation_id": person.conversation.id(),
                "text": number.to_string(),
                "correlation_id": number.to_string(),
            });
            let command = Command {
                number,
                conversation_id: person.conversation.id().to_owned(),
                record: Record {
                    id: (!anonymous).then(|| number.to_string()),
                    ..Record::from(&body)
                },
            };
            commands.extend(std::iter::repeat_n(command, copies));
        }
        self.commands += commands.len();
        commands
    }

    /// How many have been written.
    pub fn commands(&self) -> usize {
        self.commands
    }

    /// Whether Relay has had every event acknowledged, and every command sent.
    pub fn is_caught_up(&self) -> Result<(), String> {
        let counts = Vec::from_iter(self.sim.agents().iter().map(Agent::counts));
        let events: usize = counts.iter().map(|counts| counts.pending()).sum();
        let sent: usize = counts.iter().map(|counts| counts.sent).sum();
        match (events, self.commands.saturating_sub(sent)) {
            (0, 0) => Ok(()),
            (events, commands) => Err(format!("{events} events and {commands} commands are left")),
        }
    }

    /// Tells the checker which events Relay has dropped, or delivered after `retry_window`.
    pub fn note_event_outcomes(&mut self, retry_window: Duration) {
        for event in self.sim.agents().iter().flat_map(Agent::events) {
            // Two seconds allow for Relay's clock, which a client reads in whole seconds. An event
            // that Relay has given up may have arrived all the same, at an attempt that timed out.
            let slow = event.acknowledged.map_or(event.deliveries > 1, |(at, _)| {
                at - event.emitted + Duration::from_secs(2) > retry_window
            });
            if self.transport == Transport::Webhook && slow {
                self.checker.set_outcome(&event, EventOutcome::Overdue);
            } else if event.lost {
                self.checker.set_outcome(&event, EventOutcome::Dropped);
            }
        }
    }

    /// Call it once the bridge has stopped, and the checker has seen its events and results.
    pub fn verdict(mut self) -> Verdict {
        for agent in self.sim.agents() {
            agent.transcript().iter().for_each(|sent| self.checker.sent(sent));
            assert_eq!(agent.violations(), [""; 0]);
        }
        self.checker.verdict()
    }
}
