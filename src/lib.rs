//! A bridge between Relay and a message broker. `docs/architecture.md` is the map.
//!
//! The library's public API is [`sim`], a simulated Relay for testing bots.

mod admin;
mod bridge;
mod broker;
mod cli;
mod config;
#[doc(hidden)]
pub mod internals;
mod model;
mod relay;
pub mod sim;
mod telemetry;
mod util;

#[doc(hidden)]
pub use self::cli::main;

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
