//! Ids and timestamps as Relay writes them.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;

use super::options::Generation;
use crate::util::clock;

const CROCKFORD: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";

/// A new id: a UUID on `current`, and `prefix` with a ULID on the older versions.
pub fn new_id(generation: Generation, prefix: &str) -> Arc<str> {
    let mut random = [0; 10];
    fastrand::fill(&mut random);
    let millis = Millis::now().0.unsigned_abs();
    let id = uuid::Builder::from_unix_timestamp_millis(millis, &random).into_uuid();
    if generation == Generation::Current {
        return id.to_string().into();
    }
    let digit = |place: u32| char::from(CROCKFORD[(id.as_u128() >> (5 * place)) as usize & 31]);
    let digits: String = (0..26).rev().map(digit).collect();
    format!("{prefix}_{digits}").into()
}

pub fn is_message_ulid(id: &str) -> bool {
    id.strip_prefix("msg_")
        .is_some_and(|ulid| ulid.len() == 26 && ulid.bytes().all(|byte| CROCKFORD.contains(&byte)))
}

pub fn trace_id() -> String {
    format!("{:032x}", fastrand::u128(1..))
}

/// The time on tokio's clock, which a test may pause.
pub fn instant_now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// Unix time, shown as RFC 3339 with exactly three decimals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Millis(pub i64);

impl Millis {
    pub fn now() -> Self {
        Self(clock::now().as_millisecond())
    }

    pub fn timestamp(self) -> Timestamp {
        Timestamp::from_millisecond(self.0).unwrap_or(Timestamp::MAX)
    }
}

impl fmt::Display for Millis {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:.3}", self.timestamp())
    }
}

impl serde::Serialize for Millis {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
