//! Relay to broker: order, dedupe, acknowledgement and gaps, for every source and every broker.

mod coverage;
mod feed;
pub mod history;
mod id_saver;
pub mod inbox;
mod ledger;
mod memory;
mod message_ids;
mod packed;
mod recent;
mod reconcile;
mod refused;
mod seen;
mod writer;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use self::ledger::Ledger;
pub use self::refused::Route;
use self::writer::Offer;
use crate::broker::{Result, Session};
use crate::source::{Ack, Acked, Capacity};
use crate::term::{Term, join_all};

/// The way to the writer, for as long as this process leads.
#[derive(Clone)]
pub struct Intake {
    term: Arc<Term>,
    ledger: Arc<Ledger>,
    capacity: Arc<Capacity>,
    history: Arc<reconcile::Shared>,
    offers: mpsc::UnboundedSender<Offer>,
}

impl Intake {
    pub fn offer(&self, route: Arc<Route>, body: Bytes) -> Acked {
        let (ack, acked) = Ack::new();
        self.submit(Offer::new(body, route, ack));
        acked
    }

    pub fn session(&self) -> &Session {
        &self.term.session
    }

    fn submit(&self, offer: Offer) {
        // Without a writer the offer is dropped, and with it the acknowledgement.
        self.offers.send(offer).ok();
    }
}

/// Reads the broker back, gives `open` the intake for webhooks, and runs every agent's source
/// until the term is stopped.
pub async fn run(term: Arc<Term>, open: impl FnOnce(Intake)) -> Result<()> {
    let began = tokio::time::Instant::now();
    let taking_over = term
        .stop
        .run_until_cancelled(Ledger::take_over(term.clone()));
    let Some(ledger) = taking_over.await.transpose()?.map(Arc::new) else {
        return Ok(());
    };
    let (offers, offered) = mpsc::unbounded_channel();
    let intake = Intake {
        term: term.clone(),
        ledger: ledger.clone(),
        capacity: Arc::new(Capacity::new(term.roster.members.len())),
        history: Arc::new(reconcile::Shared::new(term.config.webhook.retry_window)),
        offers,
    };
    let mut writer = JoinSet::new();
    writer.spawn(writer::run(
        term.clone(),
        ledger.clone(),
        intake.capacity.clone(),
        offered,
    ));
    let mut sources = JoinSet::new();
    sources.spawn(inbox::drain(intake.clone()));
    for member in &term.roster.members {
        sources.spawn(feed::run(intake.clone(), member.clone(), began).map(Ok));
    }
    open(intake.clone());

    let work = async {
        tokio::try_join!(join_all(sources), ledger.keep_checkpointing())?;
        ledger.checkpoint().await
    };
    tokio::select! {
        finished = work => finished,
        failed = join_all(writer) => failed,
    }
}
