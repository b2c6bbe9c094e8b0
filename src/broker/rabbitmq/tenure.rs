//! Being the one active consumer of the state queue, which is both the lease and the state.
//!
//! The holder keeps the newest record of each key unacknowledged, so the queue hands them all to
//! the next consumer when it goes. A write counts once the queue has delivered it back, which
//! proves both that it is stored and that the writer was still the holder.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::ledger::{Ledger, Record, Term, knock};
use super::publisher::Publisher;
use super::reader::{Reader, ack};
use super::session::Session;
use super::wire;
use crate::broker::{BrokerError, LEASE_TERM, Result};

/// Names the holder. No key of the state can be spelt like this.
const CLAIM: &str = "_lease";
/// How much is rewritten with one renewal, which has to stay quick.
const REWRITE_BYTES: usize = 1024 * 1024;
const BYTES_PER_RECORD: usize = 2048;

pub struct Tenure {
    session: Arc<Session>,
    publisher: Arc<Publisher>,
    term: Term,
    books: Mutex<Books>,
    resigned: CancellationToken,
}

struct Books {
    ledger: Ledger,
    /// Writes that have not come back yet, by message id, with their keys.
    writing: HashMap<String, (String, oneshot::Sender<()>)>,
    /// Acknowledged once the claim is held: an empty queue could not wake the next consumer.
    spent: Vec<u64>,
}

impl Tenure {
    /// Waits in line, reads the queue, and writes `claim`. Also returns the predecessor's claim.
    pub async fn begin(
        session: &Arc<Session>,
        publisher: &Arc<Publisher>,
        claim: Bytes,
    ) -> Result<(Resigning, Option<Bytes>)> {
        // On the publishing connection, so that the lease cannot pass on while that still writes.
        let channel = session.publishing.connection.create_channel().await?;
        let mut reader = Reader::start(channel, &session.config.names.state, u16::MAX).await?;
        let books = read_when_active(&mut reader, publisher).await?;
        let previous = books.ledger.get(CLAIM).map(|claim| claim.value.clone());
        let last_term = books.ledger.records().map(|record| record.term).max();

        let tenure = Resigning(Arc::new(Self {
            session: Arc::clone(session),
            publisher: Arc::clone(publisher),
            term: last_term.unwrap_or(0).saturating_add(1),
            books: Mutex::new(books),
            resigned: CancellationToken::new(),
        }));
        session.spawn(Arc::clone(&tenure.0).keep_books(reader));
        tenure.0.claim(claim).await?;
        Ok((tenure, previous))
    }

    async fn keep_books(self: Arc<Self>, mut reader: Reader) -> Result<()> {
        while let Some(delivery) = self.resigned.run_until_cancelled(reader.next()).await {
            let delivery = delivery?;
            if delivery.redelivered {
                // The queue took this node for dead, and may have had another consumer since.
                return Err(lost());
            }
            let tag = delivery.delivery_tag;
            let message = wire::stored(delivery).message;
            let record = Record::read(&message)?.filter(|record| record.term >= self.term);
            let mut books = self.books.lock();
            let written = message.id.and_then(|id| books.writing.remove(&id));
            if record.is_some() && written.is_none() {
                return Err(lost());
            }
            let spent = books.ledger.enter(record, tag);
            books.spent.extend(spent);
            if books
                .ledger
                .get(CLAIM)
                .is_some_and(|claim| claim.term == self.term)
            {
                books
                    .spent
                    .drain(..)
                    .for_each(|tag| ack(&reader.channel, tag));
            }
            if let Some((_, done)) = written {
                done.send(()).ok();
            }
        }
        Ok(())
    }

    pub fn values(&self) -> HashMap<String, Bytes> {
        let books = self.books.lock();
        let values = books.ledger.records().filter(|record| record.key != CLAIM);
        values
            .map(|record| (record.key.clone(), record.value.clone()))
            .collect()
    }

    pub async fn save(&self, key: &str, value: Bytes) -> Result<()> {
        let write = self.start_write(&mut self.books.lock(), key.to_owned(), value);
        write.await
    }

    /// Writes the claim, and with it some of the records that have been held for long.
    pub async fn claim(&self, claim: Bytes) -> Result<()> {
        let writes: Vec<_> = {
            let mut books = self.books.lock();
            let mut due = books.due_for_rewrite();
            due.push((CLAIM.to_owned(), claim));
            let start = |(key, value)| self.start_write(&mut books, key, value);
            due.into_iter().map(start).collect()
        };
        within_term(try_join_all(writes)).await.map(drop)
    }

    /// Publishing under the lock keeps a rewrite from overtaking a newer value.
    fn start_write<'a>(
        &'a self,
        books: &mut Books,
        key: String,
        value: Bytes,
    ) -> impl Future<Output = Result<()>> + use<'a> {
        let (term, (done, came_back)) = (self.term, oneshot::channel());
        let record = Record {
            key: key.clone(),
            term,
            value,
        };
        let message = record.into_message();
        let id = message.id.clone().unwrap_or_default();
        let stored = (!self.is_over()).then(|| self.publisher.publish(message));
        books.writing.insert(id, (key, done));
        self.session.run(async move {
            stored.ok_or_else(lost)?.await?;
            let came_back = self.resigned.run_until_cancelled(came_back).await;
            came_back.and_then(std::result::Result::ok).ok_or_else(lost)
        })
    }

    pub fn is_over(&self) -> bool {
        self.resigned.is_cancelled()
    }
}

impl Books {
    fn due_for_rewrite(&self) -> Vec<(String, Bytes)> {
        let busy: HashSet<_> = self.writing.values().map(|(key, _)| key).collect();
        let mut bytes = 0;
        self.ledger
            .due_for_rewrite()
            .filter(|record| record.key != CLAIM && !busy.contains(&record.key))
            .take_while(|record| {
                bytes += record.value.len() + BYTES_PER_RECORD;
                bytes <= REWRITE_BYTES
            })
            .map(|record| (record.key.clone(), record.value.clone()))
            .collect()
    }
}

/// Gives the queue up when dropped.
pub struct Resigning(pub Arc<Tenure>);

impl Drop for Resigning {
    fn drop(&mut self) {
        self.0.resigned.cancel();
    }
}

async fn read_when_active(reader: &mut Reader, publisher: &Publisher) -> Result<Books> {
    // A queue that nobody has written to would never show who is active.
    publisher.publish(knock()).await?;
    let mut delivery = reader.next().await?;
    // All that the predecessor held or wrote comes before this.
    let end = knock();
    publisher.publish(end.clone()).await?;

    let (mut ledger, mut spent) = (Ledger::default(), Vec::new());
    loop {
        let tag = delivery.delivery_tag;
        let message = wire::stored(delivery).message;
        spent.extend(ledger.enter(Record::read(&message)?, tag));
        if message.id == end.id {
            let writing = HashMap::new();
            return Ok(Books {
                ledger,
                writing,
                spent,
            });
        }
        delivery = within_term(reader.next()).await?;
    }
}

/// What a consumer writes after the queue has passed it over goes to another, and never comes back.
async fn within_term<T>(echo: impl Future<Output = Result<T>>) -> Result<T> {
    let silent =
        |_| BrokerError::unavailable("the state queue did not answer within the lease's term");
    timeout(LEASE_TERM, echo).await.map_err(silent)?
}

pub fn lost() -> BrokerError {
    BrokerError::unavailable("this replica does not hold the lease")
}
