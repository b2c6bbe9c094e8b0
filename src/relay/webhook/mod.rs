//! The webhook listener.
//!
//! Relay drops an event for good on a 4xx. So whatever may be the bridge's own fault, such as a
//! secret that is still being rolled out or a wrong clock, is a 503.

mod connections;
mod signature;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;
use tracing::{info, warn};

use self::connections::Trusted;
pub use self::connections::serve;
use self::signature::{Signed, Verifier};
use crate::config::Secret;
use crate::source::Halted;

pub const MAX_BODY_BYTES: usize = 8 * 1024 * 1024;
pub const MAX_CONNECTIONS: usize = 1024;
pub const MAX_HEADER_BYTES: usize = 16 * 1024;
/// Also how long an idle connection stays open.
pub const HEADERS_WITHIN: Duration = Duration::from_secs(10);
/// Relay allows ten seconds.
pub const ANSWER_WITHIN: Duration = Duration::from_secs(8);
/// Bodies up to this size never wait for the shared room, so large ones cannot starve them.
const SMALL_BODY_BYTES: usize = 16 * 1024;
const ROOM_FOR_LARGE_BODIES: usize = 32 * 1024 * 1024;

/// Stores a verified body. `Ok` allows a 2xx.
pub type Deliver = Box<dyn Fn(Bytes) -> BoxFuture<'static, Result<(), Halted>> + Send + Sync>;

pub struct Endpoint {
    agent: String,
    verifier: Verifier,
    refused: Counter,
    /// Strangers can cause refusals at will, so only the first is logged, and its end.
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

    fn refuse(&self, cause: &'static str, fix: &'static str) -> Refusal {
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

pub struct Webhooks {
    /// By path.
    endpoints: HashMap<String, Endpoint>,
    connections_dropped: Counter,
    room: Semaphore,
}

type Refusal = (StatusCode, &'static str);

fn unavailable(reason: &'static str) -> Refusal {
    (StatusCode::SERVICE_UNAVAILABLE, reason)
}

impl Webhooks {
    pub fn new(endpoints: HashMap<String, Endpoint>, connections_dropped: Counter) -> Self {
        Self {
            endpoints,
            connections_dropped,
            room: Semaphore::new(ROOM_FOR_LARGE_BODIES),
        }
    }

    async fn answer(&self, request: Request<Incoming>, trusted: &Trusted) -> Response<Full<Bytes>> {
        let (status, reason) = match timeout(ANSWER_WITHIN, self.take(request, trusted)).await {
            Ok(Ok(())) => (StatusCode::OK, ""),
            Ok(Err(refusal)) => refusal,
            Err(_) => unavailable("the event could not be read and stored in time"),
        };
        let mut response = Response::new(reason.into());
        *response.status_mut() = status;
        response
    }

    async fn take(&self, request: Request<Incoming>, trusted: &Trusted) -> Result<(), Refusal> {
        let (head, body) = request.into_parts();
        let unsigned = (StatusCode::UNAUTHORIZED, "no Standard Webhooks headers");
        let signed = Signed::from_headers(&head.headers).ok_or(unsigned)?;
        let endpoint = self.endpoints.get(head.uri.path().trim_end_matches('/'));
        let endpoint = (endpoint.filter(|_| head.method == Method::POST))
            .ok_or(unavailable("no agent takes this method at this path"))?;
        let (bytes, _room) = self.read(body).await?;
        if !signed.is_fresh(Timestamp::now().as_second()) {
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

    /// Room is charged as bytes arrive, so announcing a large body costs the bridge nothing.
    async fn read(&self, mut body: Incoming) -> Result<(Bytes, SemaphorePermit<'_>), Refusal> {
        let too_large = (StatusCode::PAYLOAD_TOO_LARGE, "the body is over 8 MiB");
        if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large);
        }
        let take_room = |bytes: usize| {
            let room = self.room.try_acquire_many(bytes as u32);
            room.map_err(|_| unavailable("too many large bodies at once"))
        };
        let (mut bytes, mut room) = (Vec::new(), take_room(0)?);
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|_| unavailable("the body broke off"))?;
            let chunk = frame.into_data().unwrap_or_default();
            let length = bytes.len() + chunk.len();
            if length > MAX_BODY_BYTES {
                return Err(too_large);
            }
            if length > SMALL_BODY_BYTES {
                room.merge(take_room(chunk.len())?);
            }
            if bytes.is_empty() && body.is_end_stream() {
                return Ok((chunk, room));
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes.into(), room))
    }
}
