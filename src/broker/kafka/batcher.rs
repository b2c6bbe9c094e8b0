//! Batching without a timer: what arrives while one round of records is on its way forms the next.
//!
//! librdkafka without linger sends a request for nearly every record, and with linger it delays a
//! lone record by a millisecond or more. A request carries one partition and costs far more than a
//! record, so a round also takes in all that the process is about to publish.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};
use tokio::task::yield_now;

use super::producer::Producer;
use super::record::Record;
use super::topics::Role;
use crate::broker::{Pending, Receipt, Result};

type Waiting = (Record, oneshot::Sender<Receipt>);

const FULL_ROUND: usize = 256;
const LONGEST_GATHERING: Duration = Duration::from_millis(5);
/// A source that has itself just yielded publishes nothing for one turn.
const QUIET_TURNS: usize = 2;

/// The queue of one topic. Its callers bound its length.
pub struct Batcher {
    producer: Arc<Producer>,
    queue: mpsc::UnboundedSender<Waiting>,
}

impl Batcher {
    pub fn start(producer: &Arc<Producer>, role: Role) -> Self {
        let (queue, waiting) = mpsc::unbounded_channel();
        let sender = producer.clone();
        tokio::spawn(async move {
            let rounds = send_rounds(&sender, role, waiting);
            sender.session.ending.guard(rounds).await.ok();
        });
        Self {
            producer: producer.clone(),
            queue,
        }
    }

    pub fn publish(&self, record: Record) -> Pending {
        let (confirm, receipt) = oneshot::channel();
        self.queue.send((record, confirm)).ok();
        let ending = self.producer.session.ending.clone();
        Box::pin(async move {
            match receipt.await {
                Ok(receipt) => Ok(receipt),
                Err(_) => Err(ending.ended().await),
            }
        })
    }
}

async fn send_rounds(
    producer: &Producer,
    role: Role,
    mut waiting: mpsc::UnboundedReceiver<Waiting>,
) -> Result<()> {
    let mut round = Vec::new();
    while waiting.recv_many(&mut round, usize::MAX).await > 0 {
        gather(&mut round, &mut waiting).await;
        // The sort is stable, so each keeps its order.
        round.sort_by_key(|(record, _)| record.partition);
        // One timestamp for all, so that the fence lets no record past one that it has refused.
        let timestamp = producer.renewal().map(|renewal| renewal.timestamp());
        let (reports, confirms): (Vec<_>, Vec<_>) = (round.drain(..))
            .map(|(record, confirm)| (producer.send_at(role, record, timestamp), confirm))
            .unzip();
        // Last first: by then the others have usually arrived, so a round wakes the runtime once.
        for report in reports.into_iter().rev() {
            report.await?;
        }
        for confirm in confirms {
            confirm.send(Receipt::confirmed()).ok();
        }
    }
    Ok(())
}

/// Lets the other tasks run for as long as they add records. When they are idle, it waits for nothing.
async fn gather<T>(round: &mut Vec<T>, waiting: &mut mpsc::UnboundedReceiver<T>) {
    let (mut quiet_turns, until) = (0, Instant::now() + LONGEST_GATHERING);
    while quiet_turns < QUIET_TURNS && round.len() < FULL_ROUND && Instant::now() < until {
        yield_now().await;
        quiet_turns += 1;
        while let Ok(record) = waiting.try_recv() {
            round.push(record);
            quiet_turns = 0;
        }
    }
}
