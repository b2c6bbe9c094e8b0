//! The handle through which a person writes to an agent.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::agent::Agent;
use super::api::attachment;
use super::ids::Millis;
use super::options::Generation;
use super::record::{Event, Sent, What};
use super::state::AgentState;
use super::state::chats::{ChatMember, MessageLocation, StoredChat, StoredMessage};
use super::state::rate_window::RateWindow;
use crate::util::clock;

/// One conversation of one agent. Clones are cheap.
#[derive(Clone)]
pub struct Conversation {
    agent: Agent,
    index: usize,
    id: Arc<str>,
}

impl Agent {
    /// The direct conversation with the person whose handle is `name`, made if need be.
    pub fn conversation(&self, name: &str) -> Conversation {
        Conversation::open(self, name, false)
    }

    /// The group of this name, made if need be.
    pub fn group(&self, name: &str) -> Conversation {
        Conversation::open(self, name, true)
    }
}

impl Conversation {
    pub(super) fn open(agent: &Agent, name: &str, group: bool) -> Self {
        agent.update(|state| {
            let index = state.chats.named(name).unwrap_or_else(|| match group {
                true => state.start_chat(name, &[&format!("{name}-1"), &format!("{name}-2")]),
                false => state.start_chat(name, &[name]),
            });
            Self { agent: agent.clone(), index, id: state.chats.all[index].id.clone() }
        })
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// The person writes: the message goes into history, and the agent gets `message.received`.
    pub fn say(&self, text: &str) -> Event {
        self.say_at(text, clock::now())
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
            state.add_to_history(self.index, parts, Millis::now());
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
        self.agent.update(|state| state.emit_data(event_type, Some(self.id.clone()), data))
    }

    /// What the agent sent here, in order.
    pub fn transcript(&self) -> Vec<Sent> {
        self.agent.read(|state| {
            let sends = state.chats.all[self.index].sends.iter();
            sends.map(|&index| state.transcript[index].clone()).collect()
        })
    }

    /// While on, the conversation is listed, but reading its messages gets 403.
    pub fn hide_history(&self, on: bool) {
        self.agent.update(|state| state.chats.all[self.index].unreadable = on);
    }
}

impl AgentState {
    pub fn start_chat(&mut self, name: &str, handles: &[&str]) -> usize {
        let person = |&handle| ChatMember {
            id: self.new_id("usr"),
            quoted_handle: serde_json::Value::from(handle).to_string(),
        };
        let chat = StoredChat {
            id: self.new_id("cnv"),
            name: name.into(),
            people: handles.iter().map(person).collect(),
            created_at: Millis::now(),
            joined_at: None,
            messages: Vec::new(),
            sends: Vec::new(),
            invocations: HashSet::new(),
            rate_window: RateWindow::default(),
            unreadable: false,
        };
        self.chats.add(chat)
    }

    /// Stores a person's message in history.
    fn add_to_history(&mut self, chat: usize, parts: Box<str>, time: Millis) -> MessageLocation {
        let created_at = self.tick(time);
        let message = StoredMessage {
            id: self.new_id("msg"),
            created_at,
            from_agent: false,
            parts,
            reply_to: None,
        };
        let began = &mut self.chats.all[chat].created_at;
        *began = created_at.min(*began);
        self.chats.store(chat, message)
    }

    /// Stores a person's message and emits its event.
    fn receive(&mut self, chat: usize, parts: Box<str>, time: Millis) -> Event {
        let location = self.add_to_history(chat, parts, time);
        let invokes = self.generation() == Generation::Cursor && self.chats.all[chat].is_group();
        let invocation = invokes.then(|| self.new_id("inv"));
        self.chats.all[chat].invocations.extend(invocation.clone());
        self.emit_message(location, invocation.as_deref(), None)
    }
}
