//! Commands, through the real binary: from a bot's publish to Relay, and back as a result.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod actions;
mod agents;
mod broken_brokers;
mod lanes;
mod refusals;
mod restarts;
mod results;
mod rig;
mod volume;
