//! Bounds the memory that responses to `request` commands take until their results are stored.
//!
//! A response stays unread in its socket until it gets a slot, and a large one until there is room
//! for all of it. It reserves its bytes in one step, so two responses cannot deadlock.

use std::sync::Arc;

use bytes::Bytes;
use reqwest::Response;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::error::RelayError;
use super::response::{MAX_RESPONSE_BYTES, with_timeout};

/// Requests in progress. Each costs a connection, and little else until its response is read.
const MAX_REQUESTS: usize = 512;
const MAX_RESPONSES: usize = 32;
/// A response up to this size needs no reservation of bytes.
const SMALL_BYTES: usize = 64 * 1024;
/// Storing a response takes several times its size. One larger than this is read alone.
const MAX_LARGE_BYTES: usize = 4 * 1024 * 1024;

#[derive(Clone)]
pub struct ResponseBudget {
    requests: Arc<Semaphore>,
    responses: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
}

/// One response's share of the budget. Drop it with the response.
pub struct ResponsePermit {
    max_bytes: usize,
    /// A connection keeps the buffer of its largest response, so only a few are kept alive.
    pub(super) keep_alive: bool,
    budget: ResponseBudget,
    _request_slot: Option<OwnedSemaphorePermit>,
    response_slot: Option<OwnedSemaphorePermit>,
    reserved_bytes: Option<OwnedSemaphorePermit>,
}

impl Default for ResponseBudget {
    fn default() -> Self {
        Self {
            requests: Arc::new(Semaphore::new(MAX_REQUESTS)),
            responses: Arc::new(Semaphore::new(MAX_RESPONSES)),
            bytes: Arc::new(Semaphore::new(MAX_LARGE_BYTES)),
        }
    }
}

impl ResponseBudget {
    /// Waits until one more request may be made. A response over `max_bytes` will not be read.
    pub async fn room(&self, max_bytes: usize) -> ResponsePermit {
        let request = self.requests.clone().acquire_owned().await.ok();
        let in_progress = MAX_REQUESTS - self.requests.available_permits();
        ResponsePermit {
            max_bytes: max_bytes.min(MAX_RESPONSE_BYTES),
            budget: self.clone(),
            keep_alive: in_progress <= MAX_RESPONSES,
            _request_slot: request,
            response_slot: None,
            reserved_bytes: None,
        }
    }
}

impl ResponsePermit {
    pub(super) async fn read(&mut self, response: &mut Response) -> Result<Bytes, RelayError> {
        let too_large = RelayError::TooLarge(self.max_bytes);
        let limit = match response.content_length().map(usize::try_from) {
            None => self.max_bytes,
            Some(Ok(length)) if length <= self.max_bytes => length,
            Some(_) => return Err(too_large),
        };
        self.response_slot = self.budget.responses.clone().acquire_owned().await.ok();
        let mut body = Vec::new();
        if !with_timeout(read_up_to(response, &mut body, SMALL_BYTES.min(limit))).await? {
            let bytes = limit.min(MAX_LARGE_BYTES) as u32;
            self.reserved_bytes = self.budget.bytes.clone().acquire_many_owned(bytes).await.ok();
            body.reserve_exact((bytes as usize).saturating_sub(body.len()));
            if body.len() > limit || !with_timeout(read_up_to(response, &mut body, limit)).await? {
                return Err(too_large);
            }
            body.shrink_to_fit();
            if let Some(reserved_bytes) = &mut self.reserved_bytes {
                drop(reserved_bytes.split(reserved_bytes.num_permits().saturating_sub(body.len())));
            }
        }
        Ok(body.into())
    }
}

/// Returns whether the body ended within `limit`.
async fn read_up_to(
    response: &mut Response,
    body: &mut Vec<u8>,
    limit: usize,
) -> Result<bool, RelayError> {
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        if body.len() > limit {
            return Ok(false);
        }
    }
    Ok(true)
}
