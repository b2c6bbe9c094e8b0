//! Validates the parts of a send.

use serde_json::Value;

use super::attachment;
use super::error::{ApiError, INVALID, NOT_A_GROUP, require, required};
use crate::sim::options::Generation;
use crate::sim::state::AgentState;

/// Part types that `current` accepts here without validation.
const RICH: [&str; 8] =
    ["buttons", "selection", "form", "rich_card", "carousel", "payment", "place", "rating_request"];

pub fn check(state: &AgentState, parts: &Value, is_group: bool) -> Result<(), ApiError> {
    let parts = required(parts.as_array(), "parts must be an array.")?;
    let count = parts.len();
    if state.generation() != Generation::Current {
        require((1..=32).contains(&count), "A message has 1 to 32 parts.")?;
        return parts.iter().try_for_each(|part| check_earlier(state, part));
    }
    require((1..=100).contains(&count), "A message has 1 to 100 parts.")?;
    let both_text = |pair: &[Value]| pair.iter().all(|part| part["type"] == "text");
    let adjacent = parts.windows(2).any(both_text);
    require(!adjacent, "Two text parts may not be adjacent.")?;
    let has_link = parts.iter().any(|part| part["type"] == "link");
    require(count == 1 || !has_link, "A link must be the only part.")?;
    let is_media_url = |part: &&Value| part["type"] == "media" && part["url"].is_string();
    let media_urls = parts.iter().filter(is_media_url).count();
    require(media_urls <= 40, "A message has 40 media URLs at most.")?;
    let check = |part| check_current(state, part, is_group);
    parts.iter().try_for_each(check)
}

fn check_current(state: &AgentState, part: &Value, is_group: bool) -> Result<(), ApiError> {
    match part["type"].as_str().unwrap_or_default() {
        "text" if !part["mention"].is_null() && !is_group => {
            Err(NOT_A_GROUP.because("Mentions need a group."))
        }
        "text" => {
            let text = part["value"].as_str().unwrap_or_default();
            let fits = (1..=10_000).contains(&text.encode_utf16().count());
            require(fits, "A text part's value has 1 to 10,000 UTF-16 units.")
        }
        "link" => check_link(&part["value"]),
        "media" => check_media(state, part),
        other => require(RICH.contains(&other), "Unknown part type."),
    }
}

fn check_earlier(state: &AgentState, part: &Value) -> Result<(), ApiError> {
    let kind = part["type"].as_str().unwrap_or_default();
    match (kind, state.options().says_chat()) {
        ("text", _) => {
            let bytes = part["text"].as_str().unwrap_or_default().len();
            let fits = (1..=8 << 10).contains(&bytes);
            require(fits, "A text part's text has 1 byte to 8 KB.")
        }
        ("data", _) => {
            let data = &part["data"];
            let fits = !data.is_null() && data.to_string().len() <= 16 << 10;
            require(fits, "A data part has data, 16 KB at most.")
        }
        ("link", true) | ("link_preview", false) => check_link(&part["url"]),
        ("media", _) | ("voice_memo", false) => check_media(state, part),
        _ => Err(INVALID.because("Unknown part type.")),
    }
}

fn check_link(link: &Value) -> Result<(), ApiError> {
    let link = link.as_str().unwrap_or_default();
    let is_valid = link.chars().count() <= 2048 && url::Url::parse(link).is_ok();
    require(is_valid, "A link is a URL of 2,048 characters at most.")
}

fn check_media(state: &AgentState, part: &Value) -> Result<(), ApiError> {
    match (part["attachment_id"].as_str(), part["url"].as_str()) {
        (Some(id), None) => attachment::check_complete(state, id),
        (None, Some(url)) => require(url.starts_with("https://"), "A media URL must be HTTPS."),
        _ => Err(INVALID.because("A media part has either attachment_id or url.")),
    }
}
