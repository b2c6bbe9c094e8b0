//! Relay's rate limits.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    Generation, Route,
    api::refusal::{RATE_LIMITED, Refusal},
    state::State,
};

/// When the requests that still count were made.
#[derive(Default)]
pub struct Budget(VecDeque<Instant>);

/// An agent's budgets; each conversation has one more.
#[derive(Default)]
pub struct Budgets {
    sends: Budget,
    reactions: Budget,
    typing: Budget,
    receipts: Budget,
}

#[derive(Clone, Copy)]
enum Limit {
    Sliding(usize, Duration),
    Fixed(usize, Duration),
}

const TEN_SECONDS: Duration = Duration::from_secs(10);
const MINUTE: Duration = Duration::from_secs(60);

impl Budget {
    /// How long until there is room, if there is none now.
    fn wait(&mut self, limit: Limit, now: Instant) -> Option<Duration> {
        let (Limit::Sliding(count, period) | Limit::Fixed(count, period)) = limit;
        while self.0.front().is_some_and(|&oldest| oldest + period <= now) {
            match limit {
                Limit::Sliding(..) => drop(self.0.pop_front()),
                Limit::Fixed(..) => self.0.clear(),
            }
        }
        let oldest = *self.0.front()?;
        (self.0.len() >= count).then(|| oldest + period - now)
    }
}

impl State {
    /// Counts a request against its limits, or refuses it and counts nothing.
    pub fn spend(&mut self, route: Route, chat: usize) -> Result<(), Refusal> {
        if !self.options().rate_limits {
            return Ok(());
        }
        let current = self.generation() == Generation::Current;
        let (chat, agent) = (&mut self.chats.all[chat].budget, &mut self.budgets);
        let mut budgets = match (current, route) {
            (true, Route::Send) => {
                vec![
                    (chat, Limit::Sliding(10, TEN_SECONDS)),
                    (&mut agent.sends, Limit::Sliding(300, TEN_SECONDS)),
                ]
            }
            (false, Route::Send) => vec![(chat, Limit::Fixed(30, TEN_SECONDS))],
            (false, Route::React) => vec![(&mut agent.reactions, Limit::Fixed(120, MINUTE))],
            (false, Route::Typing) => vec![(&mut agent.typing, Limit::Fixed(120, MINUTE))],
            (false, Route::Read) => vec![(&mut agent.receipts, Limit::Fixed(240, MINUTE))],
            _ => Vec::new(),
        };
        let now = Instant::now();
        if let Some(wait) = budgets
            .iter_mut()
            .filter_map(|(budget, limit)| budget.wait(*limit, now))
            .max()
        {
            self.counts.rate_limited += 1;
            return Err(RATE_LIMITED
                .because("Too many requests.")
                .retry_after(Some(wait.as_secs() + 1)));
        }
        for (budget, _) in budgets {
            budget.0.push_back(now);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fixed_window_empties_at_once_and_a_sliding_one_request_by_request() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let spent = || Budget([at(0), at(8), at(9)].into());

        assert_eq!(
            spent().wait(Limit::Fixed(2, TEN_SECONDS), at(9)),
            Some(Duration::from_secs(1))
        );
        assert_eq!(spent().wait(Limit::Fixed(2, TEN_SECONDS), at(10)), None);
        assert_eq!(
            spent().wait(Limit::Sliding(2, TEN_SECONDS), at(10)),
            Some(Duration::from_secs(8))
        );
    }
}
