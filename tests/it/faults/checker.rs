//! Compares what people said and bots commanded with what an ordinary consumer finds. It is given
//! plain values, and knows neither the broker nor how the bridge was run.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use relay_bridge::sim;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::command_checker::CommandChecker;
use super::verdict::{Tally, Verdict};

/// What Relay did with the event of a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EventOutcome {
    /// The event itself must be stored.
    Delivered,
    /// It expired, was given up, or went to another consumer. The event or a backfill will do.
    Dropped,
    /// A webhook that came after `webhook.retry_window`, and so may follow its own backfill.
    Overdue,
}

struct SaidMessage {
    agent: Arc<str>,
    outcome: EventOutcome,
    backfills: usize,
}

/// Counts the copies found of each event. They are numbered in the order made.
#[derive(Default)]
struct Sequence {
    copies: Vec<usize>,
    /// By conversation: the number found last.
    latest: HashMap<Arc<str>, usize>,
    out_of_order: usize,
    altered: usize,
}

impl Sequence {
    fn expect(&mut self) -> usize {
        self.copies.push(0);
        self.copies.len() - 1
    }

    /// Counts one copy. A duplicate does not also count as out of order.
    fn found(&mut self, number: usize, conversation: Option<&Arc<str>>) {
        self.copies[number] += 1;
        let is_repeat = self.copies[number] > 1;
        if let Some(conversation) = conversation.filter(|_| !is_repeat) {
            let before = self.latest.insert(conversation.clone(), number);
            self.out_of_order += usize::from(before > Some(number));
        }
    }

    fn tally_of(&self, copies: impl Iterator<Item = usize>) -> Tally {
        let mut tally =
            Tally { out_of_order: self.out_of_order, altered: self.altered, ..Tally::default() };
        for copies in copies {
            tally.expected += 1;
            tally.lost += usize::from(copies == 0);
            tally.doubled += copies.saturating_sub(1);
        }
        tally
    }
}

#[derive(Default)]
pub struct Checker {
    relay_keeps_order: bool,
    messages: Vec<SaidMessage>,
    /// By the hash of an event's body: its message's number and conversation.
    bodies: HashMap<u64, (usize, Option<Arc<str>>)>,
    /// By the hash of a message's id: its number.
    message_ids: HashMap<u64, usize>,
    /// By agent id.
    gaps: HashMap<String, usize>,
    events: Sequence,
    pub commands: CommandChecker,
}

impl Checker {
    pub fn new(relay_keeps_order: bool) -> Self {
        Self { relay_keeps_order, ..Self::default() }
    }

    /// A person wrote to this agent.
    pub fn said(&mut self, agent_id: &str, event: &sim::Event) {
        let number = self.events.expect();
        let conversation = event.conversation_id.clone().filter(|_| self.relay_keeps_order);
        self.bodies.insert(xxh3_64(&event.body), (number, conversation));
        self.message_ids.insert(message_hash(event), number);
        self.messages.push(SaidMessage {
            agent: agent_id.into(),
            outcome: EventOutcome::Delivered,
            backfills: 0,
        });
    }

    pub fn set_outcome(&mut self, event: &sim::Event, outcome: EventOutcome) {
        self.messages[self.message_ids[&message_hash(event)]].outcome = outcome;
    }

    /// Takes the next body in the events' destination.
    pub fn stored(&mut self, body: &[u8]) {
        if let Some((number, conversation)) = self.bodies.get(&xxh3_64(body)) {
            return self.events.found(*number, conversation.as_ref());
        }
        let event: Value = serde_json::from_slice(body).unwrap_or_default();
        let message_id = event["data"]["message"]["id"].as_str().unwrap_or_default();
        let number = self.message_ids.get(&xxh3_64(message_id.as_bytes()));
        let agent = event["agent_id"].as_str().unwrap_or_default();
        match (event["event_type"].as_str(), number) {
            (Some("bridge.gap"), _) => *self.gaps.entry(agent.into()).or_default() += 1,
            (Some("bridge.message.backfilled"), Some(&number))
                if *self.messages[number].agent == *agent =>
            {
                self.messages[number].backfills += 1;
            }
            _ => self.events.altered += 1,
        }
    }

    /// Whether a message that Relay did not deliver has yet to be found.
    pub fn awaits_backfill(&self) -> bool {
        let mut messages = self.messages.iter().zip(&self.events.copies);
        messages.any(|(message, live)| {
            message.outcome != EventOutcome::Delivered && live + message.backfills == 0
        })
    }

    pub fn verdict(&self) -> Verdict {
        let messages = self.messages.iter().zip(&self.events.copies);
        let copies = messages.map(|(message, &live)| match message.outcome {
            // A backfill does not make up for an event that the bridge itself has lost.
            EventOutcome::Delivered if live == 0 => 0,
            EventOutcome::Delivered | EventOutcome::Dropped => live + message.backfills,
            EventOutcome::Overdue => live.max(message.backfills),
        });
        let agents_with = |test: fn(&SaidMessage) -> bool| -> HashSet<&str> {
            let found = self.messages.iter().filter(|message| test(message));
            found.map(|message| &*message.agent).collect()
        };
        let dropped = agents_with(|message| message.outcome != EventOutcome::Delivered);
        let backfilled = agents_with(|message| message.backfills > 0);
        let false_gaps = self.gaps.iter().filter(|(agent, _)| !dropped.contains(agent.as_str()));
        let (sends, results, cancels) = self.commands.tallies();
        Verdict {
            events: self.events.tally_of(copies),
            sends,
            results,
            cancels,
            backfilled: self.messages.iter().map(|message| message.backfills).sum(),
            gaps: self.gaps.values().sum(),
            false_gaps: false_gaps.map(|(_, count)| count).sum(),
            missing_gaps: backfilled
                .into_iter()
                .filter(|agent| !self.gaps.contains_key(*agent))
                .count(),
        }
    }
}

fn message_hash(event: &sim::Event) -> u64 {
    xxh3_64(event.message_id.as_ref().unwrap().as_bytes())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn checker_of<const N: usize>(outcomes: [EventOutcome; N]) -> (Checker, [sim::Event; N]) {
        let sim = sim::Sim::start(sim::Options::default()).unwrap();
        let (person, mut checker) = (sim.agent().conversation("person"), Checker::new(true));
        let said = outcomes.map(|outcome| {
            let event = person.say("hello");
            checker.said("agent", &event);
            checker.set_outcome(&event, outcome);
            event
        });
        (checker, said)
    }

    fn own_event(event_type: &str, about: &sim::Event) -> Vec<u8> {
        let data = json!({"message": {"id": about.message_id}});
        let event = json!({"event_type": event_type, "agent_id": "agent", "data": data});
        event.to_string().into()
    }

    #[test]
    fn each_kind_of_wrong_is_seen() {
        let (mut checker, said) = checker_of([EventOutcome::Delivered; 4]);
        for number in [1, 0, 2, 2] {
            checker.stored(&said[number].body);
        }
        checker.stored(&said[3].body[1..]);
        let each_once = Tally { expected: 4, lost: 1, doubled: 1, out_of_order: 1, altered: 1 };
        assert_eq!(checker.verdict().events, each_once);
    }

    #[test]
    fn a_backfill_counts_only_for_what_relay_did_not_deliver() {
        for (outcome, live, backfills, lost_and_doubled) in [
            (EventOutcome::Delivered, 0, 1, (1, 0)),
            (EventOutcome::Delivered, 1, 1, (0, 1)),
            (EventOutcome::Dropped, 0, 0, (1, 0)),
            (EventOutcome::Dropped, 0, 1, (0, 0)),
            (EventOutcome::Dropped, 1, 0, (0, 0)),
            (EventOutcome::Dropped, 1, 1, (0, 1)),
            (EventOutcome::Overdue, 1, 1, (0, 0)),
            (EventOutcome::Overdue, 0, 2, (0, 1)),
        ] {
            let (mut checker, [event]) = checker_of([outcome]);
            let backfill = own_event("bridge.message.backfilled", &event);
            (0..backfills).for_each(|_| checker.stored(&backfill));
            (0..live).for_each(|_| checker.stored(&event.body));
            let Tally { lost, doubled, .. } = checker.verdict().events;
            let case = (outcome, live, backfills);
            assert_eq!((lost, doubled), lost_and_doubled, "{case:?}");
        }
    }

    #[test]
    fn a_gap_needs_a_drop_and_a_backfill_needs_a_gap() {
        let (mut checker, [event]) = checker_of([EventOutcome::Delivered]);
        checker.stored(&own_event("bridge.message.backfilled", &event));
        assert_eq!(checker.verdict().missing_gaps, 1);
        checker.stored(&own_event("bridge.gap", &event));
        assert_eq!(checker.verdict().missing_gaps, 0);
        assert_eq!(checker.verdict().false_gaps, 1);
        checker.set_outcome(&event, EventOutcome::Dropped);
        assert_eq!(checker.verdict().false_gaps, 0);
    }
}
