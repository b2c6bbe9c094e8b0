//! Reads dead letters from the broker: joins their pieces, and skips duplicates.

use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::Bytes;

use super::letter::{FoundLetter, Integrity};
use crate::broker::{Browser, DeliveryTag, Result, Session};
use crate::model::dead_letter::{DeadLetter, Piece};
use crate::model::destination::Destination;
use crate::model::message::Message;
use crate::util::digest::digest;

const REMOVAL_BATCH: usize = 500;

/// Stands for a letter's id, in less memory.
type IdDigest = u128;

/// Holds bodies in memory only for letters that still lack pieces.
pub struct DeadLetterReader {
    session: Session,
    browser: Box<dyn Browser>,
    at_end: bool,
    /// Keyed by id and piece count: a letter that was written twice may be split differently.
    partial: BTreeMap<(String, usize), PartialLetter>,
    returned: HashSet<IdDigest>,
    /// Later copies of letters that were already returned.
    duplicates: HashMap<IdDigest, Vec<DeliveryTag>>,
    to_remove: Vec<(IdDigest, Vec<DeliveryTag>)>,
}

struct PartialLetter {
    metadata: DeadLetter,
    bodies: BTreeMap<usize, Bytes>,
    tags: Vec<DeliveryTag>,
}

impl PartialLetter {
    fn join(self, integrity: Integrity) -> FoundLetter {
        let bodies: Vec<Bytes> = self.bodies.into_values().collect();
        FoundLetter {
            id: self.metadata.id.clone(),
            integrity,
            metadata: Some(self.metadata),
            body: bodies.concat().into(),
            tags: self.tags,
        }
    }
}

impl DeadLetterReader {
    pub async fn open(session: &Session, destination: &Destination) -> Result<Self> {
        // Not under the session's timeout: this may read every letter, or wait for another reader.
        let browser = session.dead_letters().browse_dead_letters(destination).await?;
        Ok(Self {
            session: session.clone(),
            browser,
            at_end: false,
            partial: BTreeMap::new(),
            returned: HashSet::new(),
            duplicates: HashMap::new(),
            to_remove: Vec::new(),
        })
    }

    /// Oldest first, and the incomplete ones last.
    pub async fn next(&mut self) -> Result<Option<FoundLetter>> {
        loop {
            let letter = if self.at_end {
                let Some((_, pieces)) = self.partial.pop_first() else {
                    return Ok(None);
                };
                Some(pieces.join(Integrity::Incomplete))
            } else {
                let next = self.session.call(self.browser.next()).await?;
                self.at_end = next.is_none();
                next.and_then(|(tag, stored)| self.add(tag, stored.message))
            };
            let Some(letter) = letter else { continue };
            let id = id_digest(&letter.id);
            if self.returned.insert(id) {
                return Ok(Some(letter));
            }
            self.duplicates.entry(id).or_default().extend(letter.tags);
        }
    }

    /// Takes one piece, and returns its letter if that is now complete.
    fn add(&mut self, tag: DeliveryTag, message: Message) -> Option<FoundLetter> {
        let piece = Piece::read(&message).filter(|piece| (1..=piece.of).contains(&piece.number));
        let Some(Piece { letter, number, of }) = piece else {
            let id = message.id.unwrap_or_default();
            return Some(FoundLetter {
                id: format!("{:032x}", digest(&[id.as_bytes(), &message.body])),
                integrity: Integrity::Unreadable,
                metadata: None,
                body: message.body,
                tags: vec![tag],
            });
        };
        let key = (letter.id.clone(), of);
        let mut pieces = self.partial.remove(&key).unwrap_or(PartialLetter {
            metadata: letter,
            bodies: BTreeMap::new(),
            tags: Vec::new(),
        });
        pieces.bodies.insert(number, message.body);
        pieces.tags.push(tag);
        if pieces.bodies.len() == of {
            return Some(pieces.join(Integrity::Whole));
        }
        self.partial.insert(key, pieces);
        None
    }

    pub fn mark_for_removal(&mut self, letter: FoundLetter) {
        self.to_remove.push((id_digest(&letter.id), letter.tags));
    }

    /// Removes the marked letters with their duplicates. Call it once `next` has returned `None`,
    /// because only then are all duplicates known.
    pub async fn remove_marked(mut self) -> Result<()> {
        let mut all = Vec::new();
        for (id, tags) in self.to_remove {
            all.extend(self.duplicates.remove(&id).unwrap_or_default());
            all.extend(tags);
        }
        for tags in all.chunks(REMOVAL_BATCH) {
            self.session.call(self.browser.remove(tags)).await?;
        }
        Ok(())
    }
}

fn id_digest(id: &str) -> IdDigest {
    digest(&[id.as_bytes()])
}
