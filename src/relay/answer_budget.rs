//! Bounds the memory that the answers to `request` commands take, until their results are stored.
//!
//! An answer stays in its socket until it is its turn, and a large one until there is room for all
//! of it. It waits while it holds none of the bytes, so no two answers can wait for each other.

use std::sync::Arc;

use bytes::Bytes;
use reqwest::Response;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::RelayError;
use super::client::{MAX_ANSWER_BYTES, in_time};

/// Each has a connection to itself, and little else until its answer is read.
const REQUESTS_AT_ONCE: usize = 512;
const ANSWERS_AT_ONCE: usize = 32;
/// An answer up to this size waits for no other.
const SMALL_BYTES: usize = 64 * 1024;
/// Storing an answer takes several times its size. A larger one is read alone.
const LARGE_BYTES_AT_ONCE: usize = 4 * 1024 * 1024;

pub struct AnswerBudget {
    requests: Arc<Semaphore>,
    answers: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
}

/// One answer's share of the budget. Drop it with the answer.
pub struct AnswerRoom {
    largest: usize,
    /// A connection keeps the buffer of its largest answer, so only a few may be used again.
    pub(super) keeps_connection: bool,
    answers: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
    _request: Option<OwnedSemaphorePermit>,
    turn: Option<OwnedSemaphorePermit>,
    reserved: Option<OwnedSemaphorePermit>,
}

impl Default for AnswerBudget {
    fn default() -> Self {
        Self {
            requests: Arc::new(Semaphore::new(REQUESTS_AT_ONCE)),
            answers: Arc::new(Semaphore::new(ANSWERS_AT_ONCE)),
            bytes: Arc::new(Semaphore::new(LARGE_BYTES_AT_ONCE)),
        }
    }
}

impl AnswerBudget {
    /// Waits until one more request may be made. An answer over `largest` will not be read.
    pub async fn room(&self, largest: usize) -> AnswerRoom {
        let request = self.requests.clone().acquire_owned().await.ok();
        let in_progress = REQUESTS_AT_ONCE - self.requests.available_permits();
        AnswerRoom {
            largest: largest.min(MAX_ANSWER_BYTES),
            bytes: self.bytes.clone(),
            answers: self.answers.clone(),
            keeps_connection: in_progress <= ANSWERS_AT_ONCE,
            _request: request,
            turn: None,
            reserved: None,
        }
    }
}

impl AnswerRoom {
    pub(super) async fn read(&mut self, response: &mut Response) -> Result<Bytes, RelayError> {
        let too_large = RelayError::TooLarge(self.largest);
        let most = match response.content_length().map(usize::try_from) {
            None => self.largest,
            Some(Ok(length)) if length <= self.largest => length,
            Some(_) => return Err(too_large),
        };
        self.turn = self.answers.clone().acquire_owned().await.ok();
        let mut body = Vec::new();
        if !in_time(read_up_to(response, &mut body, SMALL_BYTES.min(most))).await? {
            let bytes = most.min(LARGE_BYTES_AT_ONCE) as u32;
            self.reserved = self.bytes.clone().acquire_many_owned(bytes).await.ok();
            body.reserve_exact((bytes as usize).saturating_sub(body.len()));
            if body.len() > most || !in_time(read_up_to(response, &mut body, most)).await? {
                return Err(too_large);
            }
            body.shrink_to_fit();
            if let Some(reserved) = &mut self.reserved {
                drop(reserved.split(reserved.num_permits().saturating_sub(body.len())));
            }
        }
        Ok(body.into())
    }
}

/// Says whether the body ended within `limit`.
async fn read_up_to(
    response: &mut Response,
    body: &mut Vec<u8>,
    limit: usize,
) -> reqwest::Result<bool> {
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        if body.len() > limit {
            return Ok(false);
        }
    }
    Ok(true)
}
