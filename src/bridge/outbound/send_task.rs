//! One command on its way to Relay, and the deadline that bounds its waits.

use std::pin::Pin;

use futures_util::future::OptionFuture;
use jiff::Timestamp;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::backlog::Backlog;
use super::in_flight_requests::InFlightRequests;
use super::indicator::Indicator;
use super::job::Job;
use super::schedule::Turn;
use crate::bridge::term::Term;
use crate::model::command::{Command, Failure};
use crate::relay::ResponseBudget;
use crate::util::clock;

pub struct SendTask<'a> {
    pub term: &'a Term,
    pub backlog: &'a Backlog,
    pub in_flight: &'a InFlightRequests,
    pub responses: &'a ResponseBudget,
    pub job: &'a Job,
    pub turn: &'a Turn,
    pub command: &'a Command,
    pub key: &'a str,
    pub conversation: &'a str,
    pub traceparent: Option<&'a str>,
}

/// Why a command was not performed.
#[derive(Clone)]
pub enum Unsent {
    Failed(Failure),
    /// The command was cancelled. Or the term is ending, and it stays in the broker.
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
    indicator: Option<&'a Indicator>,
    turn: &'a Turn,
    stop: &'a CancellationToken,
}

impl SendTask<'_> {
    /// `done` of its requests have succeeded.
    pub fn deadline(&self, done: usize) -> Deadline<'_> {
        Deadline {
            // Once part of a long text has gone, the rest follows it.
            expires_at: self.command.expires_at.filter(|_| done == 0),
            indicator: self.job.indicator.as_ref(),
            turn: self.turn,
            stop: &self.term.stop,
        }
    }
}

impl Deadline<'_> {
    /// Awaits `wait`, unless the term is stopped or the command is no longer wanted.
    /// Boxed, so that a request in flight does not carry the memory for its waits.
    pub fn limit<T>(
        self,
        wait: impl Future<Output = T>,
    ) -> Pin<Box<impl Future<Output = Result<T, Unsent>>>> {
        Box::pin(self.race(wait))
    }

    async fn race<T>(self, wait: impl Future<Output = T>) -> Result<T, Unsent> {
        let expired = OptionFuture::from(self.expires_at.map(|expires_at| async move {
            if let Ok(left) = expires_at.duration_since(clock::now()).try_into() {
                sleep(left).await;
            }
            Failure::new(Failure::EXPIRED, format!("Relay had not confirmed it by {expires_at}"))
        }));
        let obsolete = OptionFuture::from(self.indicator.map(Indicator::obsolete));
        tokio::select! {
            biased;
            Some(failure) = expired => Err(failure.into()),
            Some(failure) = obsolete => Err(failure.into()),
            () = self.stop.cancelled() => Err(Unsent::Interrupted),
            () = self.turn.cancelled() => Err(Unsent::Interrupted),
            waited = wait => Ok(waited),
        }
    }
}
