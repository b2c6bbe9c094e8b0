//! The handle through which a person speaks.

use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Agent, Event, Generation, Sent, What, api::attachment, ids::Millis};

/// One conversation of one agent. Clones are cheap.
#[derive(Clone)]
pub struct Conversation {
    agent: Agent,
    index: usize,
    id: Arc<str>,
}

impl Conversation {
    pub(super) fn open(agent: &Agent, name: &str, group: bool) -> Self {
        agent.update(|state| {
            let index = state.chats.named(name).unwrap_or_else(|| match group {
                true => state.start_chat(name, &[&format!("{name}-1"), &format!("{name}-2")]),
                false => state.start_chat(name, &[name]),
            });
            Self {
                agent: agent.clone(),
                index,
                id: state.chats.all[index].id.clone(),
            }
        })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// The person writes: the message goes into history, and the agent gets `message.received`.
    pub fn say(&self, text: &str) -> Event {
        self.say_at(text, Timestamp::now())
    }

    /// Like [`say`](Self::say), back-dated. An agent's clock only moves forward, so say old
    /// messages first: a time that is not past the previous one becomes that one plus 1 ms.
    pub fn say_at(&self, text: &str, time: Timestamp) -> Event {
        self.write(self.text_parts(text), text, Millis(time.as_millisecond()))
    }

    /// The person wrote before the agent joined: there is no event, and the agent's `joined_at`
    /// moves past the message. History shows it, as in a `current` group that does not hide it.
    pub fn say_before_joining(&self, text: &str) {
        let parts = self.text_parts(text).into();
        self.agent.update(|state| {
            state.record(self.index, parts, Millis::now());
            state.chats.all[self.index].joined_at = Some(state.tick(Millis::now()));
        });
    }

    fn text_parts(&self, text: &str) -> String {
        let current = self.agent.shared().options.generation == Generation::Current;
        let field = if current { "value" } else { "text" };
        format!(r#"[{{"type":"text", "{field}":{}}}]"#, Value::from(text))
    }

    /// The person sends this array of parts, unchecked.
    pub fn say_parts(&self, parts: &Value) -> Event {
        self.write(parts.to_string(), "", Millis::now())
    }

    /// The person sends a file, which the agent can then download.
    pub fn share_file(
        &self,
        filename: &str,
        content_type: &str,
        content: impl Into<Bytes>,
    ) -> Event {
        let part = attachment::received(&self.agent, filename, content_type, content.into());
        self.say_parts(&json!([part]))
    }

    fn write(&self, parts: String, text: &str, time: Millis) -> Event {
        self.agent.update(|state| {
            let event = state.receive(self.index, parts.into(), time);
            state.announce(|| What::Said {
                conversation: state.chats.all[self.index].name.clone(),
                text: text.into(),
                event: event.clone(),
            });
            event
        })
    }

    /// Emits an event of any type about this conversation. `data` goes out as given; on `after`
    /// the envelope names the conversation.
    pub fn emit(&self, event_type: &str, data: &Value) -> Event {
        self.agent
            .update(|state| state.emit_data(event_type, Some(self.id.clone()), data))
    }

    /// What the agent sent here, in order.
    pub fn transcript(&self) -> Vec<Sent> {
        self.agent.read(|state| {
            let sends = state.chats.all[self.index].sends.iter();
            sends
                .map(|&index| state.transcript[index].clone())
                .collect()
        })
    }

    /// While on, the conversation is listed, but reading its messages gets 403.
    pub fn hide_history(&self, on: bool) {
        self.agent
            .update(|state| state.chats.all[self.index].unreadable = on);
    }
}
