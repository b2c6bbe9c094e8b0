//! What an agent's sockets share: the queue of events and the checkpoint.

use std::collections::VecDeque;

use tokio::sync::mpsc;

#[derive(Default)]
pub struct SocketState {
    pub acked_through: u64,
    /// The events after the checkpoint, in sequence.
    pub queue: VecDeque<usize>,
    pub full_sync_through: Option<u64>,
    pub open: Vec<OpenSocket>,
    pub last_socket: u64,
}

pub struct OpenSocket {
    pub id: u64,
    pub commands: mpsc::UnboundedSender<SocketCommand>,
    pub requested: SocketOptions,
}

/// What a client asked for in its upgrade.
pub struct SocketOptions {
    pub observe: bool,
    /// Empty means every type.
    pub event_types: Vec<String>,
}

/// An instruction to the task that serves a socket.
#[derive(Clone)]
pub enum SocketCommand {
    Frame(String),
    Close(u16),
    /// Cut the connection with no close frame.
    Cut,
}

impl SocketOptions {
    /// Relay deletes the events that a consuming socket has not subscribed to.
    pub fn filters_out(&self, event_type: &str) -> bool {
        !self.observe
            && !self.event_types.is_empty()
            && !self.event_types.iter().any(|wanted| wanted == event_type)
    }
}

impl SocketState {
    pub fn broadcast(&self, command: &SocketCommand) {
        for socket in &self.open {
            let _already_gone = socket.commands.send(command.clone());
        }
    }

    /// Whether the socket is still open. A closed one may not read the queue or move the
    /// checkpoint.
    pub fn is_open(&self, id: u64) -> bool {
        self.open.iter().any(|socket| socket.id == id)
    }
}
