//! Holds acknowledgements back until their messages' ids are saved, one save per agent at a time.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;

use super::checkpointer::Checkpointer;
use crate::broker::{Result, Settlement};
use crate::relay::source::Ack;
use crate::util::seeded_map::{SeededMap, seeded_map};

type Waiting = SeededMap<Arc<str>, Vec<(Ack, Settlement)>>;

pub struct IdSaver {
    checkpointer: Arc<Checkpointer>,
    /// By source, for its next save. A source is present while its saves run.
    waiting: Arc<Mutex<Waiting>>,
    saves: FuturesUnordered<BoxFuture<'static, Result<()>>>,
}

impl IdSaver {
    pub fn new(checkpointer: Arc<Checkpointer>) -> Self {
        Self {
            checkpointer,
            waiting: Arc::new(Mutex::new(seeded_map())),
            saves: FuturesUnordered::new(),
        }
    }

    /// The message's id must be in the dedupe cache already.
    pub fn settle_later(&mut self, source: &Arc<str>, ack: Ack, settlement: Settlement) {
        let mut waiting = self.waiting.lock();
        let entry = waiting.entry(source.clone());
        if let Entry::Vacant(_) = entry {
            let saves =
                keep_saving(self.checkpointer.clone(), self.waiting.clone(), source.clone());
            self.saves.push(Box::pin(saves));
        }
        entry.or_default().push((ack, settlement));
    }

    /// Drives the saves. `None` if there are none. Cancel-safe.
    pub async fn next(&mut self) -> Option<Result<()>> {
        self.saves.next().await
    }
}

async fn keep_saving(
    checkpointer: Arc<Checkpointer>,
    waiting: Arc<Mutex<Waiting>>,
    source: Arc<str>,
) -> Result<()> {
    loop {
        let acks = waiting.lock().insert(source.clone(), Vec::new());
        let Some(acks) = acks.filter(|acks| !acks.is_empty()) else {
            waiting.lock().remove(&source);
            return Ok(());
        };
        checkpointer.save_before_acknowledging(&source).await?;
        acks.into_iter().for_each(|(ack, settlement)| ack.settle(settlement));
    }
}
