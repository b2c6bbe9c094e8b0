//! A failure in the words an operator needs.

use std::error::Error;
use std::fmt;

use serde::{Deserialize, Serialize};

/// What is wrong, and what to do about it. Holds no secret and no message body.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub cause: String,
    pub fix: String,
}

impl Problem {
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: fix.into() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. {}", self.cause, self.fix)
    }
}

impl Error for Problem {}

/// An error with its sources on one line: libraries keep the useful part at the bottom.
pub fn describe(error: impl Error + Send + Sync + 'static) -> String {
    format!("{:#}", anyhow::Error::new(error))
}
