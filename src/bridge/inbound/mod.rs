//! Relay to broker: order, dedupe, acknowledgement and gaps, for every source and every broker.

mod agent_feed;
mod agent_record;
pub mod backfill;
mod checkpointer;
mod context;
mod coverage;
mod dedupe_cache;
mod fingerprints;
mod history_limits;
mod id_saver;
pub mod inbox;
mod inbox_consumer;
mod message_ids;
mod packed_numbers;
mod receiver;
mod receiving_agent;
mod reconcile;
mod reconcile_signals;
mod writer;

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use self::checkpointer::Checkpointer;
pub use self::context::InboundContext;
use self::history_limits::HistoryLimits;
pub use self::receiving_agent::ReceivingAgent;
use crate::bridge::term::{Term, join_all};
use crate::broker::Result;
use crate::relay::source::Capacity;

/// Reads the broker back, calls `on_ready` once webhooks can be taken, and runs every agent's source
/// until the term is stopped.
pub async fn run(term: Arc<Term>, on_ready: impl FnOnce(InboundContext)) -> Result<()> {
    let began = tokio::time::Instant::now();
    let taking_over = term.stop.run_until_cancelled(Checkpointer::take_over(term.clone()));
    let Some(checkpointer) = taking_over.await.transpose()?.map(Arc::new) else {
        return Ok(());
    };
    let (offers, offered) = mpsc::unbounded_channel();
    let inbound = InboundContext {
        term: term.clone(),
        checkpointer: checkpointer.clone(),
        capacity: Arc::new(Capacity::new(term.registry.agents().len())),
        history_limits: Arc::new(HistoryLimits::new(term.config.webhook.retry_window)),
        offers,
    };
    let mut writer = JoinSet::new();
    writer.spawn(writer::run(
        term.clone(),
        checkpointer.clone(),
        inbound.capacity.clone(),
        offered,
    ));
    let mut sources = JoinSet::new();
    sources.spawn(inbox_consumer::run(inbound.clone()));
    for registered in term.registry.agents() {
        sources.spawn(receiver::run(inbound.clone(), registered.clone(), began).map(Ok));
    }
    on_ready(inbound.clone());

    let work = async {
        tokio::try_join!(join_all(sources), checkpointer.keep_checkpointing())?;
        checkpointer.checkpoint().await
    };
    tokio::select! {
        biased;
        finished = work => finished,
        failed = join_all(writer) => failed,
    }
}
