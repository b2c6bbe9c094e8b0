//! Broker to Relay: the backlog, fair scheduling, idempotency keys, rate limits and results.

mod acknowledged_entries;
mod agent_sender;
mod backlog;
mod backlog_metrics;
mod cancel_and_list;
mod cancelled_results;
mod command_identity;
mod command_reader;
mod command_record;
mod committer;
mod control_queue;
mod dispatcher;
mod executor;
mod finished_commands;
mod in_flight_requests;
mod indicator;
mod indicator_tracker;
mod intake;
mod job;
mod journal;
mod listing;
mod outcome;
mod paged_table;
mod rate_budget;
mod rate_limiter;
mod retry_policy;
mod schedule;
mod send_health;
mod send_task;

use std::sync::Arc;

use futures_util::future::try_join;
use tokio_util::sync::CancellationToken;

use self::backlog::{Backlog, Recovery};
use self::committer::Committer;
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
    let backlog = Arc::new(Backlog::open(&term).await?);
    let journal = Arc::new(Journal::load(&term.state, backlog.window)?);
    let in_flight = Arc::new(InFlightRequests::load(&term.state)?);
    let consume = consume(&term, senders, backlog.clone(), journal.clone(), in_flight.clone());
    tokio::select! {
        biased;
        error = journal.table.keep_saving(&term.state) => Err(error),
        error = in_flight.table.keep_saving(&term.state) => Err(error),
        error = backlog.maintain(&term) => Err(error),
        error = term.recent_writers.keep_saving(&term.state) => Err(error),
        ended = consume => ended,
    }
}

async fn consume(
    term: &Arc<Term>,
    senders: Arc<Senders>,
    backlog: Arc<Backlog>,
    journal: Arc<Journal>,
    in_flight: Arc<InFlightRequests>,
) -> Result<()> {
    let commands = &term.destinations().commands;
    let indicators = IndicatorTracker::new(&term.session, commands).await?;
    if !term.session.has_log() {
        journal.take_over(&term.state).await?;
    }
    let (deliveries, commits) = subscribe(&term.session, commands, backlog.window).await?;
    let committed = commits.commit().await?;
    let (finished, checkpointer) =
        FinishedCommands::read_back(term, &committed, backlog.has_pages()).await?;
    let term = term.clone();
    let executor =
        &Arc::new(Executor { term, senders, backlog, journal, commits, in_flight, finished });
    let Executor { term, backlog, journal, commits, in_flight, .. } = &**executor;

    let recovery = Recovery::new(term, backlog);
    let mut dispatcher = Dispatcher::new(executor, &recovery, indicators);
    let (arrivals, reading) = command_reader::open(term, journal, commits, deliveries);
    let work = async {
        let recover = recovery.read(&committed, |parked| dispatcher.recover(parked));
        if term.stop.run_until_cancelled(recover).await.transpose()?.is_none() {
            return Ok(());
        }
        let drained = CancellationToken::new();
        let dispatch = async {
            let _drained = drained.drop_guard_ref();
            dispatcher.run(arrivals).await
        };
        let commit = Committer::new(executor, &recovery, checkpointer).run(&drained);
        tokio::select! {
            biased;
            ended = try_join(dispatch, commit) => ended.map(drop),
            error = backlog.clean_up() => Err(error),
        }
    };
    tokio::select! {
        biased;
        ended = reading => ended?,
        ended = work => ended?,
    }
    if backlog.has_pages() {
        term.recent_writers.save(&term.state).await?;
    }
    tokio::join!(biased; journal.table.flush(), in_flight.table.flush(), backlog.close());
    Ok(())
}
