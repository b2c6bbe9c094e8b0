//! An agent's webhook subscriptions, and the deliveries that wait for them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, StatusCode};
use url::Url;

use crate::sim::ids::Millis;
use crate::sim::signing::SigningSecret;

#[derive(Default)]
pub struct WebhookState {
    pub subscriptions: Vec<StoredSubscription>,
    pub queue: VecDeque<WebhookAttempt>,
    /// For each event being delivered, how many subscriptions are still trying.
    pub trying: HashMap<usize, usize>,
    /// Rises when the queue is abandoned. Attempts from an earlier epoch are not retried.
    pub epoch: u64,
    pub in_flight: usize,
    /// How many attempts have started. It picks a subscription's next target.
    pub started: usize,
}

pub struct StoredSubscription {
    pub id: Arc<str>,
    /// As registered.
    pub url: String,
    /// Where requests go, in turn. With none, every attempt fails.
    pub targets: Vec<DeliveryTarget>,
    /// Newest first; each one signs.
    pub secrets: Arc<[SigningSecret]>,
    /// `None` is every type.
    pub event_types: Option<Vec<String>>,
    pub active: bool,
    pub created_at: Millis,
}

/// Gives the response's status, or `None` for a failed connection.
type WebhookHandler =
    dyn Fn(Request<Bytes>) -> BoxFuture<'static, Option<StatusCode>> + Send + Sync;

#[derive(Clone)]
pub enum DeliveryTarget {
    Http(Url),
    InProcess { path: Arc<str>, handler: Arc<WebhookHandler> },
}

pub struct WebhookAttempt {
    pub event: usize,
    pub subscription: Arc<str>,
    pub number: u32,
    pub epoch: u64,
}

impl WebhookState {
    pub fn find(&mut self, id: &str) -> Option<&mut StoredSubscription> {
        self.subscriptions.iter_mut().find(|subscription| &*subscription.id == id)
    }

    pub fn enabled(&self) -> usize {
        self.subscriptions.iter().filter(|subscription| subscription.active).count()
    }

    /// Drops the queued attempts, and the retries of those that have started.
    pub fn abandon(&mut self) {
        self.queue.clear();
        self.trying.clear();
        self.epoch += 1;
    }
}
