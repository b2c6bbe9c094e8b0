//! One agent's newest stored events. It is saved in the broker, and answers two questions.
//!
//! *Is this a replay?* Relay holds back at most one window of unacknowledged events, so what it
//! replays is among the newest, unless it has lost acknowledgements: then it is before the watermark.
//!
//! *What did a gap take?* Every message before the watermark is stored, and of the later ones,
//! those that are listed here.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::seen::Fingerprint;
use crate::config::Transport;
use crate::event::Event;

const LEAST_KEPT: usize = 256;
pub const MOST_KEPT: usize = 4096;

/// Relay retries a webhook for at least this long, on every generation.
const SHORTEST_RETRIES: Duration = Duration::from_secs(8 * 60);

/// How long events from further back are expected, once they may come.
const OLD_EVENTS_FOR: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub event: Fingerprint,
    /// Zero unless the event is `message.received`.
    pub message: Fingerprint,
    /// Relay's time for the event in Unix milliseconds, or zero.
    created_ms: u64,
}

impl Entry {
    pub fn of(event: &Event) -> Self {
        let created_ms = event.time().map(Timestamp::as_millisecond);
        Self {
            event: Fingerprint::of(&event.source, &event.id),
            message: event
                .message_id
                .as_deref()
                .map_or(Fingerprint(0), Fingerprint::of_message),
            created_ms: created_ms.and_then(|ms| ms.try_into().ok()).unwrap_or(0),
        }
    }

    pub fn created_at(&self) -> Option<Timestamp> {
        let ms = self.created_ms.try_into().ok().filter(|&ms| ms != 0)?;
        Timestamp::from_millisecond(ms).ok()
    }
}

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recent {
    pub source: String,
    /// The agent's configured name and transport, when it last had a leader.
    pub agent: Option<String>,
    pub transport: Option<Transport>,
    /// Relay has told the agent only its handle, so its events name another source.
    #[serde(default)]
    pub by_handle: bool,
    /// `None`: nothing is known to be stored.
    pub watermark: Option<Timestamp>,
    heard_at: Option<Timestamp>,
    /// The longest silence that no look at history has covered yet.
    silent_seconds: u64,
    old_events_since: Option<Timestamp>,
    window: usize,
    /// Oldest first.
    #[serde(serialize_with = "pack", deserialize_with = "unpack")]
    entries: VecDeque<Entry>,
}

impl Recent {
    pub fn new(source: &str) -> Self {
        Self {
            source: source.to_owned(),
            ..Self::default()
        }
    }

    /// Returns whether the transport has changed.
    pub fn begin(&mut self, agent: &str, transport: Transport, now: Timestamp) -> bool {
        self.agent = Some(agent.to_owned());
        if transport == Transport::Webhook {
            // Nothing is owed for the time before the first webhook could come.
            self.watermark.get_or_insert(now);
            self.heard_at.get_or_insert(now);
        } else {
            self.silent_seconds = 0;
        }
        (self.transport.replace(transport)).is_some_and(|before| before != transport)
    }

    pub fn fit_window(&mut self, window: usize) {
        self.window = window;
    }

    pub fn contains(&self, event: Fingerprint) -> bool {
        self.entries.iter().any(|entry| entry.event == event)
    }

    pub fn remember(&mut self, entry: Entry, now: Timestamp) {
        self.silence(now);
        self.heard_at = self.heard_at.max(Some(now));
        self.old_events_since
            .take_if(|since| elapsed(*since, now) > OLD_EVENTS_FOR);
        self.watermark = self.watermark.or(entry.created_at());
        self.entries.push_back(entry);
        if self.awaits_history() {
            // Until history is read, the watermark stands, and so do the entries just after it.
            if self.entries.len() > MOST_KEPT {
                self.entries.remove(MOST_KEPT / 2);
            }
            return;
        }
        let kept = self.window.saturating_mul(2).clamp(LEAST_KEPT, MOST_KEPT);
        if let Some(surplus @ 1..) = self.entries.len().checked_sub(kept) {
            // Confirmations come in any order, so the watermark must pass each event that leaves.
            let left = self.entries.drain(..surplus);
            let newest = left.filter_map(|entry| entry.created_at()).max();
            let past = newest.and_then(|at| at.checked_add(Duration::from_millis(1)).ok());
            // One event with a wild time must not carry the watermark off.
            let settled = self.entries.iter().skip(kept / 2).take(4);
            let furthest = settled.filter_map(Entry::created_at).min();
            self.watermark = self.watermark.max(past.min(furthest));
        }
    }

    /// The longest silence that may have cost events, or zero.
    pub fn silence(&mut self, now: Timestamp) -> Duration {
        let silent = self
            .heard_at
            .map_or(Duration::ZERO, |then| elapsed(then, now));
        // With a socket or poll at work, silence means nothing.
        if self.transport == Some(Transport::Webhook) && silent > SHORTEST_RETRIES {
            self.silent_seconds = self.silent_seconds.max(silent.as_secs());
        }
        Duration::from_secs(self.silent_seconds)
    }

    pub fn awaits_history(&self) -> bool {
        self.silent_seconds > 0
    }

    /// Relay's retries have outlasted the silence. If it still goes on, it will be noted again.
    pub fn forgive_silence(&mut self) {
        self.silent_seconds = 0;
    }

    /// History has been read: every message before `until` is stored.
    pub fn cover(&mut self, until: Timestamp) {
        self.watermark = self.watermark.max(Some(until));
        self.heard_at = self.heard_at.max(Some(until));
        self.forgive_silence();
    }

    pub fn messages(&self) -> HashSet<Fingerprint> {
        self.entries.iter().map(|entry| entry.message).collect()
    }

    pub fn expect_old_events(&mut self, now: Timestamp) {
        self.old_events_since = Some(now);
    }

    pub fn expects_old_events(&self) -> bool {
        self.old_events_since.is_some()
    }
}

fn elapsed(then: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(then).try_into().unwrap_or_default()
}

fn pack<S: Serializer>(entries: &VecDeque<Entry>, serializer: S) -> Result<S::Ok, S::Error> {
    let words = entries
        .iter()
        .flat_map(|entry| [entry.event.0, entry.message.0, entry.created_ms]);
    let bytes: Vec<u8> = words.flat_map(u64::to_be_bytes).collect();
    serializer.serialize_str(&STANDARD.encode(bytes))
}

fn unpack<'de, D: Deserializer<'de>>(deserializer: D) -> Result<VecDeque<Entry>, D::Error> {
    let bytes = STANDARD.decode(String::deserialize(deserializer)?);
    let bytes = bytes.map_err(de::Error::custom)?;
    let entries = bytes
        .as_chunks::<8>()
        .0
        .as_chunks::<3>()
        .0
        .iter()
        .map(|words| {
            let [event, message, created_ms] = words.map(u64::from_be_bytes);
            Entry {
                event: Fingerprint(event),
                message: Fingerprint(message),
                created_ms,
            }
        });
    Ok(entries.collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn second(number: u64) -> Timestamp {
        Timestamp::from_second(1_800_000_000 + number as i64).unwrap()
    }

    fn entry(number: u64) -> Entry {
        Entry {
            event: Fingerprint(number),
            message: Fingerprint(number),
            created_ms: second(number).as_millisecond() as u64,
        }
    }

    fn after(transport: Transport, numbers: impl IntoIterator<Item = u64>) -> Recent {
        let mut recent = Recent::new("source");
        recent.begin("agent", transport, second(1));
        numbers
            .into_iter()
            .for_each(|number| recent.remember(entry(number), second(number)));
        recent
    }

    #[test]
    fn a_burst_after_a_silence_does_not_move_the_watermark_over_it() {
        let mut recent = after(Transport::Webhook, (1..=10).chain(5_000..15_000));
        assert_eq!(recent.watermark, Some(second(1)));
        assert_eq!(recent.silence(second(15_000)), Duration::from_secs(4_990));
        assert!(recent.contains(Fingerprint(10)) && recent.contains(Fingerprint(14_999)));
    }

    #[test]
    fn an_event_that_is_confirmed_out_of_turn_does_not_count_as_missed() {
        let swapped = [1].into_iter().chain((2..=65).rev());
        for last in 256..330 {
            let recent = after(Transport::Websocket, swapped.clone().chain(66..=last));
            for number in 1..=last {
                let listed = recent.contains(Fingerprint(number));
                assert!(listed || Some(second(number)) < recent.watermark);
            }
        }
    }

    #[test]
    fn a_quiet_socket_is_no_silence() {
        assert!(
            after(Transport::Websocket, [1, 90_000])
                .silence(second(900_000))
                .is_zero()
        );
    }

    #[test]
    fn it_reads_back_as_it_was_saved() {
        let recent = after(Transport::Webhook, 1..300);
        let saved = serde_json::to_string(&recent).unwrap();
        assert_eq!(serde_json::from_str::<Recent>(&saved).unwrap(), recent);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// The last window is confirmed in any order and with any holes, as a crash leaves it.
        #[test]
        fn a_gap_finds_exactly_the_messages_that_were_not_stored(
            whole in 1..600_u64,
            last in proptest::sample::subsequence(Vec::from_iter(1..=100_u64), 0..100).prop_shuffle(),
        ) {
            let stored: Vec<u64> = (1..=whole).chain(last.iter().map(|n| whole + n)).collect();
            let recent = after(Transport::Poll, stored.clone());
            let listed = recent.messages();
            for number in 1..=whole + 100 {
                let missed = Some(second(number)) >= recent.watermark && !listed.contains(&Fingerprint(number));
                prop_assert_eq!(missed, !stored.contains(&number));
            }
        }
    }
}
