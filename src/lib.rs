//! A bridge between Relay and a message broker. `docs/architecture.md` is the map.

pub mod admin;
pub mod bridge;
pub mod broker;
mod cli;
pub mod config;
pub mod model;
pub mod relay;
pub mod sim;
pub mod telemetry;
pub mod util;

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
