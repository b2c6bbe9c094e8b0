//! The ids of one agent's stored messages, which Relay's history is compared with.
//!
//! They are saved in numbered pages, so that a save costs about as much as what is new.

use std::collections::{BTreeSet, HashSet};

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::fingerprints::Fingerprint;
use super::packed_numbers;

/// New ids go to page 0, which is small because it may be saved for each of them.
const FIRST_PAGE: usize = 128;
const OTHER_PAGES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MessageId {
    message: Fingerprint,
    chat: u32,
    /// The Unix second of the message's event. The message itself is no later.
    second: u32,
}

impl MessageId {
    pub fn new(message: Fingerprint, chat: Option<&str>, time: Timestamp) -> Self {
        Self { message, chat: chat.map_or(0, chat_hash), second: second_of(time) }
    }
}

pub fn chat_hash(chat: &str) -> u32 {
    Fingerprint::of_message(chat).0 as u32
}

fn second_of(time: Timestamp) -> u32 {
    time.as_second().clamp(0, u32::MAX.into()) as u32
}

/// A page as it is saved.
#[derive(Serialize, Deserialize)]
pub struct IdPage {
    pub source: String,
    pub number: usize,
    #[serde(serialize_with = "pack", deserialize_with = "unpack")]
    ids: Vec<MessageId>,
}

/// A set, in no order. An id may be in it twice.
#[derive(Default)]
pub struct MessageIds {
    pages: Vec<Vec<MessageId>>,
    /// The page that takes what overflows page 0.
    open: usize,
    unsaved: BTreeSet<usize>,
}

impl MessageIds {
    pub fn load(&mut self, page: IdPage) {
        if self.pages.len() <= page.number {
            self.pages.resize_with(page.number + 1, Vec::new);
        }
        self.pages[page.number] = page.ids;
    }

    pub fn insert(&mut self, id: MessageId) {
        if self.pages.is_empty() {
            self.pages.push(Vec::new());
        }
        self.pages[0].push(id);
        self.unsaved.insert(0);
        if self.pages[0].len() >= FIRST_PAGE {
            let overflow = std::mem::take(&mut self.pages[0]);
            self.open = self.page_with_room();
            self.pages[self.open].extend(overflow);
            // The saved page 0 lists only stored messages, so it need not be emptied.
            self.unsaved.remove(&0);
            self.unsaved.insert(self.open);
        }
    }

    fn page_with_room(&mut self) -> usize {
        let mut numbers = (self.open..self.pages.len()).chain(0..self.open);
        let found = numbers.find(|&at| at > 0 && self.pages[at].len() + FIRST_PAGE <= OTHER_PAGES);
        found.unwrap_or_else(|| {
            self.pages.push(Vec::new());
            self.pages.len() - 1
        })
    }

    /// The changed pages, and apart from them page 0, which must be saved last: it may overwrite the
    /// only saved copy of ids that have moved to another page.
    pub fn take_unsaved(&mut self, source: &str) -> (Vec<IdPage>, Option<IdPage>) {
        let mut numbers = std::mem::take(&mut self.unsaved);
        let page = |number: usize| IdPage {
            source: source.to_owned(),
            ids: self.pages[number].clone(),
            number,
        };
        let first = numbers.take(&0).map(page);
        (numbers.into_iter().map(page).collect(), first)
    }

    /// Saves nothing: an old id in the broker does no harm until its page is used again.
    pub fn remove_before(&mut self, time: Timestamp) {
        let first = second_of(time);
        for page in &mut self.pages {
            page.retain(|id| id.second >= first);
            if page.is_empty() {
                *page = Vec::new();
            }
        }
    }

    pub fn len(&self) -> usize {
        self.pages.iter().map(Vec::len).sum()
    }

    /// The earliest time from which there are no more than `count` ids, if there are more in all.
    pub fn start_of_newest(&self, count: usize) -> Option<Timestamp> {
        let last_dropped = self.len().checked_sub(count + 1)?;
        let mut seconds: Vec<u32> = self.ids().map(|id| id.second).collect();
        let (_, second, _) = seconds.select_nth_unstable(last_dropped);
        Timestamp::from_second(i64::from(*second) + 1).ok()
    }

    /// A copy for looking things up. Chats count as active from `active_since` on.
    pub fn snapshot(&self, active_since: Timestamp) -> IdSnapshot {
        let mut messages: Vec<u64> = self.ids().map(|id| id.message.0).collect();
        messages.sort_unstable();
        let first = second_of(active_since);
        let active = self.ids().filter(|id| id.second >= first);
        IdSnapshot { messages, active_chats: active.map(|id| id.chat).collect() }
    }

    fn ids(&self) -> impl Iterator<Item = &MessageId> {
        self.pages.iter().flatten()
    }
}

pub struct IdSnapshot {
    /// Sorted.
    messages: Vec<u64>,
    active_chats: HashSet<u32>,
}

impl IdSnapshot {
    pub fn contains(&self, message_id: &str) -> bool {
        let Fingerprint(fingerprint) = Fingerprint::of_message(message_id);
        self.messages.binary_search(&fingerprint).is_ok()
    }

    pub fn is_active(&self, chat: &str) -> bool {
        self.active_chats.contains(&chat_hash(chat))
    }
}

fn pack<S: Serializer>(ids: &[MessageId], serializer: S) -> Result<S::Ok, S::Error> {
    let numbers = |id: &MessageId| [id.message.0, u64::from(id.chat) << 32 | u64::from(id.second)];
    packed_numbers::serialize(ids.iter().map(numbers), serializer)
}

fn unpack<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<MessageId>, D::Error> {
    packed_numbers::deserialize(deserializer, |[message, rest]| MessageId {
        message: Fingerprint(message),
        chat: (rest >> 32) as u32,
        second: rest as u32,
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;

    fn at(second: usize) -> Timestamp {
        Timestamp::from_second(second as i64).unwrap()
    }

    fn id(number: usize) -> MessageId {
        let message = Fingerprint::of_message(&number.to_string());
        MessageId::new(message, Some("chat"), at(number))
    }

    fn load(broker: &HashMap<usize, String>) -> MessageIds {
        let mut ids = MessageIds::default();
        broker.values().for_each(|page| ids.load(serde_json::from_str(page).unwrap()));
        ids
    }

    #[test]
    fn one_wild_time_does_not_move_the_start_of_the_newest() {
        let mut ids = MessageIds::default();
        ((1..=10).chain([9_999_999])).for_each(|number| ids.insert(id(number)));
        assert_eq!(ids.start_of_newest(4), Some(at(8)));
        assert_eq!(ids.start_of_newest(11), None);
    }

    #[test]
    fn the_pages_of_removed_ids_are_used_again() {
        let mut ids = MessageIds::default();
        for number in 0..100_000 {
            ids.insert(id(number));
            if number % 1000 == 0 {
                ids.remove_before(at(number.saturating_sub(2000)));
            }
        }
        assert!(ids.pages.len() < 7, "{} pages", ids.pages.len());
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

        /// Each step adds ids, removes old ones, and then saves or crashes part of the way through.
        #[test]
        fn a_saved_id_outlasts_any_crash_until_it_is_removed(
            steps in proptest::collection::vec((0..700_usize, 0..400_usize, proptest::option::of(0..3_usize)), 1..20),
        ) {
            let (mut ids, mut broker) = (MessageIds::default(), HashMap::new());
            let (mut next, mut since, mut saved) = (0, 0, Vec::new());
            for (added, removed, crash_after) in steps {
                let new = next..next + added;
                new.clone().for_each(|number| ids.insert(id(number)));
                (next, since) = (new.end, new.start.min(since + removed));
                ids.remove_before(at(since));
                let (others, first) = ids.take_unsaved("source");
                for page in others.into_iter().chain(first).take(crash_after.unwrap_or(usize::MAX)) {
                    broker.insert(page.number, serde_json::to_string(&page).unwrap());
                }
                match crash_after {
                    Some(_) => ids = load(&broker),
                    None => saved.extend(new),
                }
                let found = load(&broker).snapshot(at(0));
                saved.retain(|&number| number >= since);
                prop_assert!(saved.iter().all(|number| found.contains(&number.to_string())));
                prop_assert!(!found.contains(&next.to_string()));
            }
        }
    }
}
