//! Limits how many sends count as replies. A broadcast to people who have all written lately, or
//! a bot in a loop, would otherwise use up the room that is left for a reply.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

/// Relay takes no more than this from one conversation at once.
pub const LONGEST_REPLY: usize = 10;
/// An agent gets as many as Relay's rate allows, and can save them up for a moment.
const ONE_EVERY: Duration = Duration::from_millis(33);
const SAVED_FOR: Duration = Duration::from_secs(2);

/// For each agent, when its allowance will be whole again.
#[derive(Default)]
pub struct ReplyAllowances(HashMap<Arc<str>, Instant>);

impl ReplyAllowances {
    pub fn take(&mut self, agent: &Arc<str>) -> bool {
        let now = Instant::now();
        let whole_at = self.0.entry(agent.clone()).or_insert(now);
        let is_left = *whole_at < now + SAVED_FOR;
        if is_left {
            *whole_at = now.max(*whole_at) + ONE_EVERY;
        }
        is_left
    }
}
