//! Parses the value of `--since`.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

/// Takes an age (`2h`), an RFC 3339 time, or a date or time in this machine's zone.
pub fn parse(text: &str) -> Result<Timestamp, String> {
    parse_at(text.trim(), Timestamp::now(), &TimeZone::system()).ok_or_else(|| {
        "use an age (90s, 2h, 3d), a date (2027-01-02) or a time (2027-01-02T15:04:05Z)".to_owned()
    })
}

fn parse_at(text: &str, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
    // In lower case, because `M` would mean months.
    if let Ok(age) = humantime::parse_duration(&text.to_lowercase()) {
        return Some(now.checked_sub(age).ok()?.max(Timestamp::UNIX_EPOCH));
    }
    let local = || zone.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    text.parse().ok().or_else(local)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn since(text: &str) -> Option<String> {
        let zone = TimeZone::fixed(jiff::tz::offset(2));
        parse_at(text, "2027-01-02T12:00:00Z".parse().unwrap(), &zone).map(|time| time.to_string())
    }

    #[test]
    fn an_age_a_local_date_and_a_full_time_are_understood() {
        for (text, time) in [
            ("2h", "2027-01-02T10:00:00Z"),
            ("1H 30M", "2027-01-02T10:30:00Z"),
            ("2027-01-01", "2026-12-31T22:00:00Z"),
            ("2027-01-01 08:00", "2027-01-01T06:00:00Z"),
            ("2027-01-01T08:00:00-01:00", "2027-01-01T09:00:00Z"),
        ] {
            assert_eq!(since(text).as_deref(), Some(time), "{text}");
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "2", "yesterday", "-2h", "999999999years"] {
            assert_eq!(since(text), None, "{text}");
        }
    }
}
