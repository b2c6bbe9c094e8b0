//! Logs, metrics, traces and health.

pub mod health;
pub mod logging;
pub mod metrics;
pub mod stderr;
pub mod traces;
