//! An agent's conversations and their messages.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::rate_window::RateWindow;
use crate::sim::ids::Millis;

#[derive(Default)]
pub struct ChatStore {
    pub all: Vec<StoredChat>,
    by_id: HashMap<Arc<str>, usize>,
    by_name: HashMap<Arc<str>, usize>,
    messages: HashMap<Arc<str>, MessageLocation>,
}

pub struct StoredChat {
    pub id: Arc<str>,
    pub name: Arc<str>,
    /// Never empty. The first person writes all incoming messages.
    pub people: Vec<ChatMember>,
    pub created_at: Millis,
    /// When the agent joined, if that was after the chat began.
    pub joined_at: Option<Millis>,
    pub messages: Vec<StoredMessage>,
    /// Indexes into the agent's transcript.
    pub sends: Vec<usize>,
    /// On `cursor`, the permissions to answer in a group that are still unused.
    pub invocations: HashSet<Arc<str>>,
    pub rate_window: RateWindow,
    pub unreadable: bool,
}

pub struct ChatMember {
    pub id: Arc<str>,
    /// The handle, as a JSON string.
    pub quoted_handle: String,
}

pub struct StoredMessage {
    pub id: Arc<str>,
    pub created_at: Millis,
    pub from_agent: bool,
    /// A JSON array.
    pub parts: Box<str>,
    pub reply_to: Option<Arc<str>>,
}

/// The indexes of a conversation, and of a message in it.
#[derive(Clone, Copy)]
pub struct MessageLocation {
    pub chat: usize,
    pub message: usize,
}

impl ChatStore {
    pub fn with_id(&self, id: &str) -> Option<usize> {
        self.by_id.get(id).copied()
    }

    pub fn named(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    pub fn locate(&self, message_id: &str) -> Option<MessageLocation> {
        self.messages.get(message_id).copied()
    }

    pub fn at(&self, location: MessageLocation) -> (&StoredChat, &StoredMessage) {
        let chat = &self.all[location.chat];
        (chat, &chat.messages[location.message])
    }

    pub fn add(&mut self, chat: StoredChat) -> usize {
        let index = self.all.len();
        self.by_id.insert(chat.id.clone(), index);
        self.by_name.insert(chat.name.clone(), index);
        self.all.push(chat);
        index
    }

    pub fn store(&mut self, chat: usize, message: StoredMessage) -> MessageLocation {
        let messages = &mut self.all[chat].messages;
        let location = MessageLocation { chat, message: messages.len() };
        self.messages.insert(message.id.clone(), location);
        messages.push(message);
        location
    }
}

impl StoredChat {
    pub fn is_group(&self) -> bool {
        self.people.len() > 1
    }

    pub fn updated_at(&self) -> Millis {
        self.messages.last().map_or(self.created_at, |message| message.created_at)
    }
}
