//! Staying under Relay's rate limits.
//!
//! A limit of N per span is N permits, each of which returns one span after its request. Unlike a
//! token bucket, that never allows more than N in any span, wherever Relay's own window starts.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use crate::relay::{Rate, Rates};

/// Relay has counted a request by the time it answers, or else by this long after its start.
const COUNTED_WITHIN: Duration = Duration::from_secs(5);

/// A rate, and the conversation that it applies to, if not to the whole agent.
type Scope = (Rate, Option<String>);

/// One agent's budgets. Only those in use take memory.
#[derive(Clone, Default)]
pub struct RateLimiter(Arc<Mutex<HashMap<Scope, Arc<Semaphore>>>>);

/// The right to make one request. Drop it when Relay has answered.
pub struct RatePermits {
    _answered: oneshot::Sender<()>,
}

struct Permit {
    limiter: RateLimiter,
    scope: Scope,
    held: Option<OwnedSemaphorePermit>,
}

impl RateLimiter {
    /// The conversation's budget comes first, so that a busy one holds none of the agent's.
    pub async fn acquire(&self, rates: Rates, conversation: &str) -> RatePermits {
        let per_conversation =
            rates.per_conversation.map(|rate| (rate, Some(conversation.to_owned())));
        let per_agent = rates.per_agent.map(|rate| (rate, None));
        let mut permits = Vec::new();
        for scope in per_conversation.into_iter().chain(per_agent) {
            permits.push(self.permit(scope).await);
        }
        let (answered, answer) = oneshot::channel();
        if let Some(span) = permits.iter().map(|permit| permit.scope.0.per).max() {
            tokio::spawn(async move {
                timeout(COUNTED_WITHIN, answer).await.ok();
                sleep(span).await;
                drop(permits);
            });
        }
        RatePermits { _answered: answered }
    }

    async fn permit(&self, scope: Scope) -> Permit {
        let budget = || Arc::new(Semaphore::new(scope.0.count));
        let budget = self.0.lock().entry(scope.clone()).or_insert_with(budget).clone();
        Permit { limiter: self.clone(), held: budget.acquire_owned().await.ok(), scope }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.held = None;
        let mut budgets = self.limiter.0.lock();
        if budgets.get(&self.scope).is_some_and(|budget| Arc::strong_count(budget) == 1) {
            budgets.remove(&self.scope);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::Instant;

    use super::*;

    fn rate(count: usize) -> Option<Rate> {
        let per = Duration::from_secs(10);
        Some(Rate { name: "send", count, per })
    }

    /// The second in which each conversation's request may start.
    async fn starts(limiter: &RateLimiter, conversations: &[&str]) -> Vec<u64> {
        let rates = Rates { per_conversation: rate(2), per_agent: rate(3) };
        let begun = Instant::now();
        let waits = conversations.iter().map(|conversation| async move {
            limiter.acquire(rates, conversation).await;
            begun.elapsed().as_secs()
        });
        join_all(waits).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_busy_conversation_waits_alone() {
        let starts = starts(&RateLimiter::default(), &["a", "a", "a", "a", "a", "b"]).await;
        assert_eq!(starts, [0, 0, 10, 10, 20, 0]);
    }

    #[tokio::test(start_paused = true)]
    async fn the_agents_budget_is_shared_and_nothing_is_kept_afterwards() {
        let limiter = RateLimiter::default();
        assert_eq!(starts(&limiter, &["a", "b", "c", "d"]).await, [0, 0, 0, 10]);
        sleep(Duration::from_secs(11)).await;
        assert!(limiter.0.lock().is_empty());
    }
}
