//! The admin HTTP server: probes, metrics and the status page.

mod exposition;
mod page;
pub mod report;
mod server;

pub use self::server::serve;
