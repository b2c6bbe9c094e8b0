//! An open database file. Writes go to the writer thread, and reads to tokio's blocking pool.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use async_stream::try_stream;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, TryFutureExt, future};
use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::file::{self, OpenedInode, SchemaVersion};
use super::notifier::{self, Notifier};
use super::queries::{self, MessageColumns};
use super::writer::{WriteOp, WriteRequest, WriterThread};
use crate::broker::destination_map::DestinationMap;
use crate::broker::failure_latch::FailureLatch;
use crate::broker::{
    BrokerError, DeliveryTag, Detail, Pending, Receipt, Result, SeekPosition, Stored,
};
use crate::model::destination::Destination;
use crate::model::message::Message;

pub type RowStream = BoxStream<'static, Result<(DeliveryTag, Stored)>>;

/// A row is read whole, so this bounds a reader's memory.
pub const SIZE_LIMIT: usize = 4 << 20;

/// As the end of a range: keep waiting for new rows.
pub const FOLLOW: u64 = u64::MAX;

/// Dropping it stops the writer thread.
pub struct Database {
    pub path: PathBuf,
    pub state_name: String,
    pub latch: FailureLatch,
    /// Cancelled when the writer thread has ended, and has unlocked the lease's file.
    pub writer_stopped: CancellationToken,
    pub notifiers: Arc<DestinationMap<Arc<Notifier>>>,
    writes: mpsc::Sender<WriteRequest>,
    reader: Mutex<Connection>,
}

impl Database {
    pub fn open(path: &Path, state_name: &str, destinations: &[Destination]) -> Result<Self> {
        let path = path.canonicalize().map_err(|error| file::unusable(path, error))?;
        let notifiers = destinations
            .iter()
            .map(|each| (each.clone(), notifier::shared(&path, each.name())))
            .collect();
        let connection = file::open(&path)?;
        let writer = WriterThread {
            inode: OpenedInode::new(&path, path.metadata())?,
            schema: SchemaVersion::of(&connection, &path)?,
            connection,
            path: path.clone(),
            state_name: state_name.to_owned(),
            destinations: destinations.to_vec(),
            notifiers: Arc::new(notifiers),
            latch: FailureLatch::default(),
        };
        let (writes, requests) = mpsc::channel();
        let database = Self {
            reader: Mutex::new(file::open(&path)?),
            path,
            state_name: state_name.to_owned(),
            latch: writer.latch.clone(),
            writer_stopped: CancellationToken::new(),
            notifiers: writer.notifiers.clone(),
            writes,
        };
        let running = database.writer_stopped.clone().drop_guard();
        std::thread::Builder::new()
            .name("sqlite-writer".into())
            .spawn(move || {
                writer.run(&requests);
                drop((requests, running));
            })
            .map_err(BrokerError::unavailable)?;
        Ok(database)
    }

    /// Fails if the connection has failed, or `destination` was not prepared.
    pub fn check(&self, destination: &Destination) -> Result<()> {
        self.latch.check()?;
        self.notifiers.get(destination).map(drop)
    }

    /// Queues `op` now, so writes happen in the order of the calls.
    pub fn write(&self, op: WriteOp) -> impl Future<Output = Result<()>> + use<> {
        let (committed, outcome) = oneshot::channel();
        self.writes.send(WriteRequest { op, committed }).ok();
        let latch = self.latch.clone();
        async move {
            tokio::select! {
                biased;
                Ok(()) = outcome => Ok(()),
                cause = latch.failed() => Err(cause),
            }
        }
    }

    pub fn append(&self, destination: &Destination, message: Message) -> Pending {
        let columns = MessageColumns::new(message);
        let size = columns.size();
        match self.check(destination) {
            Err(error) => future::err(error).boxed(),
            Ok(()) if size > SIZE_LIMIT => {
                let reason = format!("it has {size} bytes, and the limit is {SIZE_LIMIT}");
                future::err(BrokerError::Refused(reason)).boxed()
            }
            Ok(()) => (self.write(WriteOp::Append(destination.clone(), columns)))
                .map_ok(|()| Receipt::confirmed())
                .boxed(),
        }
    }

    pub async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        query: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let database = self.clone();
        let read = run_blocking(move || {
            query(&database.reader.lock())
                .map_err(|error| database.latch.fail(file::classify(&database.path, error)))
        });
        self.latch.guard(read).await
    }

    pub async fn offset(
        self: &Arc<Self>,
        destination: &Destination,
        position: SeekPosition,
    ) -> Result<u64> {
        self.check(destination)?;
        let destination = destination.clone();
        self.read(move |connection| queries::offset(connection, destination.name(), position)).await
    }

    pub fn rows(
        self: &Arc<Self>,
        destination: &Destination,
        mut range: Range<u64>,
        detail: Detail,
    ) -> Result<RowStream> {
        self.latch.check()?;
        let mut appended = self.notifiers.get(destination)?.subscribe();
        let (database, destination) = (self.clone(), destination.clone());
        Ok(self.latch.guard_stream(try_stream! {
            loop {
                appended.mark_unchanged();
                let (destination, rest) = (destination.clone(), range.clone());
                let page = database.read(move |connection| {
                    queries::page(connection, destination.name(), rest, detail)
                });
                let page = page.await?;
                match page.last() {
                    Some((tag, _)) => range.start = tag.0 + 1,
                    None if range.end == FOLLOW => appended.changed().await.unwrap_or_default(),
                    None => break,
                }
                for row in page {
                    yield row;
                }
            }
        }))
    }
}

pub async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(BrokerError::unavailable)?
}
