//! Conversations and their messages.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use super::{Event, Generation, ids::Millis, rate::Budget, state::State};

#[derive(Default)]
pub struct Chats {
    pub all: Vec<Chat>,
    by_id: HashMap<Arc<str>, usize>,
    by_name: HashMap<Arc<str>, usize>,
    messages: HashMap<Arc<str>, Place>,
}

pub struct Chat {
    pub id: Arc<str>,
    pub name: Arc<str>,
    /// Never empty. The first one does the talking.
    pub people: Vec<Person>,
    pub created_at: Millis,
    /// When the agent joined, if that was after the chat began.
    pub joined_at: Option<Millis>,
    pub messages: Vec<Message>,
    /// Indexes into the agent's transcript.
    pub sends: Vec<usize>,
    /// On `cursor`, the permissions to answer in a group that are still unused.
    pub invocations: HashSet<Arc<str>>,
    pub budget: Budget,
    pub unreadable: bool,
}

pub struct Person {
    pub id: Arc<str>,
    /// The handle, as a JSON string.
    pub quoted_handle: String,
}

pub struct Message {
    pub id: Arc<str>,
    pub created_at: Millis,
    pub from_agent: bool,
    /// A JSON array.
    pub parts: Box<str>,
    pub reply_to: Option<Arc<str>>,
}

/// Where a message is.
#[derive(Clone, Copy)]
pub struct Place {
    pub chat: usize,
    pub message: usize,
}

impl Chats {
    pub fn with_id(&self, id: &str) -> Option<usize> {
        self.by_id.get(id).copied()
    }

    pub fn named(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    pub fn locate(&self, message_id: &str) -> Option<Place> {
        self.messages.get(message_id).copied()
    }

    pub fn at(&self, place: Place) -> (&Chat, &Message) {
        let chat = &self.all[place.chat];
        (chat, &chat.messages[place.message])
    }

    pub fn store(&mut self, chat: usize, message: Message) -> Place {
        let messages = &mut self.all[chat].messages;
        let place = Place {
            chat,
            message: messages.len(),
        };
        self.messages.insert(message.id.clone(), place);
        messages.push(message);
        place
    }
}

impl Chat {
    pub fn is_group(&self) -> bool {
        self.people.len() > 1
    }

    pub fn updated_at(&self) -> Millis {
        self.messages
            .last()
            .map_or(self.created_at, |message| message.created_at)
    }
}

impl State {
    pub fn start_chat(&mut self, name: &str, handles: &[&str]) -> usize {
        let person = |&handle| Person {
            id: self.mint("usr"),
            quoted_handle: serde_json::Value::from(handle).to_string(),
        };
        let chat = Chat {
            id: self.mint("cnv"),
            name: name.into(),
            people: handles.iter().map(person).collect(),
            created_at: Millis::now(),
            joined_at: None,
            messages: Vec::new(),
            sends: Vec::new(),
            invocations: HashSet::new(),
            budget: Budget::default(),
            unreadable: false,
        };
        let index = self.chats.all.len();
        self.chats.by_id.insert(chat.id.clone(), index);
        self.chats.by_name.insert(chat.name.clone(), index);
        self.chats.all.push(chat);
        index
    }

    /// Stores a person's message in history.
    pub fn record(&mut self, chat: usize, parts: Box<str>, time: Millis) -> Place {
        let created_at = self.tick(time);
        let message = Message {
            id: self.mint("msg"),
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
    pub fn receive(&mut self, chat: usize, parts: Box<str>, time: Millis) -> Event {
        let place = self.record(chat, parts, time);
        let invokes = self.generation() == Generation::Cursor && self.chats.all[chat].is_group();
        let invocation = invokes.then(|| self.mint("inv"));
        self.chats.all[chat].invocations.extend(invocation.clone());
        self.emit_message(place, invocation.as_deref(), None)
    }
}
