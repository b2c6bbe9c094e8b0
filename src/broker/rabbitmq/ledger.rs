//! The records in the state queue, and which of them still count.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;
use uuid::Uuid;

use crate::broker::{BrokerError, Message, Result};

const VERSION: &str = "1";

/// A held record keeps the queue's log from being cut, and runs into the consumer timeout.
const REWRITE_AFTER: Duration = Duration::from_secs(45);

/// Counts the holders of the lease. A deposed holder's late write has a lower one.
pub type Term = u64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub key: String,
    pub term: Term,
    pub value: Bytes,
}

impl Record {
    pub fn into_message(self) -> Message {
        Message {
            body: self.value,
            ..knock()
        }
        .with("version", VERSION.to_owned())
        .with("key", self.key)
        .with("term", self.term.to_string())
    }

    /// `None` for a knock, and for whatever else has strayed into the queue.
    pub fn read(message: &Message) -> Result<Option<Self>> {
        let term = message.header("term").and_then(|term| term.parse().ok());
        let (Some(key), Some(term)) = (message.header("key"), term) else {
            return Ok(None);
        };
        if message.header("version") != Some(VERSION) {
            return Err(BrokerError::setup(
                "The state queue was written by a newer relay-bridge",
                "Run that version or a later one.",
            ));
        }
        Ok(Some(Self {
            key: key.to_owned(),
            term,
            value: message.body.clone(),
        }))
    }
}

/// A message that says nothing. Whoever is given it knows that it is the active consumer.
pub fn knock() -> Message {
    Message {
        id: Some(Uuid::new_v4().to_string()),
        ..Message::default()
    }
}

struct Held {
    record: Record,
    tag: u64,
    since: Instant,
}

/// The newest record of each key, each an unacknowledged delivery.
#[derive(Default)]
pub struct Ledger(HashMap<String, Held>);

impl Ledger {
    /// Takes a delivery in, and returns the one that is no longer needed.
    pub fn enter(&mut self, record: Option<Record>, tag: u64) -> Option<u64> {
        let newest = |new: &Record| self.get(&new.key).is_none_or(|old| old.term <= new.term);
        let Some(record) = record.filter(newest) else {
            return Some(tag);
        };
        let (key, since) = (record.key.clone(), Instant::now());
        let replaced = self.0.insert(key, Held { record, tag, since });
        replaced.map(|held| held.tag)
    }

    pub fn get(&self, key: &str) -> Option<&Record> {
        self.0.get(key).map(|held| &held.record)
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.0.values().map(|held| &held.record)
    }

    pub fn due_for_rewrite(&self) -> impl Iterator<Item = &Record> {
        let now = Instant::now();
        let due = move |held: &&Held| now - held.since >= REWRITE_AFTER;
        self.0.values().filter(due).map(|held| &held.record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(key: &str, term: Term, value: &'static str) -> Option<Record> {
        let (key, value) = (key.to_owned(), value.into());
        Some(Record { key, term, value })
    }

    #[test]
    fn a_newer_value_frees_the_older_and_a_deposed_holders_is_dropped() {
        let mut ledger = Ledger::default();
        assert_eq!(ledger.enter(record("a", 2, "first"), 1), None);
        assert_eq!(ledger.enter(record("a", 2, "second"), 2), Some(1));
        assert_eq!(ledger.enter(record("a", 1, "late"), 3), Some(3));
        assert_eq!(ledger.enter(None, 4), Some(4));
        assert_eq!(ledger.get("a").unwrap().value, "second");
    }

    #[tokio::test(start_paused = true)]
    async fn only_records_held_for_long_are_rewritten() {
        let mut ledger = Ledger::default();
        ledger.enter(record("old", 1, ""), 1);
        tokio::time::advance(REWRITE_AFTER).await;
        ledger.enter(record("new", 1, ""), 2);
        let due: Vec<_> = ledger.due_for_rewrite().map(|due| &due.key).collect();
        assert_eq!(due, ["old"]);
    }

    #[test]
    fn a_record_survives_the_queue_and_a_newer_format_is_refused() {
        let mut message = record("a", 7, "value").unwrap().into_message();
        assert_eq!(Record::read(&message).unwrap(), record("a", 7, "value"));
        message.headers[0].1 = "2".into();
        assert!(matches!(Record::read(&message), Err(BrokerError::Setup(_))));
    }
}
