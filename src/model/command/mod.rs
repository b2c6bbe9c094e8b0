//! Commands, which a bot publishes, and their results.

mod fields;
mod listing;
mod parse;
mod result;

use jiff::Timestamp;
use serde_json::value::RawValue;

pub use self::fields::Fields;
pub use self::listing::{Cancelled, Group, Groups, Listing};
pub use self::parse::{MAX_COMMAND_BYTES, parse};
pub use self::result::{CommandResult, Failure, Labels, Status};

/// A header that a sender may put on a command, to find the same one on its result.
pub const TICKET_HEADER: &str = "bridge-ticket";

#[derive(Debug)]
pub struct Command {
    pub action: Action,
    pub expires_at: Option<Timestamp>,
}

/// What a command must stay in order with: its conversation, or else its message or handles.
/// It is in lower case, because Relay may read a UUID or a handle in either.
pub fn conversation(labels: &Labels, command: Option<&Command>) -> Option<String> {
    let substitute = || match &command?.action {
        Action::React(reaction) => Some(reaction.message.as_str().to_owned()),
        Action::Send(SendMessage { recipient: SendTarget::Handles(handles), .. }) => {
            let mut handles: Vec<String> = handles.iter().map(|to| to.to_lowercase()).collect();
            handles.sort();
            Some(handles.join(" "))
        }
        _ => None,
    };
    let conversation = labels.conversation_id.clone().or_else(substitute)?;
    Some(conversation.to_lowercase())
}

#[derive(Debug)]
pub enum Action {
    Send(SendMessage),
    React(Reaction),
    Typing { conversation: PathSegment, started: bool, invocation_id: Option<String> },
    Read { conversation: PathSegment, message: Option<PathSegment> },
    Request(Request),
    Control(Control),
}

/// An action on the agent's earlier commands, which does not go to Relay. The command's `batch`
/// and conversation say which.
#[derive(Clone, Copy, Debug)]
pub enum Control {
    Cancel,
    /// Up to `limit` agents, batches and conversations each.
    List {
        limit: usize,
    },
}

#[derive(Debug)]
pub struct SendMessage {
    pub recipient: SendTarget,
    pub content: Content,
    pub reply_to: Option<Box<RawValue>>,
    pub silent: Option<bool>,
    pub invocation_id: Option<String>,
    pub fallback_text: Option<String>,
}

#[derive(Debug)]
pub enum SendTarget {
    Conversation(PathSegment),
    Handles(Vec<String>),
}

#[derive(Debug)]
pub enum Content {
    Text(String),
    /// Kept as written, so that no number is rounded and no new part type is refused.
    Parts(Box<RawValue>),
}

#[derive(Debug)]
pub struct Reaction {
    pub message: PathSegment,
    pub emoji: String,
    pub remove: bool,
    pub part_index: Option<u32>,
    pub part_id: Option<String>,
}

#[derive(Debug)]
pub struct Request {
    pub method: http::Method,
    pub path: Vec<PathSegment>,
    pub query: Option<String>,
    pub body: Option<Box<RawValue>>,
}

/// Text that stays one path segment, however a server on the way decodes or normalises it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathSegment(String);

impl PathSegment {
    pub fn new(text: &str) -> Option<Self> {
        let harmless = |c: char| !c.is_control() && !c.is_whitespace() && !r"/\%?#;".contains(c);
        let only_dots = text.chars().all(|c| c == '.');
        (text.len() <= 255 && !only_dots && text.chars().all(harmless)).then(|| Self(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}
