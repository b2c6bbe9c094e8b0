//! The lease as a lock on a file beside the database, which the kernel drops with its process.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::file::{Identity, unusable};
use super::store::Store;
use super::writer::Change;
use crate::broker::{BrokerError, Lease, Result};

const LOOK_EVERY: Duration = Duration::from_millis(100);

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

pub struct FileLease {
    store: Arc<Store>,
    path: PathBuf,
    holder: String,
    held: Option<Identity>,
}

impl FileLease {
    pub fn new(store: Arc<Store>, holder: &str) -> Self {
        let mut path = store.path.clone().into_os_string();
        let name = utf8_percent_encode(&store.names.state, ESCAPED);
        path.push(format!("-{name}.lock"));
        Self {
            store,
            path: path.into(),
            holder: holder.to_owned(),
            held: None,
        }
    }

    fn try_lock(&self) -> Result<Option<File>> {
        let file = File::options().append(true).create(true).open(&self.path);
        let mut file = file.map_err(|error| unusable(&self.path, error))?;
        match file.try_lock() {
            Ok(()) => {
                // The name is only for display, so a full disk may leave it out.
                (file
                    .set_len(0)
                    .and_then(|()| file.write_all(self.holder.as_bytes())))
                .ok();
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
            self.store.ending.check()?;
            match self.try_lock()? {
                Some(file) => {
                    self.held = Some(Identity::new(&self.path, file.metadata())?);
                    self.store.write(Change::Lock(Some(file))).await?;
                }
                None => tokio::time::sleep(LOOK_EVERY).await,
            }
        }
        self.renew().await.map(|()| Duration::ZERO)
    }

    async fn renew(&mut self) -> Result<()> {
        self.store.ending.check()?;
        match &self.held {
            Some(file) => file.check().map_err(|cause| self.store.ending.end(cause)),
            None => Err(BrokerError::unavailable("the lease is not held")),
        }
    }

    async fn release(&mut self) -> Result<()> {
        self.renew().await?;
        self.held = None;
        self.store.write(Change::Lock(None)).await
    }

    async fn holder(&mut self) -> Result<Option<String>> {
        let name = tokio::fs::read_to_string(&self.path).await.ok();
        Ok(name.filter(|name| !name.is_empty()))
    }
}

impl Drop for FileLease {
    fn drop(&mut self) {
        if self.held.is_some() {
            drop(self.store.write(Change::Lock(None)));
        }
    }
}
