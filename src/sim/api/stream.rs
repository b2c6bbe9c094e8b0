//! What an agent's sockets share: the queue, the checkpoint, and the rules for moving it.

use std::{collections::VecDeque, time::Instant};

use serde_json::json;
use tokio::sync::mpsc;

use crate::sim::{Via, What, state::State};

#[derive(Default)]
pub struct Stream {
    pub acked_through: u64,
    /// The events after the checkpoint, in sequence.
    pub queue: VecDeque<usize>,
    pub full_sync_through: Option<u64>,
    sockets: Vec<Socket>,
    last_socket: u64,
}

struct Socket {
    id: u64,
    orders: mpsc::UnboundedSender<Order>,
    wish: Wish,
}

/// What a client asked for in its upgrade.
pub struct Wish {
    pub observe: bool,
    /// Empty means every type.
    pub event_types: Vec<String>,
}

/// What a socket's task is told to do.
#[derive(Clone)]
pub enum Order {
    Frame(String),
    Close(u16),
    Vanish,
}

/// Whether an error is fatal, and whether it is retryable.
fn severity(code: &str) -> (bool, bool) {
    let retryable = matches!(code, "ack_failed" | "delivery_failed");
    (retryable || code == "stale_connection", retryable)
}

pub fn error_frame(code: &str, message: &str) -> String {
    let (fatal, retryable) = severity(code);
    json!({"type": "error", "code": code, "message": message, "fatal": fatal, "retryable": retryable}).to_string()
}

impl Wish {
    fn destroys(&self, event_type: &str) -> bool {
        !self.observe
            && !self.event_types.is_empty()
            && !self.event_types.iter().any(|wanted| wanted == event_type)
    }
}

impl Stream {
    pub fn tell(&self, order: &Order) {
        for socket in &self.sockets {
            let _already_gone = socket.orders.send(order.clone());
        }
    }

    /// A dismissed socket may not read the queue or move the checkpoint.
    pub fn admits(&self, id: u64) -> bool {
        self.sockets.iter().any(|socket| socket.id == id)
    }
}

impl State {
    pub fn queue_for_sockets(&mut self, index: usize) {
        let event_type = &self.events[index].event_type;
        if self
            .stream
            .sockets
            .iter()
            .any(|socket| socket.wish.destroys(event_type))
        {
            self.lose(index);
        } else {
            self.stream.queue.push_back(index);
        }
    }

    pub fn admit_socket(&mut self, wish: Wish, orders: mpsc::UnboundedSender<Order>) -> u64 {
        if !wish.observe {
            self.counts.sockets_opened += 1;
            self.counts.most_sockets = self.counts.most_sockets.max(self.counts.sockets + 1);
            if self.stream.full_sync_through.is_none() && self.renumber(&wish) {
                self.dismiss_sockets(&Order::Close(1012));
            }
            self.counts.sockets += 1;
            self.announce(|| What::SocketOpened);
        }
        self.stream.last_socket += 1;
        let id = self.stream.last_socket;
        self.stream.sockets.push(Socket { id, orders, wish });
        id
    }

    /// Applies a new consumer's filter and the scripted renumbering; true if sequences changed.
    fn renumber(&mut self, wish: &Wish) -> bool {
        let queued = self.stream.queue.len();
        if !wish.event_types.is_empty() {
            for index in std::mem::take(&mut self.stream.queue) {
                match wish.destroys(&self.events[index].event_type) {
                    true => self.lose(index),
                    false => self.stream.queue.push_back(index),
                }
            }
        }
        // Past every sequence ever sent, so that it cannot be mistaken for a client's own ack.
        let shift = if self.switches.renumber && queued > 0 {
            queued as u64 + 1000
        } else {
            0
        };
        self.stream.acked_through += shift;
        shift > 0 || self.stream.queue.len() < queued
    }

    pub fn forget_socket(&mut self, id: u64) {
        let Some(place) = self
            .stream
            .sockets
            .iter()
            .position(|socket| socket.id == id)
        else {
            return;
        };
        if !self.stream.sockets.swap_remove(place).wish.observe {
            self.counts.sockets -= 1;
            self.announce(|| What::SocketClosed);
        }
    }

    pub fn dismiss_sockets(&mut self, order: &Order) {
        self.stream.tell(order);
        while let Some(socket) = self.stream.sockets.last() {
            self.forget_socket(socket.id);
        }
        self.news = true;
    }

    pub fn fail_sockets(&mut self, code: &str) {
        self.stream
            .tell(&Order::Frame(error_frame(code, "A scripted fault.")));
        if let (true, _) = severity(code) {
            self.dismiss_sockets(&Order::Close(1011));
        }
    }

    pub fn demand_full_sync(&mut self) {
        if !self.stream.queue.is_empty() {
            self.stream.full_sync_through =
                Some(self.stream.acked_through + self.stream.queue.len() as u64);
            self.dismiss_sockets(&Order::Close(1012));
        }
    }

    pub fn complete_full_sync(&mut self, through: u64) {
        self.stream
            .queue
            .drain(..(through - self.stream.acked_through) as usize);
        self.stream.acked_through = through;
        self.stream.full_sync_through = None;
        self.resynced();
    }

    pub fn checkpoint(&mut self, through: u64) {
        let now = Instant::now();
        while self.stream.acked_through < through
            && let Some(index) = self.stream.queue.pop_front()
        {
            self.stream.acked_through += 1;
            self.acknowledge(index, Via::Socket, now);
        }
        // The window of the other sockets has moved too.
        self.news |= self.stream.sockets.len() > 1;
    }
}
