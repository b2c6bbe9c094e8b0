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
