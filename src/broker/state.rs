//! A small key-value store, through which a leader hands its state to the next.

use std::collections::HashMap;

use async_trait::async_trait;
use bytes::Bytes;

use super::error::Result;
use super::receipt::Receipt;

#[async_trait]
pub trait StateStore: Send + Sync {
    /// Every value saved so far. For the lease holder it is never stale or partial; for anyone
    /// else it may be either.
    async fn load_state(&self) -> Result<SavedState>;

    /// Durably replaces a value of up to 256 KiB. Only the lease holder calls it, after
    /// `load_state`, and never twice at once for one key. Keys match `[a-z0-9.-]{1,100}`.
    async fn save_state(&self, key: &str, value: Bytes) -> Result<()>;
}

#[derive(Debug)]
pub struct SavedState {
    pub values: HashMap<String, Bytes>,
    /// Stands for the receipts of earlier leaders, whose stored messages the values point to.
    pub receipt: Receipt,
}
