//! Names the queue that a command waits in. There is one per agent and conversation.

use std::sync::Arc;

/// The agent, by name if that is known, and the conversation.
pub type QueueKey = Arc<(String, String)>;
