//! The one test binary.

mod contract;
mod sim;
mod sqlite;
pub mod support;
