//! What makes a delivery the same command as an earlier one.

use std::collections::{HashMap, VecDeque};

use parking_lot::Mutex;

use crate::broker::{Delivery, Position};
use crate::digest::digest;

/// The same on every redelivery of a command, and different for two commands with equal bodies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity(u128);

impl Identity {
    /// Names the command's result and dead letter.
    pub fn id(self) -> String {
        format!("{:032x}", self.0)
    }

    /// The idempotency key of a command that brings none.
    pub fn key(self) -> String {
        format!("rb-{:032x}", self.0)
    }
}

/// A command's place in a broker's log. The time tells it from one in a log that was made anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub position: Position,
    pub unix_ms: i64,
}

impl Place {
    pub fn of(delivery: &Delivery) -> Option<Self> {
        Some(Self {
            position: delivery.stored.position?,
            unix_ms: delivery.stored.time.map_or(0, |time| time.as_millisecond()),
        })
    }

    pub fn write(self) -> String {
        format!(
            "{}:{}:{}",
            self.position.partition, self.position.offset, self.unix_ms
        )
    }

    pub fn read(text: &str) -> Option<Self> {
        let mut fields = text.split(':');
        let position = Position {
            partition: fields.next()?.parse().ok()?,
            offset: fields.next()?.parse().ok()?,
        };
        let unix_ms = fields.next()?.parse().ok()?;
        Some(Self { position, unix_ms })
    }
}

/// Identifies deliveries. It lasts as long as the process, because a command with neither a place
/// nor an id gets a random identity, which must outlive a lost connection to the broker.
#[derive(Default)]
pub struct Identities(Mutex<Random>);

#[derive(Default)]
struct Random {
    /// Given out in this term, and not yet confirmed as acknowledged.
    open: HashMap<Identity, Given>,
    given: u64,
    /// Left by earlier terms without a result, oldest first. Each will be delivered again.
    unfinished: VecDeque<(u128, Identity)>,
    /// Left with a result, by the body's digest. Only those whose acknowledgement was lost will be.
    in_doubt: HashMap<u128, Vec<Identity>>,
}

struct Given {
    order: u64,
    /// The body's digest.
    body: u128,
    finished: bool,
}

impl Identities {
    pub fn of(&self, delivery: &Delivery) -> Identity {
        let message = &delivery.stored.message;
        let name = Place::of(delivery).map(Place::write);
        match name
            .as_ref()
            .or(message.id.as_ref().filter(|id| !id.is_empty()))
        {
            Some(name) => Identity(digest(&[name.as_bytes(), &message.body])),
            None => self
                .0
                .lock()
                .give(digest(&[&message.body]), delivery.redelivered),
        }
    }

    pub fn is_random(&self, identity: Identity) -> bool {
        self.0.lock().open.contains_key(&identity)
    }

    /// Another leader may have finished what was left open. Given to a new, equal command, such
    /// an identity would make Relay take it for a repeat.
    pub fn forget_all(&self) {
        *self.0.lock() = Random::default();
    }

    /// The command has a result, and its acknowledgement is on the way.
    pub fn finish(&self, identity: Identity) {
        if let Some(given) = self.0.lock().open.get_mut(&identity) {
            given.finished = true;
        }
    }

    /// The broker has confirmed that it will not deliver these again.
    pub fn forget(&self, finished: &[Identity]) {
        let mut random = self.0.lock();
        for identity in finished {
            random.open.remove(identity);
        }
    }

    /// What the last term left open is about to be redelivered, in its old order.
    pub fn begin_term(&self) {
        let mut random = self.0.lock();
        let mut open: Vec<_> = random.open.drain().collect();
        open.sort_by_key(|(_, given)| given.order);
        for (identity, Given { body, finished, .. }) in open.into_iter().rev() {
            match finished {
                true => random.in_doubt.entry(body).or_default().push(identity),
                false => random.unfinished.push_front((body, identity)),
            }
        }
    }
}

impl Random {
    fn give(&mut self, body: u128, redelivered: bool) -> Identity {
        if !redelivered {
            // Redeliveries come first. What is left was finished, and its identity would make
            // Relay take a new, equal command for a repeat.
            (self.unfinished, self.in_doubt) = Default::default();
        }
        let fresh = || (Identity(uuid::Uuid::new_v4().as_u128()), false);
        let (identity, finished) = self.inherit(body).unwrap_or_else(fresh);
        self.given += 1;
        let order = self.given;
        self.open.insert(
            identity,
            Given {
                order,
                body,
                finished,
            },
        );
        identity
    }

    /// Equal commands may swap identities. So the oldest unfinished one goes first: a finished
    /// one's identity sends nothing, and there may be no second delivery to make up for that.
    fn inherit(&mut self, body: u128) -> Option<(Identity, bool)> {
        let is_equal = |(other, _): &(u128, Identity)| *other == body;
        if !self.unfinished.front().is_some_and(is_equal)
            && let Some(identity) = self.in_doubt.get_mut(&body).and_then(Vec::pop)
        {
            return Some((identity, true));
        }
        let at = self.unfinished.iter().position(is_equal)?;
        (self.unfinished.remove(at)).map(|(_, identity)| (identity, false))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::broker::{DeliveryTag, Stored};

    fn delivery(redelivered: bool, change: impl FnOnce(&mut Stored)) -> Delivery {
        let mut stored = Stored::default();
        stored.message.body = "equal".into();
        change(&mut stored);
        Delivery {
            stored,
            tag: DeliveryTag(0),
            redelivered,
        }
    }

    #[test]
    fn the_place_decides_and_a_record_key_does_not() {
        let at = |offset, key: &str| {
            Identities::default().of(&delivery(false, |stored| {
                stored.position = Some(Position {
                    partition: 0,
                    offset,
                });
                stored.message.id = Some(key.into());
            }))
        };
        assert_eq!(at(1, "a"), at(1, "b"));
        assert_ne!(at(1, "a"), at(2, "a"));
    }

    #[test]
    fn equal_nameless_commands_differ_and_keep_their_identities_through_a_reconnect() {
        let identities = Identities::default();
        let next = |redelivered| identities.of(&delivery(redelivered, |_| {}));
        let [finished, first, second] = [false; 3].map(next);
        assert_ne!(first, second);
        identities.forget(&[finished]);
        identities.begin_term();
        assert_eq!(next(true), first);
        identities.begin_term();
        assert_eq!([true; 2].map(next), [first, second]);
        assert!(![finished, first, second].contains(&next(true)));
    }

    #[test]
    fn an_unsent_command_keeps_its_identity_and_place_whichever_acknowledgements_arrived() {
        for redelivered in [&["b", "a"][..], &["a", "b", "a"]] {
            let identities = Identities::default();
            let next = |body: &'static str, again| {
                identities.of(&delivery(again, |stored| stored.message.body = body.into()))
            };
            let given = ["a", "b", "a"].map(|body| next(body, false));
            identities.finish(given[0]);
            identities.begin_term();
            let again: Vec<_> = redelivered.iter().map(|body| next(body, true)).collect();
            assert_eq!(again, given[given.len() - again.len()..]);
        }
    }

    #[test]
    fn a_new_command_never_inherits_an_identity() {
        let identities = Identities::default();
        let old = identities.of(&delivery(false, |_| {}));
        identities.begin_term();
        assert_ne!(identities.of(&delivery(false, |_| {})), old);
        assert_ne!(identities.of(&delivery(true, |_| {})), old);
    }
}
