//! Broker to Relay: per-conversation queues, idempotency keys, rate limits and results.

mod agent_sender;
mod command_identity;
mod command_reader;
mod dispatcher;
mod executor;
mod finished_commands;
mod in_flight_requests;
mod indicator;
mod indicator_tracker;
mod job;
mod journal;
mod outcome;
mod paged_table;
mod queue_key;
mod rate_limiter;
mod redelivery;
mod retry_policy;
mod send_health;
mod send_task;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use self::dispatcher::Dispatcher;
use self::executor::Executor;
pub use self::executor::Senders;
use self::finished_commands::FinishedCommands;
use self::in_flight_requests::InFlightRequests;
use self::indicator_tracker::IndicatorTracker;
use self::journal::Journal;
use crate::bridge::term::Term;
use crate::broker::{Result, subscribe};

/// Performs commands until the term is stopped.
pub async fn run(term: Arc<Term>, senders: Arc<Senders>) -> Result<()> {
    let journal = Journal::load(&term.state, term.config.outbound.window)?;
    let executor = Arc::new(Executor {
        in_flight: InFlightRequests::load(&term.state)?,
        term: term.clone(),
        senders,
    });
    tokio::select! {
        biased;
        error = journal.table.keep_saving(&term.state) => Err(error),
        error = executor.in_flight.table.keep_saving(&term.state) => Err(error),
        ended = consume(&executor, &journal) => ended,
    }
}

async fn consume(executor: &Arc<Executor>, journal: &Journal) -> Result<()> {
    let (term, in_flight) = (&*executor.term, &executor.in_flight);
    let (commands, window) = (&term.destinations().commands, term.config.outbound.window);
    let indicators = IndicatorTracker::new(&term.session, commands).await?;
    if !term.session.has_log() {
        journal.take_over(&term.state).await?;
    }
    let (deliveries, commits) = subscribe(&term.session, commands, window).await?;
    let committed = commits.commit().await?;
    let (finished, mut checkpointer) = FinishedCommands::read_back(term, &committed).await?;

    let mut commit = async |is_last: bool| {
        let requests = in_flight.take_finished();
        let committed = commits.commit().await?;
        // A successor may be given these commands again, until the journal says that they are finished.
        if !requests.is_empty() {
            journal.table.flush().await;
        }
        in_flight.remove(requests, &committed);
        checkpointer.advance(term, &finished, &committed, is_last).await
    };
    let drained = CancellationToken::new();
    let keep_committing = async {
        loop {
            tokio::select! {
                biased;
                () = journal.due() => journal.acknowledge(&commits).await?,
                due = commits.due(&drained) => if !due { return Ok(()) },
            }
            commit(false).await?;
        }
    };
    let dispatch = async {
        let _drained = drained.drop_guard_ref();
        let (arrivals, reading) = command_reader::open(term, journal, deliveries);
        let dispatcher = Dispatcher::new(executor, journal, &commits, &finished, indicators);
        tokio::select! {
            biased;
            ended = reading => ended,
            ended = dispatcher.run(arrivals) => ended,
        }
    };
    tokio::try_join!(dispatch, keep_committing)?;
    journal.acknowledge(&commits).await?;
    commit(true).await?;
    tokio::join!(journal.table.flush(), in_flight.table.flush());
    Ok(())
}
