//! Parses the values of flags that several commands have.

use std::time::Duration;

/// An unset shell variable must not select everything.
pub fn not_blank(text: &str) -> Result<String, &'static str> {
    (!text.trim().is_empty()).then(|| text.to_owned()).ok_or("it is empty")
}

/// A bare number is seconds.
pub fn timeout(text: &str) -> Result<Duration, humantime::DurationError> {
    let seconds = text.trim().parse().map(Duration::from_secs);
    seconds.or_else(|_| humantime::parse_duration(text))
}
