//! Opening the database file: whose it is, which format it has, and what its failures mean.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior};

use crate::broker::{BrokerError, Result};

/// `PRAGMA user_version`.
pub const FORMAT: i32 = 1;

/// `PRAGMA application_id`.
const APPLICATION: i32 = i32::from_be_bytes(*b"RlyB");

/// How long another process may hold the write lock before the session ends.
const PATIENCE: Duration = Duration::from_secs(4);

/// Whether `path` holds a broker, rather than nothing yet. Refuses any other content.
pub fn holds_broker(path: &Path) -> Result<bool> {
    if !path.try_exists().map_err(|error| unusable(path, error))? {
        return Ok(false);
    }
    has_schema(&open(path)?, path)
}

pub fn open(path: &Path) -> Result<Connection> {
    connect(path, OpenFlags::empty())
}

/// Makes `path` an empty broker, unless another process has just done so.
pub fn create(path: &Path) -> Result<()> {
    let failed = |error| failure(path, error);
    let mut connection = connect(path, OpenFlags::SQLITE_OPEN_CREATE)?;
    let deadline = Instant::now() + PATIENCE;
    // SQLite does not wait for the lock that changing the journal mode needs.
    while let Err(error) = connection.pragma_update(None, "journal_mode", "WAL") {
        if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || Instant::now() > deadline {
            return Err(failed(error));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate);
    let transaction = transaction.map_err(failed)?;
    if !has_schema(&transaction, path)? {
        let schema = include_str!("schema.sql");
        let stamp =
            format!("PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {FORMAT}");
        transaction.execute_batch(schema).map_err(failed)?;
        transaction.execute_batch(&stamp).map_err(failed)?;
    }
    transaction.commit().map_err(failed)
}

fn connect(path: &Path, flags: OpenFlags) -> Result<Connection> {
    let failed = |error| failure(path, error);
    let flags = flags | OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags).map_err(failed)?;
    connection.busy_timeout(PATIENCE).map_err(failed)?;
    let durable = "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON";
    connection.execute_batch(durable).map_err(failed)?;
    let log_limit = connection.pragma_update(None, "journal_size_limit", 16 << 20);
    log_limit.map_err(failed)?;
    Ok(connection)
}

fn has_schema(connection: &Connection, path: &Path) -> Result<bool> {
    let stamp = connection.query_row(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
         FROM pragma_application_id, pragma_user_version",
        [],
        |row| <(i32, i32, i64)>::try_from(row),
    );
    match stamp.map_err(|error| failure(path, error))? {
        (APPLICATION, FORMAT, _) => Ok(true),
        (0, 0, 0) => Ok(false),
        (APPLICATION, format, _) if format > FORMAT => Err(BrokerError::setup(
            format!(
                "{} has format {format}, and this release reads format {FORMAT}",
                path.display()
            ),
            "Upgrade relay-bridge to the release that wrote the file.",
        )),
        _ => Err(foreign(path)),
    }
}

fn foreign(path: &Path) -> BrokerError {
    BrokerError::setup(
        format!("{} is not a relay-bridge database", path.display()),
        "Point `broker.url` at a file of its own; the bridge creates it.",
    )
}

pub fn unusable(path: &Path, cause: impl std::fmt::Display) -> BrokerError {
    BrokerError::setup(
        format!("cannot use {}: {cause}", path.display()),
        "Point `broker.url` at a file in a folder that exists, and let this user write to both.",
    )
}

pub fn failure(path: &Path, error: rusqlite::Error) -> BrokerError {
    let cause = || format!("{}: {error}", path.display());
    match error.sqlite_error_code() {
        Some(ErrorCode::NotADatabase) => foreign(path),
        Some(ErrorCode::CannotOpen) => unusable(path, "the file cannot be opened"),
        Some(ErrorCode::ReadOnly | ErrorCode::PermissionDenied) => unusable(path, error),
        Some(ErrorCode::DiskFull) => BrokerError::setup(cause(), "Free some space on that disk."),
        Some(ErrorCode::DatabaseCorrupt) => BrokerError::setup(
            cause(),
            "Restore the file from a backup, or rebuild it with `sqlite3 FILE .recover`.",
        ),
        _ => BrokerError::Unavailable(cause()),
    }
}

/// Which file a path named when it was opened. A deleted file still takes writes and locks, but
/// nobody else would see them.
pub struct Identity {
    path: PathBuf,
    inode: (u64, u64),
}

impl Identity {
    pub fn new(path: &Path, metadata: io::Result<Metadata>) -> Result<Self> {
        let metadata = metadata.map_err(|error| unusable(path, error))?;
        Ok(Self {
            path: path.to_owned(),
            inode: (metadata.dev(), metadata.ino()),
        })
    }

    pub fn check(&self) -> Result<()> {
        match Self::new(&self.path, self.path.metadata()) {
            Ok(now) if now.inode == self.inode => Ok(()),
            _ => Err(BrokerError::Unavailable(format!(
                "{} was deleted or replaced",
                self.path.display()
            ))),
        }
    }
}

/// Changes when a backup is restored into the open file. Positions then go back, and a session
/// that went on would skip new messages, or remove them in place of finished ones.
#[derive(PartialEq, Eq)]
pub struct SchemaVersion(i64);

impl SchemaVersion {
    pub fn of(connection: &Connection, path: &Path) -> Result<Self> {
        (connection.prepare_cached("PRAGMA schema_version"))
            .and_then(|mut statement| statement.query_row([], |row| row.get(0)))
            .map(Self)
            .map_err(|error| failure(path, error))
    }

    pub fn check(&self, connection: &Connection, path: &Path) -> Result<()> {
        match Self::of(connection, path)? == *self {
            true => Ok(()),
            false => Err(BrokerError::Unavailable(format!(
                "{} was restored, or its schema has changed",
                path.display()
            ))),
        }
    }
}
