//! An in-memory broker for testing the bridge. No configuration selects it.
//!
//! Each [`MemoryClient`] reaches its [`MemoryBroker`] over a [`SimulatedLink`] of its own, on which
//! a test delays, refuses and loses writes. All waits use tokio's timers and all random choices
//! follow `fastrand::seed`, so a run under a paused clock is fast and can be repeated.

mod adapter;
mod blobs;
mod client;
mod flavor;
mod link;
mod session;
mod state;
mod topic;

pub use self::client::{MemoryBroker, MemoryClient};
pub use self::flavor::Flavor;
pub use self::link::{LinkCounts, SimulatedLink, WriteFault, WriteKind};
