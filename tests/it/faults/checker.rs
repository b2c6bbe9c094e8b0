//! Compares what Relay said and was told with what an ordinary consumer finds.

use std::collections::HashMap;
use std::fmt;
use std::ops::AddAssign;
use std::sync::Arc;

use relay_bridge::sim;
use xxhash_rust::xxh3::xxh3_64;

use crate::support::{Kind, Record};

/// The most that one crash can repeat on RabbitMQ: a page, or the inbox's window and the webhooks.
const IN_FLIGHT: usize = 600;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    expected: usize,
    lost: usize,
    doubled: usize,
    out_of_order: usize,
    /// Not as it was said, or never said at all.
    altered: usize,
}

/// Items, numbered in the order in which they were made, and the copies found of each.
#[derive(Default)]
struct Sequence {
    copies: Vec<u32>,
    latest: HashMap<Arc<str>, usize>,
    out_of_order: usize,
    altered: usize,
}

impl Sequence {
    fn expect(&mut self) -> usize {
        self.copies.push(0);
        self.copies.len() - 1
    }

    /// A repeat is not also out of order.
    fn found(&mut self, number: Option<usize>, conversation: Option<&Arc<str>>) {
        let Some(number) = number.filter(|&number| number < self.copies.len()) else {
            return self.altered += 1;
        };
        self.copies[number] += 1;
        if let Some(conversation) = conversation.filter(|_| self.copies[number] == 1) {
            let before = self.latest.insert(conversation.clone(), number);
            self.out_of_order += usize::from(before > Some(number));
        }
    }

    fn tally(&self) -> Tally {
        Tally {
            expected: self.copies.len(),
            lost: self.copies.iter().filter(|&&copies| copies == 0).count(),
            doubled: self
                .copies
                .iter()
                .map(|copies| copies.saturating_sub(1) as usize)
                .sum(),
            out_of_order: self.out_of_order,
            altered: self.altered,
        }
    }
}

#[derive(Default)]
pub struct Checker {
    relay_keeps_order: bool,
    /// By the hash of the body: the event's number and conversation.
    bodies: HashMap<u64, (usize, Option<Arc<str>>)>,
    events: Sequence,
    sends: Sequence,
    results: Sequence,
}

impl Checker {
    pub fn new(relay_keeps_order: bool) -> Self {
        Self {
            relay_keeps_order,
            ..Self::default()
        }
    }

    pub fn said(&mut self, event: &sim::Event) {
        let conversation = event
            .conversation_id
            .clone()
            .filter(|_| self.relay_keeps_order);
        self.bodies
            .insert(xxh3_64(&event.body), (self.events.expect(), conversation));
    }

    pub fn stored(&mut self, record: &Record) {
        let (number, conversation) = self.bodies.get(&xxh3_64(&record.body)).cloned().unzip();
        self.events.found(number, conversation.flatten().as_ref());
    }

    /// Returns the next command's text, which is also its correlation id.
    pub fn commanded(&mut self) -> String {
        self.results.expect();
        self.sends.expect().to_string()
    }

    pub fn commands(&self) -> usize {
        self.sends.copies.len()
    }

    pub fn sent(&mut self, conversation: &Arc<str>, text: &str) {
        self.sends.found(text.parse().ok(), Some(conversation));
    }

    pub fn result(&mut self, record: &Record) {
        let result = record.json();
        let number = result["correlation_id"]
            .as_str()
            .filter(|_| result["status"] == "sent");
        self.results
            .found(number.and_then(|number| number.parse().ok()), None);
    }

    pub fn verdict(&self) -> Verdict {
        Verdict([&self.events, &self.sends, &self.results].map(Sequence::tally))
    }
}

/// Events, sends and results.
#[derive(Debug, Default)]
pub struct Verdict([Tally; 3]);

impl Verdict {
    pub fn assert_promises_kept(&self, kind: Kind, faults: usize) {
        let may_repeat = if kind == Kind::RabbitMq {
            faults * IN_FLIGHT
        } else {
            0
        };
        for (tally, may_repeat) in self.0.iter().zip([may_repeat, 0, may_repeat]) {
            let wrong = tally.lost + tally.out_of_order + tally.altered;
            assert!(
                wrong == 0 && tally.doubled <= may_repeat,
                "a promise is broken: {self}"
            );
        }
    }
}

impl AddAssign for Verdict {
    fn add_assign(&mut self, other: Self) {
        for (tally, other) in self.0.iter_mut().zip(other.0) {
            tally.expected += other.expected;
            tally.lost += other.lost;
            tally.doubled += other.doubled;
            tally.out_of_order += other.out_of_order;
            tally.altered += other.altered;
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (what, tally) in ["events", "sends", "results"].iter().zip(self.0) {
            let Tally {
                expected,
                lost,
                doubled,
                out_of_order,
                altered,
            } = tally;
            write!(
                f,
                "\n  {expected} {what}: {lost} lost, {doubled} doubled, {out_of_order} out of order, {altered} altered"
            )?;
        }
        Ok(())
    }
}

#[test]
fn the_checker_sees_each_kind_of_wrong() {
    let sim = sim::Sim::start(sim::Options::default()).unwrap();
    let (person, mut checker) = (sim.agent().conversation("person"), Checker::new(true));
    let said = [(); 4].map(|()| person.say("hello"));
    said.iter().for_each(|event| checker.said(event));
    for body in [
        &said[1].body,
        &said[0].body,
        &said[2].body,
        &said[2].body,
        &said[3].body.slice(1..),
    ] {
        checker.stored(&Record {
            body: body.clone(),
            ..Record::default()
        });
    }
    let each_once = Tally {
        expected: 4,
        lost: 1,
        doubled: 1,
        out_of_order: 1,
        altered: 1,
    };
    assert_eq!(checker.verdict().0[0], each_once);
}
