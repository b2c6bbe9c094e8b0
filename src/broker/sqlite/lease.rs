//! The lease is a lock on a file beside the database. The kernel frees it when its process dies.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::database::Database;
use super::file::{OpenedInode, unusable};
use super::writer::WriteOp;
use crate::broker::{BrokerError, Lease, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

const ESCAPED_IN_FILE_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

pub struct FileLease {
    database: Arc<Database>,
    path: PathBuf,
    holder: String,
    held: Option<OpenedInode>,
}

impl FileLease {
    pub fn new(database: Arc<Database>, holder: &str) -> Self {
        let mut path = database.path.clone().into_os_string();
        let name = utf8_percent_encode(&database.state_name, ESCAPED_IN_FILE_NAME);
        path.push(format!("-{name}.lock"));
        Self { database, path: path.into(), holder: holder.to_owned(), held: None }
    }

    fn try_lock(&self) -> Result<Option<File>> {
        let file = File::options().append(true).create(true).open(&self.path);
        let mut file = file.map_err(|error| unusable(&self.path, error))?;
        match file.try_lock() {
            Ok(()) => {
                // The holder's name is only for display, so a full disk is no reason to fail.
                let name = self.holder.as_bytes();
                file.set_len(0).and_then(|()| file.write_all(name)).ok();
                Ok(Some(file))
            }
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(unusable(&self.path, error)),
        }
    }
}

#[async_trait]
impl Lease for FileLease {
    async fn acquire(&mut self) -> Result<Duration> {
        while self.held.is_none() {
            self.database.latch.check()?;
            match self.try_lock()? {
                Some(file) => {
                    self.held = Some(OpenedInode::new(&self.path, file.metadata())?);
                    self.database.write(WriteOp::SetLeaseFile(Some(file))).await?;
                }
                None => tokio::time::sleep(POLL_INTERVAL).await,
            }
        }
        self.renew().await.map(|()| Duration::ZERO)
    }

    async fn renew(&mut self) -> Result<()> {
        self.database.latch.check()?;
        match &self.held {
            Some(file) => file.check().map_err(|cause| self.database.latch.fail(cause)),
            None => Err(BrokerError::unavailable("the lease is not held")),
        }
    }

    async fn release(&mut self) -> Result<()> {
        self.renew().await?;
        self.held = None;
        self.database.write(WriteOp::SetLeaseFile(None)).await
    }

    async fn holder(&mut self) -> Result<Option<String>> {
        let name = tokio::fs::read_to_string(&self.path).await.ok();
        Ok(name.filter(|name| !name.is_empty()))
    }
}

impl Drop for FileLease {
    fn drop(&mut self) {
        if self.held.is_some() {
            drop(self.database.write(WriteOp::SetLeaseFile(None)));
        }
    }
}
