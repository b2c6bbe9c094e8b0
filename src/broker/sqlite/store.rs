//! An open file: writes go to the writing thread, reads to tokio's blocking pool.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use async_stream::try_stream;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::bells::Bells;
use super::file::{self, Identity, SchemaVersion};
use super::rows;
use super::writer::{Change, Job, Writer};
use crate::broker::ending::Ending;
use crate::broker::{BrokerError, DeliveryTag, Destination, Detail, Moment, Result, Stored};
use crate::config::Names;

pub type Rows = BoxStream<'static, Result<(DeliveryTag, Stored)>>;

/// The end of a range that goes on with whatever is written later.
pub const FOLLOW: u64 = u64::MAX;

pub struct Store {
    pub path: PathBuf,
    pub names: Names,
    pub ending: Ending,
    /// Cancelled when the writing thread has finished, and has let go of the lease.
    pub stopped: CancellationToken,
    jobs: mpsc::Sender<Job>,
    reader: Mutex<Connection>,
    bells: Arc<Bells>,
}

impl Store {
    pub fn open(path: &Path, names: Names, ending: Ending) -> Result<Self> {
        let path = (path.canonicalize()).map_err(|error| file::unusable(path, error))?;
        let (jobs, queue) = mpsc::channel();
        let connection = file::open(&path)?;
        let writer = Writer {
            identity: Identity::new(&path, path.metadata())?,
            schema: SchemaVersion::of(&connection, &path)?,
            connection,
            path: path.clone(),
            names: names.clone(),
            bells: Bells::of(&path),
            ending: ending.clone(),
        };
        let store = Self {
            reader: Mutex::new(file::open(&path)?),
            bells: writer.bells.clone(),
            stopped: CancellationToken::new(),
            path,
            names,
            ending,
            jobs,
        };
        let running = store.stopped.clone().drop_guard();
        std::thread::Builder::new()
            .name("sqlite-writer".into())
            .spawn(move || {
                writer.run(&queue);
                drop((queue, running));
            })
            .map_err(BrokerError::unavailable)?;
        Ok(store)
    }

    /// Queues `change` now, so changes are made in the order of the calls.
    pub fn write(&self, change: Change) -> impl Future<Output = Result<()>> + use<> {
        let (committed, outcome) = oneshot::channel();
        self.jobs.send(Job { change, committed }).ok();
        let ending = self.ending.clone();
        async move {
            tokio::select! {
                biased;
                Ok(()) = outcome => Ok(()),
                cause = ending.ended() => Err(cause),
            }
        }
    }

    pub async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        query: impl FnOnce(&Connection, &Names) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.clone();
        let read = blocking(move || {
            query(&store.reader.lock(), &store.names)
                .map_err(|error| store.ending.end(file::failure(&store.path, error)))
        });
        self.ending.guard(read).await
    }

    pub async fn position(
        self: &Arc<Self>,
        destination: Destination,
        moment: Moment,
    ) -> Result<u64> {
        self.read(move |connection, names| {
            rows::position(connection, names.of(destination), moment)
        })
        .await
    }

    pub fn rows(
        self: &Arc<Self>,
        destination: Destination,
        mut range: Range<u64>,
        detail: Detail,
    ) -> Rows {
        let store = self.clone();
        let mut bell = self.bells.listen(destination);
        self.ending.guard_stream(try_stream! {
            loop {
                bell.mark_unchanged();
                let rest = range.clone();
                let page = store.read(move |connection, names| {
                    rows::page(connection, names.of(destination), rest, detail)
                });
                let page = page.await?;
                match page.last() {
                    Some((tag, _)) => range.start = tag.0 + 1,
                    None if range.end == FOLLOW => bell.changed().await.unwrap_or_default(),
                    None => break,
                }
                for row in page {
                    yield row;
                }
            }
        })
    }
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(BrokerError::unavailable)?
}
