//! Relay with several agents, the people who write to them, and a bot that sends commands. All
//! that they do is told to the checker. It knows neither the broker nor how the bridge is run.

use std::time::Duration;

use relay_bridge::internals::util::clock;
use relay_bridge::sim::{Agent, Conversation, Generation, Options, Sim};
use serde_json::json;
use tokio::time::Instant;

use super::checker::{Checker, EventOutcome};
use super::command_checker::Labels;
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
    pub conversation_id: Option<String>,
    pub record: Record,
}

impl Command {
    fn new(number: usize, labels: Labels, (field, value): (&str, &str)) -> Self {
        let mut body = json!({
            "agent": labels.agent,
            "conversation_id": labels.conversation,
            "batch": labels.batch,
            "correlation_id": number.to_string(),
            field: value,
        });
        // The last release refuses `batch`, even as null.
        body.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        Self { number, conversation_id: labels.conversation, record: Record::from(&body) }
    }
}

/// Which of an agent's commands a cancel is for.
#[derive(Clone, Copy, Debug)]
pub enum Selection {
    Batch(&'static str),
    Conversation,
    BatchInConversation(&'static str),
}

pub struct Traffic {
    pub sim: Sim,
    pub transport: Transport,
    /// They take turns among the agents.
    pub people: Vec<Person>,
    pub checker: Checker,
    /// Whether some commands go without the id that RabbitMQ could tell them by.
    pub anonymous_commands: bool,
    /// The last command written, if a copy of it would be a command of its own.
    repeatable: Option<Command>,
}

impl Traffic {
    pub fn new(sim: Sim, transport: Transport, conversations: usize) -> Self {
        let mut traffic = Self {
            people: Vec::new(),
            checker: Checker::new(transport != Transport::Webhook),
            anonymous_commands: true,
            repeatable: None,
            sim,
            transport,
        };
        let agents = traffic.sim.agents();
        for agent in agents.iter().cycle().take(conversations) {
            traffic.add_person(agent);
        }
        traffic
    }

    /// Returns the person's index.
    pub fn add_person(&mut self, agent: &Agent) -> usize {
        let conversation = agent.conversation(&format!("person-{}", self.people.len()));
        self.people.push(Person { agent: agent.clone(), conversation });
        self.people.len() - 1
    }

    /// The people write this many messages, in turn.
    pub fn say(&mut self, count: usize) {
        (0..self.people.len()).cycle().take(count).for_each(|person| self.say_as(person));
    }

    pub fn say_as(&mut self, person: usize) {
        let Person { agent, conversation } = &self.people[person];
        let event = conversation.say("A message of an ordinary length, with an é.");
        self.checker.said(agent.id(), &event);
    }

    /// Writes a command to each of these people. Two in three have no id, and one in nine comes twice.
    pub fn write_commands(
        &mut self,
        people: impl Iterator<Item = usize>,
        batch: Option<&'static str>,
    ) -> Vec<Command> {
        let mut commands = Vec::new();
        for (turn, person) in people.enumerate() {
            let anonymous = self.anonymous_commands && turn % 3 != 0;
            commands.push(self.write_command(person, batch, anonymous));
            if turn % 9 == 1 {
                commands.extend(self.repeat_command());
            }
        }
        commands
    }

    /// No command has an idempotency key. An anonymous one has no id either.
    pub fn write_command(
        &mut self,
        person: usize,
        batch: Option<&'static str>,
        anonymous: bool,
    ) -> Command {
        let labels = self.labels(person, batch);
        let number = self.checker.commands.commanded(labels.clone());
        let mut command = Command::new(number, labels, ("text", &number.to_string()));
        command.record.id = (!anonymous).then(|| number.to_string());
        self.repeatable = anonymous.then(|| command.clone());
        command
    }

    /// The last command once more, if it was an anonymous send.
    pub fn repeat_command(&mut self) -> Option<Command> {
        self.repeatable.clone().inspect(|_| self.checker.commands.repeated())
    }

    /// A cancel for this person's agent.
    pub fn write_cancel(&mut self, person: usize, selection: Selection) -> Command {
        let labels = match selection {
            Selection::Batch(name) => {
                Labels { conversation: None, ..self.labels(person, Some(name)) }
            }
            Selection::Conversation => self.labels(person, None),
            Selection::BatchInConversation(name) => self.labels(person, Some(name)),
        };
        let number = self.checker.commands.cancelled(labels.clone());
        let mut cancel = Command::new(number, labels, ("action", "cancel"));
        cancel.record.id = number.is_multiple_of(2).then(|| number.to_string());
        self.repeatable = None;
        cancel
    }

    fn labels(&self, person: usize, batch: Option<&'static str>) -> Labels {
        let Person { agent, conversation } = &self.people[person];
        Labels { agent: agent.handle().into(), conversation: Some(conversation.id().into()), batch }
    }

    /// Whether Relay has had every event acknowledged.
    pub fn are_events_acknowledged(&self) -> Result<(), String> {
        match self.sim.agents().iter().map(|agent| agent.counts().pending()).sum() {
            0usize => Ok(()),
            events => Err(format!("{events} events are left")),
        }
    }

    /// Whether Relay has had as many sends as the cancels must leave.
    pub fn are_commands_sent(&self) -> Result<(), String> {
        let sent: usize = self.sim.agents().iter().map(|agent| agent.counts().sent).sum();
        match self.checker.commands.least_sends().saturating_sub(sent) {
            0 => Ok(()),
            commands => Err(format!("{commands} commands are left")),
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
        let (time, instant) = (clock::now(), Instant::now().into_std());
        for agent in self.sim.agents() {
            for sent in agent.transcript() {
                let at = time - (instant - sent.received);
                self.checker.commands.sent(&sent.conversation_id, &sent.text, at);
            }
            assert_eq!(agent.violations(), [""; 0]);
        }
        self.checker.verdict()
    }
}
