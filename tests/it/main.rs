//! The one test binary.

pub mod support;
mod contract;
mod sqlite;
