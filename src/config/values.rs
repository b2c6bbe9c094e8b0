//! Parsers for single values that are not secrets. Their errors never quote the value.

use std::net::SocketAddr;
use std::time::Duration;

use http::Method;
use schemars::{JsonSchema, Schema};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use url::Url;
use wildmatch::WildMatch;

const MAX_AGENT_NAME: usize = 64;

/// Whether `text` is not empty, and holds only ASCII letters, digits and `punctuation`.
pub(super) fn is_word(text: &str, punctuation: &str) -> bool {
    let legal = |c: char| c.is_ascii_alphanumeric() || punctuation.contains(c);
    !text.is_empty() && text.chars().all(legal)
}

/// One of `T`'s choices, or `auto`.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(with = "T", transform = add_auto)]
pub(super) enum OrAuto<T> {
    Auto,
    #[serde(untagged)]
    Chosen(T),
}

fn add_auto(schema: &mut Schema) {
    if let Some(serde_json::Value::Array(choices)) = schema.get_mut("enum") {
        choices.insert(0, "auto".into());
    }
}

impl<T> OrAuto<T> {
    pub fn chosen(self) -> Option<T> {
        match self {
            Self::Auto => None,
            Self::Chosen(choice) => Some(choice),
        }
    }
}

pub(super) fn origin<'de, D: Deserializer<'de>>(input: D) -> Result<Url, D::Error> {
    let url = Url::deserialize(input).ok();
    let url = url.filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or_else(|| Error::custom("must be a URL such as https://api.relayapp.im"))?;
    let domain = url.domain().unwrap_or_default().trim_end_matches('.');
    let why = if !url.username().is_empty() || url.password().is_some() {
        "may not hold credentials; the token goes in relay.token"
    } else if url.path() != "/" || url.query().is_some() || url.fragment().is_some() {
        "must be an origin, with no path such as /v1 and no query"
    } else if domain == "workers.dev" || domain.ends_with(".workers.dev") {
        "may not be a workers.dev origin; use https://api.relayapp.im"
    } else {
        return Ok(url);
    };
    Err(Error::custom(why))
}

pub(super) fn listen_address<'de, D: Deserializer<'de>>(input: D) -> Result<SocketAddr, D::Error> {
    let text = String::deserialize(input)?.to_lowercase();
    let address = match text.split_once(':') {
        Some(("", port)) => format!("0.0.0.0:{port}").parse(),
        Some(("localhost", port)) => format!("127.0.0.1:{port}").parse(),
        _ => text.parse(),
    };
    address.map_err(|_| Error::custom("must be an IP address and a port, such as 127.0.0.1:8080"))
}

pub(super) fn retry_window<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let allowed = Duration::from_secs(1)..=Duration::from_hours(12);
    match humantime::parse_duration(&String::deserialize(input)?.to_lowercase()) {
        Ok(window) if allowed.contains(&window) => Ok(window),
        _ => Err(Error::custom("must be a time from 1s to 12h, such as 30m")),
    }
}

pub(super) fn agent_name<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let name = String::deserialize(input)?;
    if name.len() <= MAX_AGENT_NAME && is_word(&name, "_-") && name == name.to_lowercase() {
        return Ok(Some(name));
    }
    let why = format!("must be at most {MAX_AGENT_NAME} of a-z, 0-9, _ and -");
    Err(Error::custom(why))
}

pub(super) fn event_patterns<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Vec<WildMatch>, D::Error> {
    let parse = |text: String| match text.len() <= 255 && is_word(&text, "._-*") {
        true => Ok(WildMatch::new(&text.to_lowercase())),
        false => Err(Error::custom("must be an event type, with * for any text")),
    };
    Vec::deserialize(input)?.into_iter().map(parse).collect()
}

/// AMQP topic patterns. One that can match nothing would silently exclude the events it was for.
pub(super) fn bindings<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    const FORM: &str = "must be words, * or # between dots, such as message.*";
    let valid = |word: &str| matches!(word, "*" | "#") || is_word(word, "_-");
    let parse = |text: String| match text.len() <= 255 && text.split('.').all(valid) {
        true => Ok(text.to_lowercase()),
        false => Err(Error::custom(FORM)),
    };
    Vec::deserialize(input)?.into_iter().map(parse).collect()
}

pub(super) const DEFAULT_ROUTES: &[&str] = &[
    "GET /v1/chats",
    "GET /v1/chats/*",
    "GET /v1/chats/*/messages",
    "GET /v1/conversations",
    "GET /v1/conversations/*",
    "GET /v1/conversations/*/messages",
    "GET /v1/messages/*",
    "GET /v1/attachments/*",
    "POST /v1/attachments",
];

/// An entry of `outbound.allow`, written `GET /v1/chats/*/messages`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct AllowedRoute {
    pub method: Method,
    /// The path's segments; `*` stands for exactly one.
    pub segments: Vec<String>,
}

impl TryFrom<String> for AllowedRoute {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const FORM: &str = "must be a method and a path, such as GET /v1/chats/*/messages";
        let (method, path) = text.split_once(char::is_whitespace).ok_or(FORM)?;
        let path = path.trim_start().strip_prefix('/').ok_or(FORM)?;
        let segments = path.trim_end_matches('/').split('/');
        let segments: Vec<_> = segments.map(str::to_owned).collect();
        if !(segments.iter()).all(|segment| segment == "*" || is_word(segment, "_-")) {
            return Err(FORM);
        }
        // A bot that reached these could take or acknowledge the bridge's events.
        let path = format!("/{path}").to_lowercase();
        let reserved = ["/events", "/websocket", "/webhook"].map(|start| path.contains(start));
        if reserved.contains(&true) || segments.iter().take(2).any(|segment| segment == "*") {
            return Err(
                "would open event, socket or webhook routes, which only the bridge may use",
            );
        }
        match method.to_ascii_uppercase().parse().map_err(|_| FORM)? {
            method
            @ (Method::GET | Method::POST | Method::PUT | Method::PATCH | Method::DELETE) => {
                Ok(Self { method, segments })
            }
            _ => Err(FORM),
        }
    }
}
