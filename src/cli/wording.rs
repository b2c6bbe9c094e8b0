//! Events and results as one line each, in which nothing can steer a terminal.

use std::fmt::Write;

use anstyle::{AnsiColor, Style};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::admin::logging::OneLine;
use crate::command::{Failure, Status};
use crate::json::Loose;

pub const DIM: Style = Style::new().dimmed();
pub const BOLD: Style = Style::new().bold();
pub const GREEN: Style = AnsiColor::Green.on_default();
pub const RED: Style = AnsiColor::Red.on_default();
pub const CYAN: Style = AnsiColor::Cyan.on_default();

/// The same JSON value on one line, or `None` if `body` is not JSON.
pub fn json_line(body: &[u8]) -> Option<String> {
    let json: &RawValue = serde_json::from_slice(body).ok()?;
    let mut line = String::with_capacity(body.len() + 1);
    for c in json.get().chars() {
        match c {
            // Valid JSON has these only between its tokens, and the next ones only in its strings.
            '\n' | '\r' | '\t' => {}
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

/// The text of the message in an envelope of any generation. Other parts show as `[their type]`.
pub fn message_text(envelope: &[u8]) -> Option<String> {
    #[derive(Default, Deserialize)]
    #[serde(default, bound(deserialize = "'de: 'a"))]
    struct Level<'a> {
        data: Loose<'a>,
        message: Loose<'a>,
        parts: Loose<'a>,
        r#type: Loose<'a>,
        value: Loose<'a>,
        text: Loose<'a>,
    }

    let data: Level = serde_json::from_slice::<Level>(envelope)
        .ok()?
        .data
        .object();
    let nested = || data.message.object::<Level>().parts.read();
    let parts: Vec<Loose> = data.parts.read().or_else(nested)?;
    let words = parts.into_iter().filter_map(|part| {
        let part: Level = part.object();
        match part.r#type.text()?.as_str() {
            "text" => part.value.text().or_else(|| part.text.text()),
            other => Some(format!("[{other}]")),
        }
    });
    Some(words.collect::<Vec<_>>().join(" "))
}

/// A result, as far as the tools read it.
#[derive(Deserialize)]
pub struct Verdict {
    pub status: Status,
    pub action: Option<String>,
    pub agent: Option<String>,
    pub conversation_id: Option<String>,
    #[serde(default)]
    pub message_ids: Vec<String>,
    pub response: Option<Box<RawValue>>,
    pub error: Option<Failure>,
    pub time: Timestamp,
}

impl Verdict {
    pub fn read(body: &[u8]) -> Option<Self> {
        serde_json::from_slice(body).ok()
    }

    pub fn line(&self) -> String {
        let status = match self.status {
            Status::Sent => format!("{GREEN}sent{GREEN:#}  "),
            Status::Failed => format!("{RED}failed{RED:#}"),
        };
        let error = self.error.as_ref();
        let details = [
            self.action.clone(),
            self.conversation_id.clone(),
            (!self.message_ids.is_empty()).then(|| self.message_ids.join(" ")),
            (self.response.as_ref()).and_then(|json| json_line(json.get().as_bytes())),
            error.map(|error| format!("{}: {}", error.code, error.message)),
        ];
        let details: Vec<_> = details.into_iter().flatten().collect();
        format!("{status}  {}", OneLine(&details.join("  ")))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_text_is_found_in_both_shapes_of_message() {
        for data in [
            json!({"parts": [{"type": "text", "value": "hi"}, {"type": "media"}]}),
            json!({"message": {"parts": [{"type": "text", "text": "hi"}, 7, {"type": "media"}]}}),
        ] {
            let envelope = json!({"data": data}).to_string();
            assert_eq!(message_text(envelope.as_bytes()).unwrap(), "hi [media]");
        }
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
