//! The records in the state queue, and which of them are current.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;
use uuid::Uuid;

use crate::broker::{BrokerError, Result};
use crate::model::message::Message;

const VERSION: &str = "1";

/// A record that stays unacknowledged keeps the queue from truncating its log, and runs into the
/// consumer timeout.
const REWRITE_AFTER: Duration = Duration::from_secs(45);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateRecord {
    pub key: String,
    /// Counts the holders of the lease. A deposed holder's late write has a lower term.
    pub term: u64,
    pub value: Bytes,
}

impl StateRecord {
    pub fn into_message(self) -> Message {
        Message { body: self.value, ..probe() }
            .with("version", VERSION.to_owned())
            .with("key", self.key)
            .with("term", self.term.to_string())
    }

    /// `None` for a probe, and for whatever else has strayed into the queue.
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
        Ok(Some(Self { key: key.to_owned(), term, value: message.body.clone() }))
    }
}

/// An empty message. Whoever receives it knows that it is the active consumer.
pub fn probe() -> Message {
    Message { id: Some(Uuid::new_v4().to_string()), ..Message::default() }
}

struct UnackedRecord {
    record: StateRecord,
    tag: u64,
    since: Instant,
}

/// The newest record of each key, each an unacknowledged delivery.
#[derive(Default)]
pub struct StateTable(HashMap<String, UnackedRecord>);

impl StateTable {
    /// Adds a delivery, and returns the tag of the one that is now obsolete.
    pub fn insert(&mut self, record: Option<StateRecord>, tag: u64) -> Option<u64> {
        let newest = |new: &StateRecord| self.get(&new.key).is_none_or(|old| old.term <= new.term);
        let Some(record) = record.filter(newest) else {
            return Some(tag);
        };
        let (key, since) = (record.key.clone(), Instant::now());
        let replaced = self.0.insert(key, UnackedRecord { record, tag, since });
        replaced.map(|held| held.tag)
    }

    pub fn get(&self, key: &str) -> Option<&StateRecord> {
        self.0.get(key).map(|held| &held.record)
    }

    pub fn records(&self) -> impl Iterator<Item = &StateRecord> {
        self.0.values().map(|held| &held.record)
    }

    pub fn due_for_rewrite(&self) -> impl Iterator<Item = &StateRecord> {
        let now = Instant::now();
        let due = move |held: &&UnackedRecord| now - held.since >= REWRITE_AFTER;
        self.0.values().filter(due).map(|held| &held.record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(key: &str, term: u64, value: &'static str) -> Option<StateRecord> {
        let (key, value) = (key.to_owned(), value.into());
        Some(StateRecord { key, term, value })
    }

    #[test]
    fn a_newer_value_frees_the_older_and_a_deposed_holders_is_dropped() {
        let mut table = StateTable::default();
        assert_eq!(table.insert(record("a", 2, "first"), 1), None);
        assert_eq!(table.insert(record("a", 2, "second"), 2), Some(1));
        assert_eq!(table.insert(record("a", 1, "late"), 3), Some(3));
        assert_eq!(table.insert(None, 4), Some(4));
        assert_eq!(table.get("a").unwrap().value, "second");
    }

    #[tokio::test(start_paused = true)]
    async fn only_records_held_for_long_are_rewritten() {
        let mut table = StateTable::default();
        table.insert(record("old", 1, ""), 1);
        tokio::time::advance(REWRITE_AFTER).await;
        table.insert(record("new", 1, ""), 2);
        let due: Vec<_> = table.due_for_rewrite().map(|due| &due.key).collect();
        assert_eq!(due, ["old"]);
    }

    #[test]
    fn a_record_survives_the_queue_and_a_newer_format_is_refused() {
        let mut message = record("a", 7, "value").unwrap().into_message();
        assert_eq!(StateRecord::read(&message).unwrap(), record("a", 7, "value"));
        message.headers[0].1 = "2".into();
        assert!(matches!(StateRecord::read(&message), Err(BrokerError::Setup(_))));
    }
}
