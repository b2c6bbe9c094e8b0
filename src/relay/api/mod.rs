//! One small adapter per version of Relay's API, and the probe that picks one.

mod adapter;
mod body;
mod key;
mod probe;
mod version_after;
mod version_current;
mod version_cursor;

pub use self::adapter::{Api, Rate, Rates, WriteRoute};
pub use self::key::IdempotencyKey;
pub use self::probe::probe;
