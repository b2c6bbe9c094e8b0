//! One agent's record in the broker: its newest stored events, and its [`Coverage`].
//!
//! Relay has at most one window of events unacknowledged, so a replayed event is normally among the
//! newest. If Relay has lost acknowledgements, it replays older ones, which the watermark reveals.

use std::collections::VecDeque;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::coverage::{CLOCK_MARGIN, Coverage, GapReason, OpenGap};
use super::fingerprints::Fingerprint;
use super::message_ids::MessageId;
use super::packed_numbers;
use crate::model::api::Transport;
use crate::model::event::Event;
use crate::util::clock;
use crate::util::elapsed::elapsed;

const MIN_KEPT: usize = 256;
pub const MAX_KEPT: usize = 4096;

/// After a rewind or a change of transport, repeats of old events are expected for this long.
const OLD_EVENTS_FOR: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecentEvent {
    pub event: Fingerprint,
    /// Zero unless the event carries a message.
    pub message: Fingerprint,
    /// Relay's time for the event in Unix milliseconds, or zero.
    created_ms: u64,
}

impl RecentEvent {
    pub fn of(event: &Event) -> Self {
        let created_ms = event.time().map(Timestamp::as_millisecond);
        Self {
            event: Fingerprint::of(&event.source, &event.id),
            message: event.message_id.as_deref().map_or(Fingerprint(0), Fingerprint::of_message),
            created_ms: created_ms.and_then(|ms| ms.try_into().ok()).unwrap_or(0),
        }
    }

    /// For an event whose time says nothing about how far Relay's stream has come.
    pub fn without_time(self) -> Self {
        Self { created_ms: 0, ..self }
    }

    pub fn created_at(&self) -> Option<Timestamp> {
        let ms = self.created_ms.try_into().ok().filter(|&ms| ms != 0)?;
        Timestamp::from_millisecond(ms).ok()
    }

    pub fn message_id(&self, chat: Option<&str>) -> Option<MessageId> {
        let time = || self.created_at().unwrap_or_else(clock::now);
        (self.message.0 != 0).then(|| MessageId::new(self.message, chat, time()))
    }
}

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentRecord {
    pub source: String,
    /// The agent's configured name and transport, when it last had a leader.
    pub agent: Option<String>,
    pub transport: Option<Transport>,
    /// The record is kept under the agent's handle, while its events name another source.
    #[serde(default)]
    pub by_handle: bool,
    /// The stored events from this time on are all in `entries`.
    watermark: Option<Timestamp>,
    /// Unused, but part of stored format 1.
    silent_seconds: u64,
    old_events_since: Option<Timestamp>,
    window: usize,
    /// Oldest first.
    #[serde(serialize_with = "pack", deserialize_with = "unpack")]
    entries: VecDeque<RecentEvent>,
    /// Version 0.1.0 wrote none; see [`Self::migrate`].
    coverage: Option<Coverage>,
}

impl AgentRecord {
    pub fn new(source: &str) -> Self {
        Self { source: source.to_owned(), coverage: Some(Coverage::default()), ..Self::default() }
    }

    /// Derives the coverage of a record that has none from its watermark, and returns its message ids.
    pub fn migrate(&mut self, now: Timestamp) -> Option<Vec<MessageId>> {
        if self.coverage.is_some() {
            return None;
        }
        let by_webhook = self.transport == Some(Transport::Webhook);
        let is_ahead = |watermark| elapsed(now, watermark) > CLOCK_MARGIN;
        let since = if !by_webhook {
            // A socket or poll skips nothing, so earlier messages need no check.
            let passed = self.stream_time().and_then(|time| time.checked_sub(CLOCK_MARGIN).ok());
            self.watermark.max(passed)
        } else if self.watermark.is_some_and(is_ahead) {
            // It came from a wrong clock. Only the list is known to be right.
            self.watermark = self.entries.iter().filter_map(RecentEvent::created_at).min();
            self.watermark
        } else {
            self.watermark
        };
        self.coverage = Some(Coverage {
            since,
            open_gap: by_webhook.then(|| OpenGap::suspected(GapReason::WebhookSilence)),
            ..Coverage::default()
        });
        self.silent_seconds = 0;
        let ids = self.entries.iter().filter_map(|it| it.message_id(None));
        Some(ids.collect())
    }

    pub fn coverage(&mut self) -> &mut Coverage {
        self.coverage.get_or_insert_default()
    }

    /// Returns the previous transport, if it differs.
    pub fn set_agent(&mut self, agent: &str, transport: Transport) -> Option<Transport> {
        self.agent = Some(agent.to_owned());
        self.transport.replace(transport).filter(|&before| before != transport)
    }

    pub fn set_window(&mut self, window: usize) {
        self.window = window;
    }

    pub fn contains(&self, event: Fingerprint) -> bool {
        self.entries.iter().any(|entry| entry.event == event)
    }

    /// Whether an event of this time may have been stored, and have left the list since.
    pub fn may_have_dropped(&self, created_at: Timestamp) -> bool {
        self.entries.len() >= MIN_KEPT && Some(created_at) <= self.watermark
    }

    /// The time that Relay's stream has reached. A few events with wild times do not move it.
    pub fn stream_time(&self) -> Option<Timestamp> {
        let newest = self.entries.iter().rev().filter_map(RecentEvent::created_at);
        newest.take(8).min()
    }

    pub fn remember(&mut self, entry: RecentEvent, now: Timestamp) {
        self.old_events_since.take_if(|since| elapsed(*since, now) > OLD_EVENTS_FOR);
        self.watermark = self.watermark.or(entry.created_at());
        self.entries.push_back(entry);
        let kept = self.window.saturating_mul(2).clamp(MIN_KEPT, MAX_KEPT);
        if let Some(surplus @ 1..) = self.entries.len().checked_sub(kept) {
            // Confirmations come in any order, so the watermark must pass each event that leaves.
            let left = self.entries.drain(..surplus);
            let newest = left.filter_map(|entry| entry.created_at()).max();
            // One wrong timestamp must not move the watermark far ahead.
            let settled = self.entries.iter().skip(kept / 2).take(4);
            let furthest = settled.filter_map(RecentEvent::created_at).min();
            self.watermark = self.watermark.max(newest.min(furthest));
        }
    }

    pub fn expect_old_events(&mut self, now: Timestamp) {
        self.old_events_since = Some(now);
    }

    pub fn expects_old_events(&self) -> bool {
        self.old_events_since.is_some()
    }
}

fn pack<S: Serializer>(entries: &VecDeque<RecentEvent>, serializer: S) -> Result<S::Ok, S::Error> {
    let numbers = |entry: &RecentEvent| [entry.event.0, entry.message.0, entry.created_ms];
    packed_numbers::serialize(entries.iter().map(numbers), serializer)
}

fn unpack<'de, D: Deserializer<'de>>(deserializer: D) -> Result<VecDeque<RecentEvent>, D::Error> {
    packed_numbers::deserialize(deserializer, |[event, message, created_ms]| RecentEvent {
        event: Fingerprint(event),
        message: Fingerprint(message),
        created_ms,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn second(number: u64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 + number as i64).unwrap()
    }

    fn after(numbers: impl IntoIterator<Item = u64>) -> AgentRecord {
        let mut record = AgentRecord::new("source");
        for number in numbers {
            let entry = RecentEvent {
                event: Fingerprint(number),
                message: Fingerprint(number),
                created_ms: second(number).as_millisecond() as u64,
            };
            record.remember(entry, second(number));
        }
        record
    }

    #[test]
    fn an_event_that_is_confirmed_out_of_turn_is_listed_or_may_have_been_dropped() {
        let swapped = [1].into_iter().chain((2..=65).rev());
        for last in 256..330 {
            let record = after(swapped.clone().chain(66..=last));
            for number in 1..=last {
                let listed = record.contains(Fingerprint(number));
                assert!(listed || record.may_have_dropped(second(number)));
            }
        }
    }

    #[test]
    fn a_list_that_has_never_been_full_has_dropped_nothing() {
        let record = after(5..10);
        assert!(!record.may_have_dropped(second(5)) && !record.may_have_dropped(second(1)));
    }

    #[test]
    fn a_wild_time_does_not_move_the_stream() {
        assert_eq!(after((1..=20).chain([9999])).stream_time(), Some(second(14)));
    }

    #[test]
    fn it_reads_back_as_it_was_saved() {
        let record = after(1..300);
        let saved = serde_json::to_string(&record).unwrap();
        assert_eq!(serde_json::from_str::<AgentRecord>(&saved).unwrap(), record);
    }
}
