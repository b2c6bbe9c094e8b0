//! One small adapter per generation of Relay's API, and the probe that picks one.

mod after;
mod current;
mod cursor;

use std::time::Duration;

use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::client::{Call, Client};
use super::{ErrorKind, RelayError};
use crate::command::{Action, Content, Failure, Reaction, Send};
use crate::config::{Generation, Transport};
use crate::digest::digest;
use crate::problem::Problem;
use crate::relay::text::TextLimit;

/// Builds requests, and makes none.
pub trait Api: std::marker::Send + Sync {
    fn traits(&self) -> Traits;

    /// One call per message. Each must be the same on every redelivery.
    fn send(&self, send: &Send, key: &Key) -> Result<Vec<Call>, Failure>;

    fn react(&self, reaction: &Reaction) -> Result<Call, Failure>;

    fn typing(&self, conversation: &str, started: bool, invocation_id: Option<&str>) -> Call;

    fn read(&self, conversation: &str, message: Option<&str>) -> Result<Call, Failure>;

    fn rates(&self, action: &Action) -> Rates;

    /// What a `request` command must know of a write to `path`, which is in lower case.
    fn write_route(&self, method: &str, path: &[&str]) -> WriteRoute;

    /// A page of a chat's messages, newest first.
    fn messages(&self, chat: &str, from: Option<&str>) -> Call;
}

pub enum WriteRoute {
    /// Performing it twice does no harm.
    Repeatable,
    /// Relay performs it once per idempotency key.
    Keyed,
    /// Relay performs it once per `message_id`, if the body has one.
    KeyedByMessageId,
    /// Relay performs it each time, as far as is known.
    Unkeyed,
    /// Its body is a file.
    Upload,
}

#[derive(Clone, Copy)]
pub struct Traits {
    pub generation: Generation,
    /// How events come without a webhook.
    pub pull: Transport,
    pub webhook_stops_pull: bool,
    /// The path segment for conversations.
    pub chats: &'static str,
    /// The path segment for webhook subscriptions.
    pub subscriptions: &'static str,
}

/// At most `count` requests in any span of `per`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    /// Requests with different names do not count against each other.
    pub name: &'static str,
    pub count: usize,
    pub per: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Rates {
    pub per_conversation: Option<Rate>,
    pub per_agent: Option<Rate>,
}

impl Rate {
    const fn new(name: &'static str, count: usize, seconds: u64) -> Self {
        let per = Duration::from_secs(seconds);
        Self { name, count, per }
    }
}

/// A command's idempotency key, before it is fitted to a generation.
pub struct Key<'a> {
    pub base: &'a str,
    pub agent_id: &'a str,
}

impl Key<'_> {
    /// The key itself for the first message if Relay `takes` it, else its hash, as `spell` writes it.
    fn fit(
        &self,
        message: usize,
        takes: impl Fn(&str) -> bool,
        spell: fn(u128) -> String,
    ) -> String {
        if message == 0 && takes(self.base) {
            return self.base.to_owned();
        }
        let number = (message as u64).to_be_bytes();
        spell(digest(&[
            self.agent_id.as_bytes(),
            self.base.as_bytes(),
            &number,
        ]))
    }

    /// For an `Idempotency-Key` header of at least `shortest` characters.
    pub fn header(&self, message: usize, shortest: usize) -> String {
        let takes = |key: &str| {
            (shortest..=255).contains(&key.len()) && key.bytes().all(|byte| byte.is_ascii_graphic())
        };
        self.fit(message, takes, |hash| format!("rb-{hash:032x}"))
    }
}

/// The `parts` of one request.
#[derive(Serialize)]
#[serde(untagged)]
enum Parts<'a> {
    AsWritten(&'a RawValue),
    Texts(Vec<TextPart<'a>>),
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum TextPart<'a> {
    #[serde(rename = "text")]
    Value { value: &'a str },
    #[serde(rename = "text")]
    Text { text: &'a str },
}

/// More messages than this from one text are a bot's mistake, and a person's bad day.
const MAX_PIECES: usize = 128;

impl<'a> Parts<'a> {
    /// The content as requests of up to `per_request` text parts each.
    fn of(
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

/// The fields of a send that Relay judges, for the generations that name them alike.
#[derive(Serialize)]
struct MessageBody<'a> {
    parts: Parts<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reply_to: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    silent: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    invocation_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fallback_text: Option<&'a str>,
}

impl<'a> MessageBody<'a> {
    /// Of a long text's messages, only the first is the reply.
    fn new(send: &'a Send, number: usize, parts: Parts<'a>) -> Self {
        Self {
            parts,
            reply_to: send.reply_to.as_deref().filter(|_| number == 0),
            silent: send.silent,
            invocation_id: send.invocation_id.as_deref(),
            fallback_text: send.fallback_text.as_deref(),
        }
    }
}

/// The route that every generation has for reactions, with one generation's `fields`.
fn react(reaction: &Reaction, mut fields: serde_json::Value) -> Result<Call, Failure> {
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
fn tapback(emoji: &str) -> (&'static str, Option<&str>) {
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

/// Drops the fields that are null: Relay refuses them where it would take their absence.
fn without_nulls(mut object: serde_json::Value) -> serde_json::Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

/// The agent that a token stands for.
#[derive(Debug, Deserialize)]
pub struct Identity {
    pub id: String,
    pub handle: Option<String>,
}

/// Finds the generation, unless it is `known`, and the agent. It never polls for events: that
/// would evict a running consumer, or mark messages as delivered.
pub async fn probe(
    client: &Client,
    known: Option<Generation>,
) -> Result<(Box<dyn Api>, Identity), RelayError> {
    let is_current = match known {
        Some(generation) => generation == Generation::Current,
        None => exists(client, &["v1", current::TRAITS.subscriptions]).await?,
    };
    if is_current {
        return Ok((Box::new(current::Current), current::identity(client).await?));
    }
    let identity = cursor::identity(client).await?;
    let is_after = match known {
        Some(generation) => generation == Generation::After,
        None => pages_without_a_timeout(client).await?,
    };
    let api: Box<dyn Api> = match is_after {
        true if exists(client, &["v1", "chats"]).await? => Box::new(after::After::Chats),
        true => Box::new(after::After::Conversations),
        false => Box::new(cursor::Cursor),
    };
    Ok((api, identity))
}

async fn exists(client: &Client, path: &[&str]) -> Result<bool, RelayError> {
    match client.call(&Call::get(path)).await {
        Ok(answer) => answer.json().map(|_: &RawValue| true),
        Err(error) if error.is_not_found() => Ok(false),
        Err(error) => Err(error),
    }
}

/// `after` answers with an empty page. `cursor` requires a `timeout`, and refuses.
async fn pages_without_a_timeout(client: &Client) -> Result<bool, RelayError> {
    let far_ahead = Call::get(&["v1", "events"]).query("after", "2147483647");
    let answer = match client.call(&far_ahead).await {
        Ok(answer) => answer,
        Err(error) if error.kind() != ErrorKind::ThisMessage => return Err(error),
        Err(error) if error.status() == Some(StatusCode::FORBIDDEN) => return Err(error),
        Err(_) => return Ok(false),
    };
    match answer.json::<serde_json::Value>()?.get("latest") {
        Some(_) => Ok(true),
        // A wrong guess would double sends without a word.
        None => Err(RelayError::Setup(Problem::new(
            "Relay's answers fit neither the `cursor` nor the `after` API",
            "Set `relay.api`.",
        ))),
    }
}
