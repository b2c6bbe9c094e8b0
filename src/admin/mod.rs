//! What an operator sees: health, metrics and the pages that show them.

pub mod health;
pub mod logging;
pub mod metrics;
pub mod traces;
