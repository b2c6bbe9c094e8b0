//! What all agents have in common.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use tokio::sync::broadcast;

use crate::sim::options::Options;
use crate::sim::record::Happening;

/// Every agent refers to this. It holds no agent, so there is no reference cycle.
pub struct SharedState {
    pub options: Options,
    pub url: String,
    /// False during a simulated outage.
    pub up: AtomicBool,
    pub happenings: broadcast::Sender<Happening>,
    /// The valid tokens, each with its agent's index.
    pub tokens: RwLock<HashMap<String, usize>>,
    /// The message ids that clients have chosen on `after`, which must be unique across agents.
    pub client_ids: Mutex<HashSet<String>>,
    pub attachments: Mutex<HashMap<Arc<str>, Attachment>>,
    pub webhook_client: OnceLock<reqwest::Result<reqwest::Client>>,
}

#[derive(Clone)]
pub struct Attachment {
    pub owner: Arc<str>,
    pub filename: String,
    pub content_type: String,
    pub size: usize,
    /// `None` until it is uploaded.
    pub content: Option<Bytes>,
}

impl SharedState {
    pub fn new(options: Options, url: String) -> Self {
        Self {
            options,
            url,
            up: AtomicBool::new(true),
            happenings: broadcast::Sender::new(4096),
            tokens: RwLock::default(),
            client_ids: Mutex::default(),
            attachments: Mutex::default(),
            webhook_client: OnceLock::new(),
        }
    }

    pub fn is_up(&self) -> bool {
        self.up.load(SeqCst)
    }
}
