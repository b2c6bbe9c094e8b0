//! The one test binary.

pub mod support;
