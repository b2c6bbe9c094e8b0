//! The admin HTTP server: probes, metrics and the status page.

mod page;
mod prometheus;
pub mod report;
mod server;

pub use self::server::serve;
