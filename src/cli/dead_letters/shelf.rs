//! From the broker's messages to letters: pieces joined, and repeats counted once.

use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::Bytes;

use super::letter::{Letter, State};
use super::selection::Selection;
use crate::broker::{Browser, DeliveryTag, Message, Session};
use crate::cli::{Failure, Outcome, connect};
use crate::dead_letter::{DeadLetter, Piece};
use crate::digest::digest;

const REMOVED_AT_ONCE: usize = 500;

/// Stands for a letter's id, in less memory.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Name(u128);

impl Name {
    pub fn of(id: &str) -> Self {
        Self(digest(&[id.as_bytes()]))
    }
}

/// Keeps no body but those of letters whose pieces are still coming.
pub struct Shelf {
    session: Session,
    browser: Box<dyn Browser>,
    at_end: bool,
    /// By id and number of pieces: a second writing may have met another size limit.
    unfinished: BTreeMap<(String, usize), Pieces>,
    returned: HashSet<Name>,
    /// Further messages of letters that were already returned.
    repeats: HashMap<Name, Vec<DeliveryTag>>,
}

struct Pieces {
    cover: DeadLetter,
    bodies: BTreeMap<usize, Bytes>,
    tags: Vec<DeliveryTag>,
}

impl Pieces {
    fn join(self, state: State) -> Letter {
        let bodies: Vec<Bytes> = self.bodies.into_values().collect();
        Letter {
            id: self.cover.id.clone(),
            state,
            cover: Some(self.cover),
            body: bodies.concat().into(),
            tags: self.tags,
        }
    }
}

impl Shelf {
    pub async fn open(session: &Session) -> Result<Self, Failure> {
        // Under no deadline of the session's: this may read every letter, or wait for its turn.
        let browser = session.broker().browse_dead_letters().await;
        Ok(Self {
            session: session.clone(),
            browser: browser.map_err(|error| connect::failure(&error))?,
            at_end: false,
            unfinished: BTreeMap::new(),
            returned: HashSet::new(),
            repeats: HashMap::new(),
        })
    }

    pub async fn next_of(&mut self, selection: &Selection) -> Result<Option<Letter>, Failure> {
        loop {
            match self.next().await? {
                Some(letter) if !selection.takes(&letter) => {}
                next => return Ok(next),
            }
        }
    }

    /// Oldest first, and the incomplete ones last.
    pub async fn next(&mut self) -> Result<Option<Letter>, Failure> {
        loop {
            let letter = if self.at_end {
                let Some((_, pieces)) = self.unfinished.pop_first() else {
                    return Ok(None);
                };
                Some(pieces.join(State::Incomplete))
            } else {
                let next = self.session.call(self.browser.next()).await;
                let next = next.map_err(|error| connect::failure(&error))?;
                self.at_end = next.is_none();
                next.and_then(|(tag, stored)| self.add(tag, stored.message))
            };
            let Some(letter) = letter else { continue };
            let name = Name::of(&letter.id);
            if self.returned.insert(name) {
                return Ok(Some(letter));
            }
            self.repeats.entry(name).or_default().extend(letter.tags);
        }
    }

    /// Returns the letter that `message` completes.
    fn add(&mut self, tag: DeliveryTag, message: Message) -> Option<Letter> {
        let piece = Piece::read(&message).filter(|piece| (1..=piece.of).contains(&piece.number));
        let Some(Piece { letter, number, of }) = piece else {
            let id = message.id.unwrap_or_default();
            return Some(Letter {
                id: format!("{:032x}", digest(&[id.as_bytes(), &message.body])),
                state: State::Unreadable,
                cover: None,
                body: message.body,
                tags: vec![tag],
            });
        };
        let key = (letter.id.clone(), of);
        let mut pieces = self.unfinished.remove(&key).unwrap_or(Pieces {
            cover: letter,
            bodies: BTreeMap::new(),
            tags: Vec::new(),
        });
        pieces.bodies.insert(number, message.body);
        pieces.tags.push(tag);
        if pieces.bodies.len() == of {
            return Some(pieces.join(State::Whole));
        }
        self.unfinished.insert(key, pieces);
        None
    }

    /// Removes letters with their repeats, which are all known only once `next` has ended.
    pub async fn remove(mut self, letters: Vec<(Name, Vec<DeliveryTag>)>) -> Outcome {
        let mut all = Vec::new();
        for (name, tags) in letters {
            all.extend(self.repeats.remove(&name).into_iter().flatten().chain(tags));
        }
        for tags in all.chunks(REMOVED_AT_ONCE) {
            let removed = self.session.call(self.browser.remove(tags)).await;
            removed.map_err(|error| connect::failure(&error))?;
        }
        Ok(())
    }
}
