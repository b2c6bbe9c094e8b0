//! An event's life: emitted, delivered, then acknowledged or lost.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::ids::{Millis, instant_now};
use super::options::Generation;
use super::record::{Event, Via, What};
use super::state::AgentState;
use super::state::sockets::SocketCommand;

/// An event's fields, apart from its body.
pub struct EventFields {
    pub id: Arc<str>,
    pub event_type: Arc<str>,
    pub conversation_id: Option<Arc<str>>,
    pub message_id: Option<Arc<str>>,
    pub created_at: Millis,
}

impl AgentState {
    pub fn enqueue(&mut self, fields: EventFields, body: Bytes) -> Event {
        let event = Event {
            index: self.events.len(),
            id: fields.id,
            event_type: fields.event_type,
            conversation_id: fields.conversation_id,
            message_id: fields.message_id,
            body,
            created_at: fields.created_at.timestamp(),
            emitted: instant_now(),
            delivered: None,
            deliveries: 0,
            acknowledged: None,
            lost: false,
        };
        self.events.push(event.clone());
        self.counts.emitted += 1;
        self.route(event.index);
        event
    }

    fn route(&mut self, index: usize) {
        if !self.webhooks.subscriptions.is_empty() {
            self.queue_for_webhooks(index);
        } else if self.generation() == Generation::Current {
            self.queue_for_sockets(index);
        }
        self.changed = true;
    }

    /// Queues the pending events for whichever transport applies now.
    pub fn reroute(&mut self) {
        self.sockets.queue.clear();
        self.sockets.full_sync_through = None;
        self.webhooks.abandon();
        for index in self.pending() {
            self.route(index);
        }
        self.changed = true;
    }

    pub fn pending(&self) -> Vec<usize> {
        let unsettled = self.events.iter().skip(self.settled);
        unsettled.filter(|event| event.is_pending()).map(|event| event.index).collect()
    }

    pub fn deliver(&mut self, index: usize, via: Via, now: Instant) -> Bytes {
        let event = &mut self.events[index];
        event.deliveries += 1;
        self.counts.deliveries += 1;
        if event.delivered.is_none() {
            event.delivered = Some(now);
            self.counts.delivered += 1;
        }
        self.announce(|| What::Delivered(self.events[index].clone(), via));
        self.events[index].body.clone()
    }

    pub fn acknowledge(&mut self, index: usize, via: Via, now: Instant) {
        let event = &mut self.events[index];
        if event.acknowledged.is_some() {
            return;
        }
        event.acknowledged = Some((now, via));
        self.counts.acknowledged += 1;
        self.counts.lost -= usize::from(std::mem::take(&mut event.lost));
        self.announce(|| What::Acknowledged(self.events[index].clone(), via));
        if self.options().frugal && self.generation() != Generation::After {
            self.events[index].body = Bytes::new();
        }
        self.settle();
    }

    pub fn lose(&mut self, index: usize) {
        if self.events[index].is_pending() {
            self.events[index].lost = true;
            self.counts.lost += 1;
            self.announce(|| What::Lost(self.events[index].clone()));
            self.settle();
        }
    }

    fn settle(&mut self) {
        while let Some(event) = self.events.get(self.settled)
            && !event.is_pending()
        {
            self.settled += 1;
        }
    }

    pub fn acknowledge_elsewhere(&mut self) -> Vec<Event> {
        if self.generation() == Generation::After || !self.webhooks.subscriptions.is_empty() {
            return Vec::new();
        }
        let pending = self.pending();
        pending.iter().for_each(|&index| self.lose(index));
        self.close_all_sockets(&SocketCommand::Close(1012));
        self.sockets.acked_through += self.sockets.queue.drain(..).len() as u64;
        self.sockets.full_sync_through = None;
        // Relay removes the events that the other consumer has acknowledged.
        let (polls, end) = (&mut self.polls, self.events.len());
        (polls.acknowledged, polls.expired_through, polls.gap) = (end, end, false);
        polls.highest_delivered = polls.highest_delivered.max(end);
        let taken = pending.into_iter().map(|index| self.events[index].clone());
        taken.collect()
    }

    /// Drops every pending event, as if its retention had passed. Returns how many.
    pub fn expire(&mut self) -> usize {
        let pending = self.pending();
        if pending.is_empty() {
            return 0;
        }
        for &index in &pending {
            self.lose(index);
        }
        self.webhooks.abandon();
        self.demand_full_sync();
        self.polls.expired_through = self.events.len();
        self.polls.gap = true;
        self.changed = true;
        pending.len()
    }
}
