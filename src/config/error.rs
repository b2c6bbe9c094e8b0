//! What is wrong with a configuration. No value is ever quoted: a secret may sit under any key.

use std::fmt;

use crate::telemetry::logging::OneLine;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistake {
    /// Empty for a file that cannot be parsed.
    pub key: String,
    /// A flag, a variable or `file:line`; `None` for a key that is not set.
    pub origin: Option<String>,
    pub message: String,
}

impl Mistake {
    pub(super) fn new(key: &str, origin: Option<&str>, message: &str) -> Self {
        Self { key: key.to_owned(), origin: origin.map(str::to_owned), message: message.to_owned() }
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match (self.key.as_str(), &self.origin) {
            (key, None) => key.to_owned(),
            ("", Some(origin)) => origin.clone(),
            (key, Some(origin)) => format!("{key} ({origin})"),
        };
        write!(f, "{}: {}", OneLine(&place), OneLine(&self.message))
    }
}

/// Every mistake at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError(pub Vec<Mistake>);

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.len() {
            1 => write!(f, "the configuration has a mistake")?,
            count => write!(f, "the configuration has {count} mistakes")?,
        }
        self.0.iter().try_for_each(|mistake| write!(f, "\n  {mistake}"))
    }
}

impl From<Mistake> for ConfigError {
    fn from(mistake: Mistake) -> Self {
        Self(vec![mistake])
    }
}

impl std::error::Error for ConfigError {}
