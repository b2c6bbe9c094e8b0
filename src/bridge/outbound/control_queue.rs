//! Paces `cancel` and `list` commands. Each may walk through a whole backlog, on the thread that
//! also sends replies and renews the lease.

use std::collections::VecDeque;

use tokio::time::{Instant, sleep_until};

use super::cancel_and_list::ControlCommand;
use super::command_record::CommandNumber;

const MAX_RUNNING: usize = 64;
/// After one has been applied, other work gets this many times as long.
const PAUSE_FACTOR: u32 = 3;

#[derive(Default)]
pub struct ControlQueue {
    waiting: VecDeque<CommandNumber>,
    running: usize,
    resolved: VecDeque<Box<ControlCommand>>,
    paused_until: Option<Instant>,
}

impl ControlQueue {
    pub fn push(&mut self, number: CommandNumber) {
        self.waiting.push_back(number);
    }

    /// The next one to fetch and resolve. Call [`Self::end`] when it is over.
    pub fn start(&mut self) -> Option<CommandNumber> {
        let number = self.waiting.pop_front_if(|_| self.running < MAX_RUNNING)?;
        self.running += 1;
        Some(number)
    }

    pub fn end(&mut self) {
        self.running -= 1;
    }

    pub fn push_resolved(&mut self, control: Box<ControlCommand>) {
        self.resolved.push_back(control);
    }

    /// The next one to apply, or `None` if none is resolved. Cancel-safe.
    pub async fn next_resolved(&mut self) -> Option<Box<ControlCommand>> {
        self.resolved.front()?;
        if let Some(until) = self.paused_until {
            sleep_until(until).await;
        }
        self.resolved.pop_front()
    }

    pub fn note_applied(&mut self, began_at: Instant) {
        self.paused_until = Some(Instant::now() + began_at.elapsed() * PAUSE_FACTOR);
    }
}
