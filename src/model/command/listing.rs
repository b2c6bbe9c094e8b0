//! What the `cancel` and `list` commands answer, in their result's `response`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Cancelled {
    /// How many commands it ended.
    pub cancelled: u64,
    /// How many matching ones go on, because they have started.
    pub started: u64,
}

/// The unfinished commands that match a `list` command.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Listing {
    pub waiting: u64,
    /// How many of them have not started, which is how many a `cancel` would end.
    pub cancellable: u64,
    /// False if the bridge runs without its backlog, which a `cancel` needs.
    pub can_cancel: bool,
    pub agents: Groups,
    pub batches: Groups,
    pub conversations: Groups,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Groups {
    /// How many there are, listed or not.
    pub total: u64,
    /// The largest first, and of equal ones the oldest.
    pub largest: Vec<Group>,
}

/// The commands of one agent, or of one of its batches or conversations.
#[derive(Debug, Serialize, Deserialize)]
pub struct Group {
    pub agent: String,
    /// The batch's name, or the conversation's id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub waiting: u64,
    /// When the oldest was published. On RabbitMQ, when the bridge first read it.
    pub oldest: Timestamp,
}
