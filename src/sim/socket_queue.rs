//! The rules by which sockets open and close, and move the agent's queue and checkpoint.

use serde_json::json;
use tokio::sync::mpsc;

use super::ids::instant_now;
use super::record::{Via, What};
use super::state::AgentState;
use super::state::sockets::{OpenSocket, SocketCommand, SocketOptions};

/// Whether an error is fatal, and whether it is retryable.
fn severity(code: &str) -> (bool, bool) {
    let retryable = matches!(code, "ack_failed" | "delivery_failed");
    (retryable || code == "stale_connection", retryable)
}

pub fn error_frame(code: &str, message: &str) -> String {
    let (fatal, retryable) = severity(code);
    json!({"type": "error", "code": code, "message": message, "fatal": fatal, "retryable": retryable}).to_string()
}

impl AgentState {
    pub fn queue_for_sockets(&mut self, index: usize) {
        let event_type = &self.events[index].event_type;
        let mut sockets = self.sockets.open.iter();
        if sockets.any(|socket| socket.requested.filters_out(event_type)) {
            self.lose(index);
        } else {
            self.sockets.queue.push_back(index);
        }
    }

    pub fn add_socket(
        &mut self,
        requested: SocketOptions,
        commands: mpsc::UnboundedSender<SocketCommand>,
    ) -> u64 {
        if !requested.observe {
            self.counts.sockets_opened += 1;
            self.counts.most_sockets = self.counts.most_sockets.max(self.counts.sockets + 1);
            if self.sockets.full_sync_through.is_none() && self.renumber(&requested) {
                self.close_all_sockets(&SocketCommand::Close(1012));
            }
            self.counts.sockets += 1;
            self.announce(|| What::SocketOpened);
        }
        self.sockets.last_socket += 1;
        let id = self.sockets.last_socket;
        self.sockets.open.push(OpenSocket { id, commands, requested });
        id
    }

    /// Applies a new socket's filter, and the scripted renumbering. Returns whether sequences
    /// changed.
    fn renumber(&mut self, requested: &SocketOptions) -> bool {
        let queued = self.sockets.queue.len();
        if !requested.event_types.is_empty() {
            for index in std::mem::take(&mut self.sockets.queue) {
                match requested.filters_out(&self.events[index].event_type) {
                    true => self.lose(index),
                    false => self.sockets.queue.push_back(index),
                }
            }
        }
        // Past every sequence ever sent, so that it cannot be mistaken for a client's own ack.
        let shift = if self.disruptions.renumber && queued > 0 { queued as u64 + 1000 } else { 0 };
        self.sockets.acked_through += shift;
        shift > 0 || self.sockets.queue.len() < queued
    }

    pub fn remove_socket(&mut self, id: u64) {
        let Some(index) = self.sockets.open.iter().position(|socket| socket.id == id) else {
            return;
        };
        if !self.sockets.open.swap_remove(index).requested.observe {
            self.counts.sockets -= 1;
            self.announce(|| What::SocketClosed);
        }
    }

    pub fn close_all_sockets(&mut self, command: &SocketCommand) {
        self.sockets.broadcast(command);
        while let Some(socket) = self.sockets.open.last() {
            self.remove_socket(socket.id);
        }
        self.changed = true;
    }

    pub fn fail_sockets(&mut self, code: &str) {
        self.sockets.broadcast(&SocketCommand::Frame(error_frame(code, "A scripted fault.")));
        if let (true, _) = severity(code) {
            self.close_all_sockets(&SocketCommand::Close(1011));
        }
    }

    pub fn demand_full_sync(&mut self) {
        if !self.sockets.queue.is_empty() {
            self.sockets.full_sync_through =
                Some(self.sockets.acked_through + self.sockets.queue.len() as u64);
            self.close_all_sockets(&SocketCommand::Close(1012));
        }
    }

    pub fn complete_full_sync(&mut self, through: u64) {
        self.sockets.queue.drain(..(through - self.sockets.acked_through) as usize);
        self.sockets.acked_through = through;
        self.sockets.full_sync_through = None;
        self.resynced();
    }

    pub fn checkpoint(&mut self, through: u64) {
        let now = instant_now();
        while self.sockets.acked_through < through
            && let Some(index) = self.sockets.queue.pop_front()
        {
            self.sockets.acked_through += 1;
            self.acknowledge(index, Via::Socket, now);
        }
        // The window of the other sockets has moved too.
        self.changed |= self.sockets.open.len() > 1;
    }
}
