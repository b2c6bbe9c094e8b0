//! How far an agent's polls have got. A position is a count of the agent's events.

use std::collections::HashMap;

#[derive(Default)]
pub struct PollState {
    pub acknowledged: usize,
    pub highest_delivered: usize,
    pub expired_through: usize,
    /// Events have expired, and the client has not yet reconciled.
    pub gap: bool,
    /// The number of the newest poll. On `cursor` it evicts all earlier ones.
    pub poll_number: u64,
    /// By idempotency key: the expired cursor, and where to resume.
    pub reconciled: HashMap<String, (u64, usize)>,
}

impl PollState {
    pub fn expire_through(&mut self, position: usize) {
        self.expired_through = position;
        self.gap = true;
    }

    /// Another consumer has acknowledged these events, and Relay has removed them.
    pub fn remove_through(&mut self, position: usize) {
        (self.expired_through, self.gap) = (position, false);
        self.highest_delivered = self.highest_delivered.max(position);
        self.acknowledged = position;
    }

    pub fn roll_back(&mut self, position: usize) {
        self.highest_delivered = self.highest_delivered.min(position);
    }
}
