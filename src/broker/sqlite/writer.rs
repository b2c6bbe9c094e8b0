//! A session's one writing thread. All that queued up during a commit goes into the next one.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use jiff::SignedDuration;
use rusqlite::{Connection, TransactionBehavior};
use tokio::sync::oneshot;

use super::bells::Bells;
use super::file::{self, Identity, SchemaVersion};
use super::rows::{self, Columns};
use crate::broker::ending::Ending;
use crate::broker::{BrokerError, DeliveryTag, Destination, Result};
use crate::config::Names;

const RETENTION: [(Destination, SignedDuration); 2] = [
    (Destination::Events, SignedDuration::from_hours(35 * 24)),
    (Destination::Results, SignedDuration::from_hours(7 * 24)),
];
const EXPIRE_EVERY: Duration = Duration::from_secs(60);

/// SQLite cannot signal another process, but asking whether one has written takes microseconds.
const LOOK_EVERY: Duration = Duration::from_millis(25);

const LARGEST_GROUP: usize = 1024;

pub enum Change {
    Append(Destination, Columns),
    Remove(Destination, Vec<DeliveryTag>),
    Save(String, bytes::Bytes),
    /// Takes or drops the lease's locked file. It is kept here so that no write outlasts it.
    Lock(Option<File>),
}

pub struct Job {
    pub change: Change,
    /// Dropped unanswered if the session ends first.
    pub committed: oneshot::Sender<()>,
}

pub struct Writer {
    pub connection: Connection,
    pub path: PathBuf,
    pub identity: Identity,
    pub schema: SchemaVersion,
    pub names: Names,
    pub bells: Arc<Bells>,
    pub ending: Ending,
}

impl Writer {
    pub fn run(mut self, jobs: &Receiver<Job>) {
        let (mut lock, mut version, mut expire_at) = (None, 0, Instant::now());
        let mut group = Vec::new();
        let mut step = || {
            match jobs.recv_timeout(LOOK_EVERY) {
                Ok(first) => {
                    group.push(first);
                    group.extend(jobs.try_iter().take(LARGEST_GROUP - 1));
                    self.commit(&group, &mut expire_at)?;
                }
                Err(RecvTimeoutError::Timeout) => self.ending.check()?,
                Err(RecvTimeoutError::Disconnected) => return Err(self.ending.close()),
            }
            self.identity.check()?;
            self.confirm(&mut group, &mut lock);
            self.notice_other_processes(&mut version)
        };
        let cause = loop {
            if let Err(cause) = step() {
                break cause;
            }
        };
        self.ending.end(cause);
    }

    fn commit(&mut self, group: &[Job], expire_at: &mut Instant) -> Result<()> {
        if (group.iter()).all(|job| matches!(job.change, Change::Lock(_))) {
            return self.ending.check();
        }
        let failed = |error| file::failure(&self.path, error);
        let transaction = (self.connection)
            .transaction_with_behavior(TransactionBehavior::Immediate)
            .map_err(failed)?;
        self.schema.check(&transaction, &self.path)?;
        for job in group {
            apply(&job.change, &transaction, &self.names).map_err(failed)?;
        }
        if *expire_at <= Instant::now() && !expire(&transaction, &self.names).map_err(failed)? {
            *expire_at = Instant::now() + EXPIRE_EVERY;
        }
        // The session may have been closed during the wait for the write lock.
        self.ending.check()?;
        transaction.commit().map_err(failed)
    }

    fn confirm(&self, group: &mut Vec<Job>, lock: &mut Option<File>) {
        for job in group.drain(..) {
            match job.change {
                Change::Append(destination, _) => self.bells.ring(destination),
                Change::Lock(file) => *lock = file,
                Change::Remove(..) | Change::Save(..) => {}
            }
            job.committed.send(()).ok();
        }
    }

    fn notice_other_processes(&self, seen: &mut i64) -> Result<()> {
        let version = (self.connection.prepare_cached("PRAGMA data_version"))
            .and_then(|mut statement| statement.query_row([], |row| row.get(0)))
            .map_err(|error| self.failure(error))?;
        if std::mem::replace(seen, version) != version {
            self.schema.check(&self.connection, &self.path)?;
            for destination in Destination::ALL {
                self.bells.ring(destination);
            }
        }
        Ok(())
    }

    fn failure(&self, error: rusqlite::Error) -> BrokerError {
        file::failure(&self.path, error)
    }
}

fn apply(change: &Change, connection: &Connection, names: &Names) -> rusqlite::Result<()> {
    match change {
        Change::Append(destination, columns) => columns.insert(connection, names.of(*destination)),
        Change::Remove(destination, tags) => rows::remove(connection, names.of(*destination), tags),
        Change::Save(key, value) => rows::save_state(connection, &names.state, key, value),
        Change::Lock(_) => Ok(()),
    }
}

/// Returns whether expired messages may remain.
fn expire(connection: &Connection, names: &Names) -> rusqlite::Result<bool> {
    RETENTION
        .iter()
        .try_fold(false, |more, (destination, age)| {
            Ok(rows::expire(connection, names.of(*destination), *age)? || more)
        })
}
