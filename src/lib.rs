//! A bridge between Relay and a message broker. `docs/architecture.md` is the map.

pub mod admin;
mod backoff;
pub mod bridge;
pub mod broker;
pub mod cli;
pub mod command;
pub mod config;
pub mod dead_letter;
mod digest;
pub mod event;
pub mod inbound;
mod json;
mod lanes;
mod outbound;
pub mod problem;
pub mod relay;
pub mod roster;
pub mod sim;
pub mod source;
pub mod state;
mod term;

/// Call it before any connection. Several crates bring rustls, which panics on first use unless
/// one provider is chosen.
#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but builds in seconds"
)]
pub fn choose_tls_provider() {
    rustls::crypto::ring::default_provider()
        .install_default()
        .ok();
}

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
