//! The one thread that writes for a connection. Writes that arrive during a commit share the next.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use jiff::SignedDuration;
use rusqlite::{Connection, TransactionBehavior};
use tokio::sync::oneshot;

use super::file::{self, OpenedInode, SchemaVersion};
use super::notifier::Notifier;
use super::queries::{self, MessageColumns};
use crate::broker::destination_map::DestinationMap;
use crate::broker::failure_latch::FailureLatch;
use crate::broker::{DeliveryTag, Result};
use crate::model::destination::{Destination, DestinationKind};

const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

/// SQLite cannot signal another process, but asking whether one has written takes microseconds.
const POLL_INTERVAL: Duration = Duration::from_millis(25);

const MAX_BATCH_WRITES: usize = 1024;

pub enum WriteOp {
    Append(Destination, MessageColumns),
    Delete(Destination, Vec<DeliveryTag>),
    SaveState(String, bytes::Bytes),
    /// Hands the thread the lease's locked file, or makes it close that file. The thread owns it,
    /// so that no write can happen after it is unlocked.
    SetLeaseFile(Option<File>),
}

pub struct WriteRequest {
    pub op: WriteOp,
    /// Dropped unanswered if the connection fails first.
    pub committed: oneshot::Sender<()>,
}

pub struct WriterThread {
    pub connection: Connection,
    pub path: PathBuf,
    pub inode: OpenedInode,
    pub schema: SchemaVersion,
    pub state_name: String,
    pub destinations: Vec<Destination>,
    pub notifiers: Arc<DestinationMap<Arc<Notifier>>>,
    pub latch: FailureLatch,
}

impl WriterThread {
    pub fn run(mut self, requests: &Receiver<WriteRequest>) {
        let (mut lease_file, mut data_version, mut expire_at) = (None, 0, Instant::now());
        let mut batch = Vec::new();
        let mut step = || {
            match requests.recv_timeout(POLL_INTERVAL) {
                Ok(first) => {
                    batch.push(first);
                    batch.extend(requests.try_iter().take(MAX_BATCH_WRITES - 1));
                    self.commit(&batch, &mut expire_at)?;
                }
                Err(RecvTimeoutError::Timeout) => self.latch.check()?,
                Err(RecvTimeoutError::Disconnected) => return Err(self.latch.close()),
            }
            self.inode.check()?;
            self.confirm(&mut batch, &mut lease_file)?;
            self.notice_other_writers(&mut data_version)
        };
        let cause = loop {
            if let Err(cause) = step() {
                break cause;
            }
        };
        self.latch.fail(cause);
    }

    fn commit(&mut self, batch: &[WriteRequest], expire_at: &mut Instant) -> Result<()> {
        if batch.iter().all(|request| matches!(request.op, WriteOp::SetLeaseFile(_))) {
            return self.latch.check();
        }
        let failed = |error| file::classify(&self.path, error);
        let transaction = self
            .connection
            .transaction_with_behavior(TransactionBehavior::Immediate)
            .map_err(failed)?;
        self.schema.check(&transaction, &self.path)?;
        for request in batch {
            apply(&request.op, &transaction, &self.state_name).map_err(failed)?;
        }
        if *expire_at <= Instant::now()
            && !expire(&transaction, &self.destinations).map_err(failed)?
        {
            *expire_at = Instant::now() + EXPIRY_INTERVAL;
        }
        // The connection may have been closed during the wait for the write lock.
        self.latch.check()?;
        transaction.commit().map_err(failed)
    }

    fn confirm(&self, batch: &mut Vec<WriteRequest>, lease_file: &mut Option<File>) -> Result<()> {
        for request in batch.drain(..) {
            match request.op {
                WriteOp::Append(destination, _) => {
                    self.notifiers.get(&destination)?.send_replace(())
                }
                WriteOp::SetLeaseFile(file) => *lease_file = file,
                WriteOp::Delete(..) | WriteOp::SaveState(..) => {}
            }
            request.committed.send(()).ok();
        }
        Ok(())
    }

    /// Wakes every reader if another connection has written since the last call.
    fn notice_other_writers(&self, last_version: &mut i64) -> Result<()> {
        let version = file::read_pragma(&self.connection, &self.path, "PRAGMA data_version")?;
        if std::mem::replace(last_version, version) != version {
            self.schema.check(&self.connection, &self.path)?;
            self.notifiers.values().for_each(|each| each.send_replace(()));
        }
        Ok(())
    }
}

fn apply(op: &WriteOp, connection: &Connection, state_name: &str) -> rusqlite::Result<()> {
    match op {
        WriteOp::Append(destination, columns) => columns.insert(connection, destination.name()),
        WriteOp::Delete(destination, tags) => queries::delete(connection, destination.name(), tags),
        WriteOp::SaveState(key, value) => queries::save_state(connection, state_name, key, value),
        WriteOp::SetLeaseFile(_) => Ok(()),
    }
}

/// Deletes some old events and results, and returns whether there may be more.
fn expire(connection: &Connection, destinations: &[Destination]) -> rusqlite::Result<bool> {
    let mut more = false;
    for destination in destinations {
        let days = match destination.kind() {
            DestinationKind::Events => 35,
            DestinationKind::Results => 7,
            DestinationKind::Commands
            | DestinationKind::DeadLetters
            | DestinationKind::Inbox
            | DestinationKind::Backlog => continue,
        };
        let retention = SignedDuration::from_hours(days * 24);
        more |= queries::expire(connection, destination.name(), retention)?;
    }
    Ok(more)
}
