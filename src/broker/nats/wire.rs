//! Encodes and decodes messages: their subjects, headers, and the id that JetStream deduplicates by.

use std::borrow::Cow;

use async_nats::{HeaderMap, HeaderName, header};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::broker::{BrokerError, ReplyTo, Result, Stored};
use crate::model::message::{Attributes, Message};

pub const INBOX_PREFIX: &str = "_INBOX.";

/// What CloudEvents' NATS binding escapes, besides all that is not ASCII.
const HEADER_ESCAPES: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');
const SUBJECT_ESCAPES: &AsciiSet = &CONTROLS.add(b' ').add(b'*').add(b'>').add(b'%');

/// A server drops the connection on a protocol line of over 4096 bytes.
const MAX_SUBJECT_SIZE: usize = 1024;
const MAX_HEADERS_SIZE: usize = u16::MAX as usize;

const JSON: &str = "application/json";

/// What follows a message's id in `Nats-Msg-Id`. An id is unique only for one agent and destination.
#[derive(Clone, Default)]
pub struct IdScope {
    /// Whether an event's agent is added.
    pub agent: bool,
    /// The destination, where its stream holds other subjects too.
    pub destination: Option<String>,
}

/// Dots stay, so that wildcards select event types. An empty token becomes a lone `%`.
pub fn event_subject(events: &str, event_type: &str) -> Result<String> {
    let mut subject = String::with_capacity(events.len() + 1 + event_type.len());
    subject.push_str(events);
    for token in event_type.split('.') {
        subject.push_str(if token.is_empty() { ".%" } else { "." });
        subject.extend(utf8_percent_encode(token, SUBJECT_ESCAPES));
    }
    match subject.len() {
        ..=MAX_SUBJECT_SIZE => Ok(subject),
        _ => Err(BrokerError::Refused(format!(
            "its type makes a subject of over {MAX_SUBJECT_SIZE} bytes"
        ))),
    }
}

fn escape(text: &str) -> String {
    Cow::from(utf8_percent_encode(text, HEADER_ESCAPES)).into_owned()
}

fn unescape(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// The headers of `message`, if it fits into `limit` bytes with them.
pub fn headers(message: &Message, scope: &IdScope, limit: usize) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    let mut size = "NATS/1.0\r\n\r\n".len();
    let mut add = |name: HeaderName, value: String| {
        size += AsRef::<str>::as_ref(&name).len() + value.len() + ": \r\n".len();
        headers.insert(name, value);
    };
    let attributes = message.attributes.as_deref();
    if let Some(id) = &message.id {
        let agent = attributes.filter(|_| scope.agent).map(|all| &all.agent);
        let mut id = escape(id);
        // No escaped part holds a space, so different parts never make the same id.
        for part in agent.into_iter().chain(&scope.destination) {
            id.push(' ');
            id.extend(utf8_percent_encode(part, HEADER_ESCAPES));
        }
        add(header::NATS_MESSAGE_ID, id);
    }
    for (name, value) in attributes.into_iter().flat_map(Attributes::pairs) {
        add(attribute_header(name)?, escape(value));
    }
    let content_type = attributes.map_or("Content-Type", |_| "ce-datacontenttype");
    add(HeaderName::from_static(content_type), JSON.into());
    for (name, value) in &message.headers {
        add(header_name(name)?, escape(value));
    }

    let too_large = |what, size, limit| {
        let reason = format!("{what} {size} bytes, and the limit is {limit}");
        Err(BrokerError::Refused(reason))
    };
    match size + message.body.len() {
        _ if size > MAX_HEADERS_SIZE => too_large("its headers have", size, MAX_HEADERS_SIZE),
        whole if whole > limit => too_large("it has", whole, limit),
        _ => Ok(headers),
    }
}

/// The names are static, because building and validating them for each event is slow.
fn attribute_header(attribute: &str) -> Result<HeaderName> {
    Ok(HeaderName::from_static(match attribute {
        "specversion" => "ce-specversion",
        "id" => "ce-id",
        "type" => "ce-type",
        "source" => "ce-source",
        "subject" => "ce-subject",
        "time" => "ce-time",
        "agent" => "ce-agent",
        "senderkind" => "ce-senderkind",
        other => return header_name(&format!("ce-{other}")),
    }))
}

fn header_name(name: &str) -> Result<HeaderName> {
    name.parse()
        .map_err(|_| BrokerError::Refused("NATS cannot carry one of its header names".into()))
}

/// The inverse of [`headers`], for a message that anyone may have written.
pub fn decode(received: async_nats::Message, scope: &IdScope) -> Stored {
    let mut message = Message { body: received.payload, ..Message::default() };
    let (mut id, mut reply_to) = (None, None);
    for (name, values) in received.headers.iter().flat_map(HeaderMap::iter) {
        let name: &str = name.as_ref();
        let Some(value) = values.first().map(|value| value.as_str()) else {
            continue;
        };
        if let Some(attribute) = name.strip_prefix("ce-") {
            let attributes = message.attributes.get_or_insert_default();
            attributes.set(attribute, unescape(value));
        } else if name == "Nats-Msg-Id" {
            id = Some(value);
        } else if name.eq_ignore_ascii_case("Reply-To") {
            reply_to =
                is_inbox(value).then(|| ReplyTo { address: value.into(), correlation_id: None });
        } else if !name.starts_with("Nats-") && !name.eq_ignore_ascii_case("Content-Type") {
            message.headers.push((name.to_ascii_lowercase().into(), unescape(value)));
        }
    }
    let agent = message.attributes.as_ref().map(|all| &all.agent);
    message.id = id.map(|mut id| {
        for part in scope.destination.iter().chain(agent) {
            let scoped = id.rsplit_once(' ').filter(|(_, last)| unescape(last) == *part);
            id = scoped.map_or(id, |(rest, _)| rest);
        }
        unescape(id)
    });
    Stored { message, reply_to, ..Stored::default() }
}

/// Whether a stored header block has `id` as its message id, in any scope.
pub fn has_id(headers: &[u8], id: &str) -> bool {
    let headers = String::from_utf8_lossy(headers);
    let value = headers.lines().find_map(|line| line.strip_prefix("Nats-Msg-Id:"));
    value.and_then(|value| value.split_whitespace().next()) == Some(&escape(id))
}

/// Whether `subject` is a literal subject under `_INBOX.`. A reply to any other subject would let
/// a sender publish with the bridge's permissions.
pub fn is_inbox(subject: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_graphic() && !matches!(byte, b'*' | b'>');
    subject.starts_with(INBOX_PREFIX)
        && subject.len() <= MAX_SUBJECT_SIZE
        && subject.split('.').all(|token| !token.is_empty() && token.bytes().all(plain))
}

/// Whether every subject that `inner` matches is also matched by `outer`.
pub fn covers(outer: &str, inner: &str) -> bool {
    let (mut outer, mut inner) = (outer.split('.'), inner.split('.'));
    loop {
        match (outer.next(), inner.next()) {
            (None, None) | (Some(">"), Some(_)) => return true,
            (Some(wide), Some(token)) if wide == token || (wide == "*" && token != ">") => {}
            _ => return false,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TEXT: &str = "[a. %20*>\"\r\n\té]{1,6}";

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_type_is_a_literal_subject_and_can_be_read_back(event_type in TEXT) {
            let subject = event_subject("_INBOX", &event_type).unwrap();
            prop_assert!(is_inbox(&subject));
            let tokens = subject.split('.').skip(1);
            let tokens = tokens.map(|token| if token == "%" { String::new() } else { unescape(token) });
            prop_assert_eq!(Vec::from_iter(tokens).join("."), event_type);
        }

        #[test]
        fn an_id_is_read_back_from_any_scope(
            id in TEXT,
            agent in TEXT,
            several: bool,
            destination in proptest::option::of(TEXT),
        ) {
            let scope = IdScope { agent: several, destination };
            let attributes = Some(Box::new(Attributes { agent, ..Attributes::default() }));
            let sent = Message { id: Some(id), attributes, ..Message::default() };
            let received = async_nats::Message {
                subject: "s".into(),
                reply: None,
                payload: sent.body.clone(),
                headers: Some(headers(&sent, &scope, 1000).unwrap()),
                status: None,
                description: None,
                length: 0,
            };
            prop_assert_eq!(decode(received, &scope).message, sent);
        }
    }

    #[test]
    fn a_pattern_covers_what_it_always_matches() {
        for (outer, inner) in [(">", "a"), ("a.>", "a.b.>"), ("a.*", "a.*"), ("*.b", "a.b")] {
            assert!(covers(outer, inner), "{outer} {inner}");
        }
        for (outer, inner) in [("a.>", "a"), ("a.*", "a.>"), ("a.b", "a.*"), ("a", "a.b")] {
            assert!(!covers(outer, inner), "{outer} {inner}");
        }
    }
}
