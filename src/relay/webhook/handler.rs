//! Verifies a webhook request and hands its event on.
//!
//! Relay drops an event for good on a 4xx. So whatever may be the bridge's own fault, such as a
//! secret that is still being rolled out or a wrong clock, is a 503.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Body;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;
use tracing::{info, warn};

use super::signature::{SignatureHeaders, Verifier};
use crate::config::Secret;
use crate::relay::source::Halted;
use crate::util::clock;

pub const MAX_BODY_BYTES: usize = 8 * 1024 * 1024;
/// Relay allows ten seconds.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(8);
/// Bodies up to this size take nothing from the shared budget, so large ones cannot starve them.
const SMALL_BODY_BYTES: usize = 16 * 1024;
const LARGE_BODY_BUDGET_BYTES: usize = 32 * 1024 * 1024;

/// Stores a verified body. `Ok` allows a 2xx.
pub type Deliver = Box<dyn Fn(Bytes) -> BoxFuture<'static, Result<(), Halted>> + Send + Sync>;

/// Where one agent's webhooks arrive.
pub struct Endpoint {
    agent: String,
    verifier: Verifier,
    refused: Counter,
    /// Anyone on the internet can cause refusals, so only the first is logged, and the recovery.
    warned: AtomicBool,
    recovered: AtomicBool,
    deliver: Deliver,
}

impl Endpoint {
    pub fn new(agent: &str, secrets: Secret, refused: Counter, deliver: Deliver) -> Self {
        Self {
            agent: agent.to_owned(),
            verifier: Verifier::new(secrets),
            refused,
            warned: AtomicBool::new(false),
            recovered: AtomicBool::new(false),
            deliver,
        }
    }

    fn refuse(&self, cause: &'static str, fix: &'static str) -> Rejection {
        self.refused.inc();
        if !self.warned.swap(true, Ordering::Relaxed) {
            warn!(agent = self.agent, cause, fix, "a webhook was refused");
        }
        unavailable(cause)
    }

    fn accept(&self) {
        if self.warned.load(Ordering::Relaxed) && !self.recovered.swap(true, Ordering::Relaxed) {
            info!(agent = self.agent, "webhooks are accepted again");
        }
    }
}

/// The endpoints of all agents.
pub struct Webhooks {
    /// By path.
    endpoints: HashMap<String, Endpoint>,
    pub(super) connections_dropped: Counter,
    /// One permit per byte.
    budget: Semaphore,
}

/// A response's status and text.
type Rejection = (StatusCode, &'static str);

fn unavailable(reason: &'static str) -> Rejection {
    (StatusCode::SERVICE_UNAVAILABLE, reason)
}

impl Webhooks {
    pub fn new(endpoints: HashMap<String, Endpoint>, connections_dropped: Counter) -> Self {
        Self { endpoints, connections_dropped, budget: Semaphore::new(LARGE_BODY_BUDGET_BYTES) }
    }

    /// Answers one delivery that came without a connection, as from an in-process simulator.
    pub async fn handle(&self, request: Request<Bytes>) -> StatusCode {
        let trusted = AtomicBool::new(false);
        self.respond(request.map(Full::new), &trusted).await.status()
    }

    /// Answers one delivery, and sets `trusted` if its signature is valid.
    pub(super) async fn respond(
        &self,
        request: Request<impl Body<Data = Bytes> + Unpin>,
        trusted: &AtomicBool,
    ) -> Response<Full<Bytes>> {
        let (status, reason) =
            match timeout(RESPONSE_TIMEOUT, self.verify_and_deliver(request, trusted)).await {
                Ok(Ok(())) => (StatusCode::OK, ""),
                Ok(Err(rejection)) => rejection,
                Err(_) => unavailable("the event could not be read and stored in time"),
            };
        let mut response = Response::new(reason.into());
        *response.status_mut() = status;
        response
    }

    async fn verify_and_deliver(
        &self,
        request: Request<impl Body<Data = Bytes> + Unpin>,
        trusted: &AtomicBool,
    ) -> Result<(), Rejection> {
        let (head, body) = request.into_parts();
        let unsigned = (StatusCode::UNAUTHORIZED, "no Standard Webhooks headers");
        let signed = SignatureHeaders::from_headers(&head.headers).ok_or(unsigned)?;
        let endpoint = self.endpoints.get(head.uri.path().trim_end_matches('/'));
        let endpoint = endpoint
            .filter(|_| head.method == Method::POST)
            .ok_or(unavailable("no agent takes this method at this path"))?;
        let (bytes, _permits) = self.read(body).await?;
        if !signed.is_fresh(clock::now().as_second()) {
            let cause = "the timestamp is over five minutes from this host's clock";
            return Err(endpoint.refuse(cause, "If Relay sent it, set the clock."));
        }
        if !endpoint.verifier.verifies(&signed, &bytes) {
            let cause = "the signature matches no secret";
            return Err(endpoint.refuse(cause, "If Relay sent it, correct `webhook.secret`."));
        }
        endpoint.accept();
        trusted.store(true, Ordering::Relaxed);
        let stored = (endpoint.deliver)(bytes).await;
        stored.map_err(|Halted| unavailable("the broker has not confirmed the event"))
    }

    /// Reads the body. The budget is charged as bytes arrive, so a client that only announces a
    /// large body costs nothing.
    async fn read(
        &self,
        mut body: impl Body<Data = Bytes> + Unpin,
    ) -> Result<(Bytes, SemaphorePermit<'_>), Rejection> {
        let too_large = (StatusCode::PAYLOAD_TOO_LARGE, "the body is over 8 MiB");
        if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large);
        }
        let reserve = |bytes: usize| {
            let permits = self.budget.try_acquire_many(bytes as u32);
            permits.map_err(|_| unavailable("too many large bodies at once"))
        };
        let (mut bytes, mut permits) = (Vec::new(), reserve(0)?);
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|_| unavailable("the body broke off"))?;
            let chunk = frame.into_data().unwrap_or_default();
            let length = bytes.len() + chunk.len();
            if length > MAX_BODY_BYTES {
                return Err(too_large);
            }
            if length > SMALL_BODY_BYTES {
                permits.merge(reserve(chunk.len())?);
            }
            if bytes.is_empty() && body.is_end_stream() {
                return Ok((chunk, permits));
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes.into(), permits))
    }
}
