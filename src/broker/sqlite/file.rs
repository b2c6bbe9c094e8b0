//! Opens and creates the database file, checks its format, and explains its errors.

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
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"RlyB");

/// How long another process may hold the write lock before the connection fails.
const BUSY_TIMEOUT: Duration = Duration::from_secs(4);

/// False if the file is missing or empty. Fails if it holds anything but a bridge's database.
pub fn is_initialized(path: &Path) -> Result<bool> {
    if !path.try_exists().map_err(|error| unusable(path, error))? {
        return Ok(false);
    }
    has_schema(&open(path)?, path)
}

pub fn open(path: &Path) -> Result<Connection> {
    open_with(path, OpenFlags::empty())
}

/// Creates the file and its tables, unless another process has just done so.
pub fn initialize(path: &Path) -> Result<()> {
    let failed = |error| classify(path, error);
    let mut connection = open_with(path, OpenFlags::SQLITE_OPEN_CREATE)?;
    let deadline = Instant::now() + BUSY_TIMEOUT;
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
            format!("PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT}");
        transaction.execute_batch(schema).map_err(failed)?;
        transaction.execute_batch(&stamp).map_err(failed)?;
    }
    transaction.commit().map_err(failed)
}

fn open_with(path: &Path, flags: OpenFlags) -> Result<Connection> {
    let failed = |error| classify(path, error);
    let flags = flags | OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags).map_err(failed)?;
    connection.busy_timeout(BUSY_TIMEOUT).map_err(failed)?;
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
    match stamp.map_err(|error| classify(path, error))? {
        (APPLICATION_ID, FORMAT, _) => Ok(true),
        (0, 0, 0) => Ok(false),
        (APPLICATION_ID, format, _) if format > FORMAT => Err(BrokerError::setup(
            format!(
                "{} has format {format}, and this release reads format {FORMAT}",
                path.display()
            ),
            "Upgrade relay-bridge to the release that wrote the file.",
        )),
        _ => Err(not_a_bridge_database(path)),
    }
}

pub fn read_pragma(connection: &Connection, path: &Path, sql: &str) -> Result<i64> {
    connection
        .prepare_cached(sql)
        .and_then(|mut statement| statement.query_row([], |row| row.get(0)))
        .map_err(|error| classify(path, error))
}

fn not_a_bridge_database(path: &Path) -> BrokerError {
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

pub fn classify(path: &Path, error: rusqlite::Error) -> BrokerError {
    let cause = || format!("{}: {error}", path.display());
    match error.sqlite_error_code() {
        Some(ErrorCode::NotADatabase) => not_a_bridge_database(path),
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

/// Detects that an open file was deleted or replaced. Such a file still takes writes and locks, but
/// no other process would see them.
pub struct OpenedInode {
    path: PathBuf,
    inode: (u64, u64),
}

impl OpenedInode {
    pub fn new(path: &Path, metadata: io::Result<Metadata>) -> Result<Self> {
        let metadata = metadata.map_err(|error| unusable(path, error))?;
        Ok(Self { path: path.to_owned(), inode: (metadata.dev(), metadata.ino()) })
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

/// Detects that a backup was restored into the open file. Positions are then used again, so a
/// connection that went on would skip new messages, or delete them in place of finished ones.
#[derive(PartialEq, Eq)]
pub struct SchemaVersion(i64);

impl SchemaVersion {
    pub fn of(connection: &Connection, path: &Path) -> Result<Self> {
        read_pragma(connection, path, "PRAGMA schema_version").map(Self)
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
