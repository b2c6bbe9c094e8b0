//! The contract in `src/broker`, clause by clause, on every broker.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod consuming;
mod dead_letters;
mod leading;
mod publishing;
mod reading;
pub mod rig;
mod sessions;
