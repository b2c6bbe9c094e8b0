//! The one test binary.

mod contract;
mod sqlite;
pub mod support;
