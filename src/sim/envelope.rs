//! Writes events and messages as JSON, in each API version's shape.
//!
//! They are written as text, which is fast and keeps a client's `parts` untouched. The odd
//! spacing and the `sim` field give away any code that parses an envelope and writes it again.

use std::fmt::{self, Display, Write};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use serde_json::Value;

use super::agent::Agent;
use super::event_lifecycle::EventFields;
use super::ids::{self, Millis};
use super::options::Generation;
use super::record::Event;
use super::state::AgentState;
use super::state::chats::{MessageLocation, StoredChat, StoredMessage};

/// Relay stamps an event later than its message. This is the delay in its own published example.
const STAMPED_LATER_MS: i64 = 1883;

static RECEIVED: LazyLock<Arc<str>> = LazyLock::new(|| "message.received".into());
static SENT: LazyLock<Arc<str>> = LazyLock::new(|| "message.sent".into());

impl Agent {
    /// Emits an event of any type, in this API version's envelope.
    pub fn emit(&self, event_type: &str, data: &Value) -> Event {
        self.update(|state| state.emit_data(event_type, None, data))
    }

    /// Emits exactly these bytes, valid or not. `id` becomes the `webhook-id` header.
    ///
    /// On `after`, an envelope's `sequence` should be [`Counts::emitted`] plus one.
    pub fn emit_raw(&self, id: &str, body: impl Into<Bytes>) -> Event {
        #[derive(Default, serde::Deserialize)]
        struct EventType {
            event_type: String,
        }
        let body = body.into();
        let EventType { event_type } = serde_json::from_slice(&body).unwrap_or_default();
        let fields = EventFields {
            id: id.into(),
            event_type: event_type.into(),
            conversation_id: None,
            message_id: None,
            created_at: Millis::now(),
        };
        self.update(|state| state.enqueue(fields, body))
    }
}

impl AgentState {
    pub fn emit_data(
        &mut self,
        event_type: &str,
        conversation_id: Option<Arc<str>>,
        data: &Value,
    ) -> Event {
        let fields = EventFields {
            id: self.new_id("evt"),
            event_type: event_type.into(),
            conversation_id,
            message_id: None,
            created_at: Millis(self.tick(Millis::now()).0 + STAMPED_LATER_MS),
        };
        let body = self.envelope(&fields, data);
        self.enqueue(fields, body.into())
    }

    /// Emits `message.received` for a person's message, `message.sent` for the agent's.
    pub fn emit_message(
        &mut self,
        location: MessageLocation,
        invocation: Option<&str>,
        key: Option<&str>,
    ) -> Event {
        let (chat, message) = self.chats.at(location);
        let fields = EventFields {
            id: self.new_id("evt"),
            event_type: if message.from_agent { SENT.clone() } else { RECEIVED.clone() },
            conversation_id: Some(chat.id.clone()),
            message_id: Some(message.id.clone()),
            created_at: Millis(message.created_at.0 + STAMPED_LATER_MS),
        };
        let data = fmt::from_fn(|out| {
            let json = self.message_json(location);
            match (self.generation(), invocation) {
                (Generation::Current, _) => self.write_message_event(out, chat, message, key),
                (_, None) => write!(out, r#"{{"message":{json}}}"#),
                (_, Some(id)) => write!(out, r#"{{"message":{json},"invocation_id":"{id}"}}"#),
            }
        });
        let body = self.envelope(&fields, data);
        self.enqueue(fields, body.into())
    }

    fn envelope(&self, fields: &EventFields, data: impl Display) -> Box<[u8]> {
        let EventFields { id, created_at, .. } = fields;
        let (agent, options) = (&self.id, self.options());
        let event_type = Value::from(&*fields.event_type);
        let own_fields = fmt::from_fn(|out| match options.generation {
            Generation::Current => {
                let trace = ids::trace_id();
                write!(
                    out,
                    r#""api_version":"v1","webhook_version":"2026-08-30","trace_id":"{trace}","#
                )
            }
            Generation::Cursor => Ok(()),
            Generation::After => write!(
                out,
                r#""sequence":{},"{}":{},"{}":"2026-08-27","#,
                self.events.len() + 1,
                options.id_field(),
                Value::from(fields.conversation_id.as_deref()),
                if options.says_chat() { "webhook_version" } else { "schema_version" },
            ),
        });
        let mut body = String::with_capacity(1024);
        let _infallible = write!(
            body,
            r#"{{"event_type":{event_type}, "event_id":"{id}","agent_id" :"{agent}",{own_fields}"created_at":"{created_at}","data":{data},"sim":[1.50,"\u00e9\/"] }}"#
        );
        body.into_bytes().into()
    }

    fn write_message_event(
        &self,
        out: &mut fmt::Formatter<'_>,
        chat: &StoredChat,
        message: &StoredMessage,
        key: Option<&str>,
    ) -> fmt::Result {
        let (id, created_at) = (&message.id, message.created_at);
        let (from_agent, parts) = (message.from_agent, &message.parts);
        let (chat_id, is_group) = (&chat.id, chat.is_group());
        let direction = if from_agent { "outbound" } else { "inbound" };
        let (sender, reply_to) = (self.sender(chat, message), reply_to(message));
        let key = Value::from(key);
        write!(
            out,
            r#"{{"id":"{id}","direction":"{direction}","idempotency_key":{key},"chat":{{"id":"{chat_id}","is_group":{is_group}}},"sender_handle":{sender},"#
        )?;
        if !self.options().early_revision {
            write!(
                out,
                r#""chat_id":"{chat_id}","from_handle":{sender},"is_from_me":{from_agent},"#
            )?;
        }
        write!(
            out,
            r#""parts":{parts},"reply_to":{reply_to},"sent_at":"{created_at}","read_at":null}}"#
        )
    }

    /// A message as history and the answer to a send show it.
    pub fn message_json(&self, location: MessageLocation) -> impl Display {
        fmt::from_fn(move |out| {
            let (chat, message) = self.chats.at(location);
            let (id, created_at) = (&message.id, message.created_at);
            let (from_agent, parts) = (message.from_agent, &message.parts);
            let (id_field, chat_id) = (self.options().id_field(), &chat.id);
            let (sender, reply_to) = (self.sender(chat, message), reply_to(message));
            write!(
                out,
                r#"{{"id":"{id}","{id_field}":"{chat_id}","is_from_me":{from_agent},"parts":{parts},"reply_to":{reply_to},"created_at":"{created_at}","#
            )?;
            if self.generation() == Generation::Current {
                return write!(
                    out,
                    r#""from_handle":{sender},"is_system_message":false,"delivery_status":"delivered","sent_at":"{created_at}","updated_at":"{created_at}"}}"#
                );
            }
            let text = Value::from(text_of(&serde_json::from_str(parts).unwrap_or_default()));
            match (self.generation(), self.options().says_chat()) {
                (_, true) => write!(out, r#""sender_handle":{sender},"text":{text},"#),
                (Generation::After, _) => {
                    write!(out, r#""kind":"message","sender":{sender},"fallback_text":{text},"#)
                }
                _ => write!(out, r#""sender":{sender},"fallback_text":{text},"#),
            }?;
            write!(out, r#""sequence":{},"status":"sent"}}"#, location.message + 1)
        })
    }

    fn sender(&self, chat: &StoredChat, message: &StoredMessage) -> impl Display {
        fmt::from_fn(move |out| {
            let (kind, id, handle) = match chat.people.first() {
                Some(person) if !message.from_agent => ("user", &person.id, &person.quoted_handle),
                _ => ("agent", &self.id, &self.quoted_handle),
            };
            match self.options().says_chat() {
                true => write!(out, r#"{{"id":"{id}","handle":{handle},"kind":"{kind}"}}"#),
                false => write!(out, r#"{{"kind":"{kind}","id":"{id}"}}"#),
            }
        })
    }

    /// A conversation's members on `current`, the agent first.
    pub fn handles(&self, chat: &StoredChat) -> impl Display {
        fmt::from_fn(move |out| {
            write!(
                out,
                r#"[{{"id":"{}","handle":"{}","kind":"agent","is_me":true,"joined_at":"{}"}}"#,
                self.id,
                self.handle,
                chat.joined_at.unwrap_or(chat.created_at)
            )?;
            for person in &chat.people {
                write!(
                    out,
                    r#",{{"id":"{}","handle":{},"kind":"user","is_me":false}}"#,
                    person.id, person.quoted_handle
                )?;
            }
            out.write_char(']')
        })
    }

    /// A conversation as the list shows it.
    pub fn chat_json(&self, chat: &StoredChat) -> impl Display {
        fmt::from_fn(move |out| {
            let (id, is_group) = (&chat.id, chat.is_group());
            let (created_at, updated_at) = (chat.created_at, chat.updated_at());
            write!(out, r#"{{"id":"{id}","created_at":"{created_at}","#)?;
            if self.generation() == Generation::Current {
                let handles = self.handles(chat);
                return write!(
                    out,
                    r#""display_name":null,"handles":{handles},"is_group":{is_group},"updated_at":"{updated_at}"}}"#
                );
            }
            let kind = if is_group { "group" } else { "direct" };
            let last = chat.messages.last();
            let last = Value::from(last.map(|message| message.created_at.to_string()));
            write!(
                out,
                r#""kind":"{kind}","last_sequence":{},"last_message_at":{last}}}"#,
                chat.messages.len()
            )
        })
    }
}

fn reply_to(message: &StoredMessage) -> impl Display {
    fmt::from_fn(|out| match &message.reply_to {
        Some(id) => write!(out, r#"{{"message_id":"{id}"}}"#),
        None => out.write_str("null"),
    })
}

/// The text parts of any API version, joined by newlines.
pub fn text_of(parts: &Value) -> String {
    let parts = parts.as_array().into_iter().flatten();
    let texts = parts.filter(|part| part["type"] == "text");
    texts
        .filter_map(|part| part["value"].as_str().or(part["text"].as_str()))
        .collect::<Vec<_>>()
        .join("\n")
}

/// A JSON array of things that display as JSON.
pub fn array(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    format!("[{}]", items.join(","))
}
