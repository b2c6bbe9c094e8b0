//! A command as it is written. The JSON Schema in `config/` is generated from this type.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

/// One thing for the bridge to do at Relay. A field that is null or an empty string counts as absent.
#[derive(Debug, Deserialize, JsonSchema)]
#[schemars(title = "Command", deny_unknown_fields)]
pub struct Fields {
    /// What to do. The default is `send`. Typing and `read` are best effort.
    #[schemars(extend("enum" = ["send", "react", "unreact", "typing", "stop_typing", "read", "request", "cancel", "list", null]))]
    pub action: Option<String>,
    /// The agent's configured name, or its id. Needed when the bridge serves several.
    pub agent: Option<String>,
    /// The conversation. Commands of one conversation are performed in order.
    pub conversation_id: Option<String>,
    /// Another name for `conversation_id`.
    pub chat_id: Option<String>,
    /// Marks bulk work, which unmarked commands overtake. `cancel`, `list`: the batch to act on.
    #[schemars(length(max = 1000))]
    pub batch: Option<String>,
    /// `send`: a handle, or several, in place of a conversation.
    pub to: Option<Handles>,
    /// `send`: confirms that several handles in `to` are to share one group.
    pub group: Option<bool>,
    /// `send`: plain text. One too long for Relay goes as several messages.
    pub text: Option<String>,
    /// `send`: message parts in Relay's own format, in place of `text`.
    #[schemars(with = "Option<Vec<serde_json::Map<String, Value>>>")]
    pub parts: Option<Box<RawValue>>,
    /// `send`: the message that this one answers, in Relay's own format.
    #[schemars(with = "Option<serde_json::Map<String, Value>>")]
    pub reply_to: Option<Box<RawValue>>,
    /// `send`: deliver without a notification.
    pub silent: Option<bool>,
    /// `send`, `typing`, `stop_typing`: from the event, where a group needs it.
    pub invocation_id: Option<String>,
    /// `send`: shown where `parts` cannot be.
    pub fallback_text: Option<String>,
    /// `react`, `unreact`: the message. `read`: the newest message that was read.
    pub message_id: Option<String>,
    /// `react`, `unreact`: the emoji.
    pub emoji: Option<String>,
    /// `react`, `unreact`: the part of the message, by position.
    pub part_index: Option<u32>,
    /// `react`, `unreact`: the part of the message, by id.
    pub part_id: Option<String>,
    /// `request`: the HTTP method. The default is `GET`.
    pub method: Option<String>,
    /// `request`: the path and query at Relay. It must match `outbound.allow`.
    pub path: Option<String>,
    /// `request`: the JSON body. It may bring its own key, in `message.idempotency_key`.
    #[schemars(with = "Option<Value>")]
    pub body: Option<Box<RawValue>>,
    /// `list`: how many agents, batches and conversations to name. The default is 20 of each.
    #[schemars(range(max = 100))]
    pub limit: Option<usize>,
    /// Commands with the same key make one message. Derive it from the event that is answered.
    #[schemars(length(max = 1000))]
    pub idempotency_key: Option<String>,
    /// Comes back on the result.
    #[schemars(length(max = 1000))]
    pub correlation_id: Option<String>,
    /// After this RFC 3339 time the command fails instead of being performed.
    #[schemars(extend("format" = "date-time"))]
    pub expires_at: Option<String>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a handle or a list of handles")]
pub enum Handles {
    One(String),
    Several(Vec<String>),
}

/// The fields that every action takes.
pub const COMMON: &[&str] = &[
    "action",
    "agent",
    "conversation_id",
    "chat_id",
    "batch",
    "idempotency_key",
    "correlation_id",
    "expires_at",
];

const SEND: &[&str] =
    &["to", "group", "text", "parts", "reply_to", "silent", "invocation_id", "fallback_text"];
const REACT: &[&str] = &["message_id", "emoji", "part_index", "part_id"];

/// Each action, with the fields that it takes besides [`COMMON`].
pub const ACTIONS: &[(&str, &[&str])] = &[
    ("send", SEND),
    ("react", REACT),
    ("unreact", REACT),
    ("typing", &["invocation_id"]),
    ("stop_typing", &["invocation_id"]),
    ("read", &["message_id"]),
    ("request", &["method", "path", "body"]),
    ("cancel", &[]),
    ("list", &["limit"]),
];
