//! Broker to Relay: lanes, keys, pacing and results, for every broker and every generation.

mod attempts;
mod conclusion;
mod dispatcher;
mod finished;
mod health;
mod identity;
mod indicator;
mod intake;
mod job;
mod journal;
mod pace;
mod patience;
mod redelivery;
mod sender;
mod table;
mod task;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::attempts::Attempts;
use self::dispatcher::Dispatcher;
use self::finished::Finished;
use self::indicator::Indicators;
use self::journal::Journal;
use self::sender::Sender;
use crate::broker::{Destination, Result};
use crate::relay::AnswerBudget;
use crate::roster::Member;
use crate::term::Term;

/// What must outlast a term.
#[derive(Default)]
pub struct Outbound {
    /// By the agent's name.
    senders: Mutex<HashMap<String, Arc<Sender>>>,
    answers: AnswerBudget,
}

/// What the commands of one term share.
struct Context {
    term: Arc<Term>,
    outbound: Arc<Outbound>,
    journal: Journal,
    attempts: Attempts,
}

impl Outbound {
    fn sender(&self, member: &Arc<Member>) -> Arc<Sender> {
        let mut senders = self.senders.lock();
        let sender = senders.entry(member.config.name.clone());
        sender
            .or_insert_with(|| Arc::new(Sender::new(member.clone())))
            .clone()
    }

    /// Performs commands until the term is stopped.
    pub async fn run(self: Arc<Self>, term: Arc<Term>) -> Result<()> {
        let context = Arc::new(Context {
            journal: Journal::load(&term.state, term.config.outbound.window)?,
            attempts: Attempts::load(&term.state)?,
            term: term.clone(),
            outbound: self,
        });
        tokio::select! {
            ended = consume(&context) => ended,
            error = context.journal.table.keep_saving(&term.state) => Err(error),
            error = context.attempts.table.keep_saving(&term.state) => Err(error),
        }
    }
}

async fn consume(context: &Arc<Context>) -> Result<()> {
    let Context {
        term,
        journal,
        attempts,
        ..
    } = &**context;
    let indicators = Indicators::new(&term.session).await?;
    if term.session.broker().log().is_none() {
        journal.take_over(&term.state).await?;
    }
    let window = term.config.outbound.window;
    let (deliveries, commits) = term.session.consume(Destination::Commands, window).await?;
    let (finished, mut marker) = Finished::read_back(term, &commits.commit().await?).await?;

    let commit = || async {
        let requests = attempts.take_finished();
        let floor = commits.commit().await?;
        // A successor may be given these commands again, until the journal says that they are finished.
        if !requests.is_empty() {
            journal.table.flush().await;
        }
        attempts.remove(requests, &floor);
        Result::Ok(floor)
    };
    let drained = CancellationToken::new();
    let keep_committing = async {
        loop {
            tokio::select! {
                biased;
                () = journal.due() => journal.acknowledge(&commits).await?,
                due = commits.due(&drained) => if !due { return Ok(()) },
            }
            marker
                .advance(term, &finished, &commit().await?, false)
                .await?;
        }
    };
    let dispatch = async {
        let _drained = drained.drop_guard_ref();
        let (arrivals, reading) = intake::open(term, journal, deliveries);
        let dispatcher = Dispatcher::new(context, &commits, &finished, indicators);
        tokio::select! {
            ended = reading => ended,
            ended = dispatcher.run(arrivals) => ended,
        }
    };
    tokio::try_join!(dispatch, keep_committing)?;
    journal.acknowledge(&commits).await?;
    marker
        .advance(term, &finished, &commit().await?, true)
        .await?;
    tokio::join!(journal.table.flush(), attempts.table.flush());
    Ok(())
}
