//! Which parts a send may have.

use serde_json::Value;

use super::{
    attachment,
    refusal::{INVALID, NOT_A_GROUP, Refusal, require},
};
use crate::sim::{Generation, state::State};

/// Accepted on `current` with no look inside.
const RICH: [&str; 8] = [
    "buttons",
    "selection",
    "form",
    "rich_card",
    "carousel",
    "payment",
    "place",
    "rating_request",
];

pub fn check(state: &State, parts: &Value, is_group: bool) -> Result<(), Refusal> {
    let parts = parts
        .as_array()
        .ok_or_else(|| INVALID.because("parts must be an array."))?;
    if state.generation() != Generation::Current {
        require(
            (1..=32).contains(&parts.len()),
            "A message has 1 to 32 parts.",
        )?;
        return parts.iter().try_for_each(|part| check_earlier(state, part));
    }
    require(
        (1..=100).contains(&parts.len()),
        "A message has 1 to 100 parts.",
    )?;
    let adjacent = parts
        .windows(2)
        .any(|pair| pair.iter().all(|part| part["type"] == "text"));
    require(!adjacent, "Two text parts may not be adjacent.")?;
    require(
        parts.len() == 1 || parts.iter().all(|part| part["type"] != "link"),
        "A link must be the only part.",
    )?;
    let fetched = parts
        .iter()
        .filter(|part| part["type"] == "media" && part["url"].is_string());
    require(
        fetched.count() <= 40,
        "A message has 40 media URLs at most.",
    )?;
    parts
        .iter()
        .try_for_each(|part| check_current(state, part, is_group))
}

fn check_current(state: &State, part: &Value, is_group: bool) -> Result<(), Refusal> {
    match part["type"].as_str().unwrap_or_default() {
        "text" if !part["mention"].is_null() && !is_group => {
            Err(NOT_A_GROUP.because("Mentions need a group."))
        }
        "text" => {
            let units = part["value"]
                .as_str()
                .unwrap_or_default()
                .encode_utf16()
                .count();
            require(
                (1..=10_000).contains(&units),
                "A text part's value has 1 to 10,000 UTF-16 units.",
            )
        }
        "link" => check_link(&part["value"]),
        "media" => check_media(state, part),
        other => require(RICH.contains(&other), "Unknown part type."),
    }
}

fn check_earlier(state: &State, part: &Value) -> Result<(), Refusal> {
    match (
        part["type"].as_str().unwrap_or_default(),
        state.options().says_chat(),
    ) {
        ("text", _) => {
            let bytes = part["text"].as_str().unwrap_or_default().len();
            require(
                (1..=8 << 10).contains(&bytes),
                "A text part's text has 1 byte to 8 KB.",
            )
        }
        ("data", _) => {
            let data = &part["data"];
            require(
                !data.is_null() && data.to_string().len() <= 16 << 10,
                "A data part has data, 16 KB at most.",
            )
        }
        ("link", true) | ("link_preview", false) => check_link(&part["url"]),
        ("media", _) | ("voice_memo", false) => check_media(state, part),
        _ => Err(INVALID.because("Unknown part type.")),
    }
}

fn check_link(link: &Value) -> Result<(), Refusal> {
    let link = link.as_str().unwrap_or_default();
    require(
        link.chars().count() <= 2048 && url::Url::parse(link).is_ok(),
        "A link is a URL of 2,048 characters at most.",
    )
}

fn check_media(state: &State, part: &Value) -> Result<(), Refusal> {
    match (part["attachment_id"].as_str(), part["url"].as_str()) {
        (Some(id), None) => attachment::check_complete(state, id),
        (None, Some(url)) => require(url.starts_with("https://"), "A media URL must be HTTPS."),
        _ => Err(INVALID.because("A media part has either attachment_id or url.")),
    }
}
