//! Holds acknowledgements back until their messages' ids are saved, one save per agent at a time.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;

use super::ledger::Ledger;
use crate::broker::{Receipt, Result};
use crate::source::Ack;

type Waiting = HashMap<Arc<str>, Vec<(Ack, Option<Receipt>)>>;

pub struct IdSaver {
    ledger: Arc<Ledger>,
    /// By source, for its next save. A source is present while its saves run.
    waiting: Arc<Mutex<Waiting>>,
    saves: FuturesUnordered<BoxFuture<'static, Result<()>>>,
}

impl IdSaver {
    pub fn new(ledger: Arc<Ledger>) -> Self {
        Self {
            ledger,
            waiting: Arc::default(),
            saves: FuturesUnordered::new(),
        }
    }

    /// The message's id must be in the leader's memory already.
    pub fn settle_later(&mut self, source: &Arc<str>, ack: Ack, receipt: Option<Receipt>) {
        let mut waiting = self.waiting.lock();
        let entry = waiting.entry(source.clone());
        if let Entry::Vacant(_) = entry {
            let saves = keep_saving(self.ledger.clone(), self.waiting.clone(), source.clone());
            self.saves.push(Box::pin(saves));
        }
        entry.or_default().push((ack, receipt));
    }

    /// Drives the saves. `None` if there are none. Cancel-safe.
    pub async fn next(&mut self) -> Option<Result<()>> {
        self.saves.next().await
    }
}

async fn keep_saving(
    ledger: Arc<Ledger>,
    waiting: Arc<Mutex<Waiting>>,
    source: Arc<str>,
) -> Result<()> {
    loop {
        let acks = waiting.lock().insert(source.clone(), Vec::new());
        let Some(acks) = acks.filter(|acks| !acks.is_empty()) else {
            waiting.lock().remove(&source);
            return Ok(());
        };
        ledger.save_before_acknowledging(&source).await?;
        (acks.into_iter()).for_each(|(ack, receipt)| ack.settle(receipt));
    }
}
