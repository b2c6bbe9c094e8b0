//! What an operator sees: health, metrics and the pages that show them.

mod exposition;
pub mod health;
pub mod logging;
pub mod metrics;
mod page;
pub mod report;
mod server;
pub mod stderr;
pub mod traces;

pub use self::server::serve;
