//! Keeps one agent under Relay's rate limits, for the agent and for each conversation.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::poll;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::rate_budget::RateBudget;
use super::schedule::{Priority, Turn};
use crate::relay::{Rate, Rates};

/// Relay has counted a request by the time it answers, or else by this long after its start.
const COUNTED_WITHIN: Duration = Duration::from_secs(5);

/// A rate, and the conversation that it applies to, if not to the whole agent.
type Scope = (Rate, Option<String>);

/// One agent's budgets. Only those in use take memory.
#[derive(Clone, Default)]
pub struct RateLimiter(Arc<Mutex<HashMap<Scope, Arc<RateBudget>>>>);

/// The right to make one request. Drop it when Relay has answered.
pub struct RatePermits {
    _answered: oneshot::Sender<()>,
}

/// Keeps a budget in use, from the wait for a permit until that permit returns.
struct Claim {
    limiter: RateLimiter,
    scope: Scope,
    budget: Arc<RateBudget>,
    has_permit: bool,
}

impl RateLimiter {
    /// The conversation's budget comes first, so that a busy one holds none of the agent's.
    pub async fn acquire(&self, rates: Rates, conversation: &str, turn: &Turn) -> RatePermits {
        let mut claims = Vec::new();
        if let Some(rate) = rates.per_conversation {
            // Within a conversation, only a batch has to leave room.
            let priority = Some(turn.priority()).filter(|&it| it == Priority::Batch);
            let scope = (rate, Some(conversation.to_owned()));
            let mut claim = pin!(self.claim(scope, priority.unwrap_or(Priority::Reply), turn));
            claims.push(match poll!(&mut claim) {
                Poll::Ready(claim) => claim,
                Poll::Pending => {
                    turn.leave_line();
                    claim.await
                }
            });
        }
        if let Some(rate) = rates.per_agent {
            claims.push(loop {
                let priority = turn.priority();
                tokio::select! {
                    biased;
                    claim = self.claim((rate, None), priority, turn) => break claim,
                    () = turn.promoted_from(priority) => {}
                }
            });
        }
        let (answered, answer) = oneshot::channel();
        if let Some(span) = claims.iter().map(|claim| claim.scope.0.per).max() {
            tokio::spawn(async move {
                timeout(COUNTED_WITHIN, answer).await.ok();
                sleep(span).await;
                drop(claims);
            });
        }
        RatePermits { _answered: answered }
    }

    async fn claim(&self, scope: Scope, priority: Priority, turn: &Turn) -> Claim {
        let budget = || Arc::new(RateBudget::new(scope.0, scope.1.is_some()));
        let budget = self.0.lock().entry(scope.clone()).or_insert_with(budget).clone();
        let mut claim = Claim { limiter: self.clone(), scope, budget, has_permit: false };
        claim.budget.take(priority, turn.is_crowded).await;
        claim.has_permit = true;
        claim
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.has_permit {
            self.budget.give_back();
        }
        let mut budgets = self.limiter.0.lock();
        // The map's reference, and this one.
        if Arc::strong_count(&self.budget) == 2 {
            budgets.remove(&self.scope);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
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
            limiter.acquire(rates, conversation, &Turn::new(Priority::Reply, None, false)).await;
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

    const SENDS: Rates = Rates {
        per_conversation: None,
        per_agent: Some(Rate { name: "send", count: 300, per: Duration::from_secs(10) }),
    };

    /// Sends one command after another for a minute, and returns when each went.
    async fn flood(limiter: &RateLimiter, priority: Priority, rates: Rates) -> Vec<Instant> {
        let (turn, mut sent) = (Turn::new(priority, None, false), Vec::new());
        let sending = async {
            loop {
                limiter.acquire(rates, "", &turn).await;
                sent.push(Instant::now());
            }
        };
        timeout(Duration::from_secs(60), sending).await.ok();
        sent
    }

    #[tokio::test(start_paused = true)]
    async fn a_backlog_gets_nine_tenths_and_leaves_room_for_replies() {
        for priority in [Priority::Recent, Priority::Normal, Priority::Batch] {
            let (limiter, reply) =
                (RateLimiter::default(), Turn::new(Priority::Reply, None, false));
            let replies = async {
                for _ in 0..30 {
                    sleep(Duration::from_secs(2)).await;
                    assert!(limiter.acquire(SENDS, "", &reply).now_or_never().is_some());
                }
            };
            let (sent, ()) = tokio::join!(flood(&limiter, priority, SENDS), replies);
            assert!((1550..=1621).contains(&sent.len()), "{priority:?}: {}", sent.len());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn replies_starve_no_backlog_and_a_batch_gets_only_what_is_spare() {
        let limiter = RateLimiter::default();
        let flood = |priority| flood(&limiter, priority, SENDS);
        let (replies, normal, batch) =
            tokio::join!(flood(Priority::Reply), flood(Priority::Normal), flood(Priority::Batch));
        assert!(replies.len() >= 1500 && normal.len() >= 140, "{}", normal.len());
        assert!(batch.len() <= 1, "{}", batch.len());

        let mut all = [replies, normal, batch].concat();
        all.sort();
        assert!(all.windows(301).all(|sent| sent[300] - sent[0] >= Duration::from_secs(10)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_batch_leaves_room_in_its_conversation() {
        let rates = Rates { per_conversation: rate(10), per_agent: None };
        let (limiter, unmarked) =
            (RateLimiter::default(), Turn::new(Priority::Normal, None, false));
        let overtakes = async {
            sleep(Duration::from_secs(25)).await;
            limiter.acquire(rates, "", &unmarked).now_or_never().is_some()
        };
        assert!(tokio::join!(flood(&limiter, Priority::Batch, rates), overtakes).1);
    }
}
