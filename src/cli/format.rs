//! Formats JSON, times, counts and lists for one line of output.

use std::fmt::Write;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::value::RawValue;

/// More names than this do not fit on a line.
const MAX_NAMED: usize = 6;

/// The same JSON value on one line, with terminal controls escaped. `None` if `body` is not JSON.
pub fn json_line(body: &[u8]) -> Option<String> {
    let json: &RawValue = serde_json::from_slice(body).ok()?;
    let mut line = String::with_capacity(body.len() + 1);
    for c in json.get().chars() {
        match c {
            // Valid JSON has these only between tokens, so they can be dropped.
            '\n' | '\r' | '\t' => {}
            // It has these only inside strings, so they can be escaped.
            '\u{7f}'..='\u{9f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                write!(line, "\\u{:04x}", u32::from(c)).ok()?;
            }
            _ => line.push(c),
        }
    }
    Some(line)
}

pub fn local_time(time: Timestamp) -> String {
    let local = TimeZone::system().to_datetime(time);
    local.strftime("%Y-%m-%d %H:%M:%S").to_string()
}

/// `45s`, `12m 5s`, `3h 20m`, `2d 4h`. A negative age, which two clocks can give, is `0s`.
pub fn age(seconds: f64) -> String {
    let seconds = seconds as u64;
    let (minutes, hours, days) = (seconds / 60, seconds / 3600, seconds / 86_400);
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{minutes}m {}s", seconds % 60),
        3600..86_400 => format!("{hours}h {}m", minutes % 60),
        _ => format!("{days}d {}h", hours % 24),
    }
}

/// `a, b, c and 37 more`.
pub fn some_of(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names = names.into_iter();
    let named = names.by_ref().take(MAX_NAMED);
    let named: Vec<_> = named.map(|name| name.as_ref().to_owned()).collect();
    match names.count() {
        0 => named.join(", "),
        rest => format!("{} and {rest} more", named.join(", ")),
    }
}

/// `1 chat`, `2 chats`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn an_age_has_its_two_largest_units() {
        let ages = [-3.0, 59.9, 60.0, 3599.0, 12_000.0, 187_200.0].map(age);
        assert_eq!(ages, ["0s", "59s", "1m 0s", "59m 59s", "3h 20m", "2d 4h"]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_json_line_holds_the_same_value_and_no_control_character(text in "[\0-\u{ff}\u{2028}]*") {
            let value = json!({"text": text, "list": [1, 2]});
            let line = json_line(format!("{value:#}\r\n").as_bytes()).unwrap();
            let breaks_a_line = |c: char| c.is_control() || c == '\u{2028}';
            prop_assert!(!line.contains(breaks_a_line));
            prop_assert_eq!(serde_json::from_str::<Value>(&line).unwrap(), value);
        }
    }
}
