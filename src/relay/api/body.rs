//! The parts of request bodies that the API versions have in common.

use serde::Serialize;
use serde_json::value::RawValue;

use crate::model::command::{Content, Failure, Reaction, SendMessage};
use crate::relay::call::Call;
use crate::relay::text_splitting::TextLimit;

/// The `parts` of one request.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Parts<'a> {
    AsWritten(&'a RawValue),
    Texts(Vec<TextPart<'a>>),
}

#[derive(Serialize)]
#[serde(tag = "type")]
pub enum TextPart<'a> {
    #[serde(rename = "text")]
    Value { value: &'a str },
    #[serde(rename = "text")]
    Text { text: &'a str },
}

/// A text that splits into more messages than this is a bot's mistake, and would flood the person.
const MAX_PIECES: usize = 128;

impl<'a> Parts<'a> {
    /// The content as requests of up to `per_request` text parts each.
    pub fn of(
        content: &'a Content,
        limit: TextLimit,
        per_request: usize,
        part: fn(&'a str) -> TextPart<'a>,
    ) -> Result<Vec<Self>, Failure> {
        let pieces = match content {
            Content::Parts(parts) => return Ok(vec![Self::AsWritten(parts)]),
            Content::Text(text) => limit.split(text),
        };
        let texts = |pieces: &[&'a str]| Self::Texts(pieces.iter().copied().map(part).collect());
        match pieces.len() {
            0 => Err(Failure::invalid("`text` holds only white space")),
            1..=MAX_PIECES => Ok(pieces.chunks(per_request).map(texts).collect()),
            count => {
                let message = format!("`text` makes {count} messages; the limit is {MAX_PIECES}");
                Err(Failure::new("too_large", message))
            }
        }
    }
}

/// The fields of a send that all API versions name alike. Relay validates them.
#[derive(Serialize)]
pub struct MessageBody<'a> {
    parts: Parts<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reply_to: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    silent: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    invocation_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback_text: Option<&'a str>,
}

impl<'a> MessageBody<'a> {
    /// If a text was split, only its first message (`number` 0) carries `reply_to`.
    pub fn new(send: &'a SendMessage, number: usize, parts: Parts<'a>) -> Self {
        Self {
            parts,
            reply_to: send.reply_to.as_deref().filter(|_| number == 0),
            silent: send.silent,
            invocation_id: send.invocation_id.as_deref(),
            fallback_text: send.fallback_text.as_deref(),
        }
    }
}

/// A call to the reactions route, which every API version has, with one version's `fields`.
pub fn react(reaction: &Reaction, mut fields: serde_json::Value) -> Result<Call, Failure> {
    let names_a_part = reaction.part_index.is_some() || reaction.part_id.is_some();
    if names_a_part && fields["part_index"].is_null() && fields["target_part_id"].is_null() {
        return Err(Failure::unsupported(
            "the `after` API names a part by `part_id`, and the others by `part_index`",
        ));
    }
    fields["operation"] = if reaction.remove { "remove" } else { "add" }.into();
    let path = ["v1", "messages", reaction.message.as_str(), "reactions"];
    Ok(Call::post(&path, &without_nulls(fields)))
}

/// Relay's name for an emoji, or `custom` and the emoji.
pub fn tapback(emoji: &str) -> (&'static str, Option<&str>) {
    match emoji.trim_end_matches('\u{fe0f}') {
        "❤" | "love" => ("love", None),
        "👍" | "like" => ("like", None),
        "👎" | "dislike" => ("dislike", None),
        "😂" | "laugh" => ("laugh", None),
        "‼" | "emphasize" => ("emphasize", None),
        "❓" | "question" => ("question", None),
        _ => ("custom", Some(emoji)),
    }
}

/// Drops the fields that are null, because Relay refuses null for an optional field.
pub fn without_nulls(mut object: serde_json::Value) -> serde_json::Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}
