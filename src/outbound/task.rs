//! One command on its way to Relay, and what may end its waiting.

use std::pin::Pin;

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::command::{Command, Failure};
use crate::term::Term;

pub struct Task<'a> {
    pub term: &'a Term,
    pub command: &'a Command,
    pub key: &'a str,
    /// Whether a successor would use the same key.
    pub key_lasts: bool,
    pub conversation: &'a str,
    pub traceparent: Option<&'a str>,
}

/// Why a command was not performed.
#[derive(Clone)]
pub enum Unsent {
    Failed(Failure),
    /// The term is ending. The command stays in the broker.
    Interrupted,
}

impl From<Failure> for Unsent {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// What may cut a task's next wait short.
#[derive(Clone, Copy)]
pub struct Deadline<'a> {
    expires_at: Option<Timestamp>,
    stop: Option<&'a CancellationToken>,
}

impl Task<'_> {
    /// `done` of its requests have succeeded, and the next may have been tried before.
    pub fn deadline(&self, done: usize, retrying: bool) -> Deadline<'_> {
        let begun = done > 0 || retrying;
        Deadline {
            // Once part of a long text has gone, the rest follows it.
            expires_at: self.command.expires_at.filter(|_| done == 0),
            // Under another key, a successor would send again what may have arrived.
            stop: (self.key_lasts || !begun).then_some(&self.term.stop),
        }
    }
}

impl Deadline<'_> {
    /// Awaits `wait`, unless the term is stopped or the command expires first.
    /// Boxed, so that a request in flight does not carry the room for its waits.
    pub fn limit<T>(
        self,
        wait: impl Future<Output = T>,
    ) -> Pin<Box<impl Future<Output = Result<T, Unsent>>>> {
        Box::pin(self.race(wait))
    }

    async fn race<T>(self, wait: impl Future<Output = T>) -> Result<T, Unsent> {
        let expired = OptionFuture::from(self.expires_at.map(|expires_at| async move {
            if let Ok(left) = expires_at.duration_since(Timestamp::now()).try_into() {
                sleep(left).await;
            }
            Failure::new(
                "expired",
                format!("Relay had not confirmed it by {expires_at}"),
            )
        }));
        let stopped = OptionFuture::from(self.stop.map(CancellationToken::cancelled));
        tokio::select! {
            biased;
            Some(failure) = expired => Err(failure.into()),
            Some(()) = stopped => Err(Unsent::Interrupted),
            waited = wait => Ok(waited),
        }
    }
}
