//! One small adapter per version of Relay's API, and the probe that picks one.

mod adapter;
mod after;
mod body;
mod current;
mod cursor;
mod key;
mod probe;

pub use self::adapter::{Api, Rate, Rates, WriteRoute};
pub use self::key::IdempotencyKey;
pub use self::probe::probe;
