//! Applies Relay's rate limits.

use std::time::Duration;

use super::error::{ApiError, RATE_LIMITED};
use crate::sim::ids::instant_now;
use crate::sim::options::Generation;
use crate::sim::record::Route;
use crate::sim::state::AgentState;
use crate::sim::state::rate_window::RateLimit;

const TEN_SECONDS: Duration = Duration::from_secs(10);
const MINUTE: Duration = Duration::from_secs(60);

impl AgentState {
    /// Counts a request against its limits, or refuses it and counts nothing.
    pub fn check_rate_limits(&mut self, route: Route, chat: usize) -> Result<(), ApiError> {
        if !self.options().rate_limits {
            return Ok(());
        }
        let current = self.generation() == Generation::Current;
        let (chat, agent) = (&mut self.chats.all[chat].rate_window, &mut self.rate_windows);
        let mut rate_windows = match (current, route) {
            (true, Route::Send) => {
                vec![
                    (chat, RateLimit::Sliding(10, TEN_SECONDS)),
                    (&mut agent.sends, RateLimit::Sliding(300, TEN_SECONDS)),
                ]
            }
            (false, Route::Send) => vec![(chat, RateLimit::Fixed(30, TEN_SECONDS))],
            (false, Route::React) => vec![(&mut agent.reactions, RateLimit::Fixed(120, MINUTE))],
            (false, Route::Typing) => vec![(&mut agent.typing, RateLimit::Fixed(120, MINUTE))],
            (false, Route::Read) => vec![(&mut agent.receipts, RateLimit::Fixed(240, MINUTE))],
            _ => Vec::new(),
        };
        let now = instant_now();
        let waits = rate_windows.iter_mut().filter_map(|(window, limit)| window.wait(*limit, now));
        if let Some(wait) = waits.max() {
            self.counts.rate_limited += 1;
            let error = RATE_LIMITED.because("Too many requests.");
            return Err(error.retry_after(Some(wait.as_secs() + 1)));
        }
        for (rate_window, _) in rate_windows {
            rate_window.0.push_back(now);
        }
        Ok(())
    }
}
