//! The HTTP client. It sends requests to Relay's origin, and to no other.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue};
use reqwest::{Request, Response};
use secrecy::ExposeSecret;
use tokio::io::DuplexStream;
use url::Url;

use super::call::{Call, TIMEOUT};
use super::error::RelayError;
use super::in_process::Dialer;
use super::pool::{Pool, Sharing};
use super::response::{RelayResponse, with_timeout};
use super::response_budget::ResponsePermit;
use crate::config::{RelayConfig, Secret};
use crate::util::problem::Problem;

/// How long a call may take if its response has to wait for the response budget.
const TIMEOUT_WITH_BUDGET: Duration = Duration::from_secs(10 * 60);

/// Relay's address and the connections to it, which all agents share.
#[derive(Clone)]
pub struct Relay {
    url: Arc<Url>,
    backend: Backend,
}

#[derive(Clone)]
enum Backend {
    Network(Arc<Pool>),
    InProcess(Dialer),
}

impl Relay {
    pub fn new(config: &RelayConfig) -> Result<Self, Problem> {
        let backend = Backend::Network(Arc::new(Pool::new(config)?));
        Ok(Self { url: Arc::new(config.url.clone()), backend })
    }

    /// For tests: opens no socket, and sends each request over a new stream from `dial`.
    pub fn in_process(
        config: &RelayConfig,
        dial: impl Fn() -> io::Result<DuplexStream> + Send + Sync + 'static,
    ) -> Self {
        Self {
            url: Arc::new(config.url.clone()),
            backend: Backend::InProcess(Dialer(Arc::new(dial))),
        }
    }

    /// A client that keeps the token's present value, because a rotated token may belong to
    /// another agent.
    pub(super) fn client(&self, token: &Secret) -> Result<AgentClient, RelayError> {
        let bearer = format!("Bearer {}", token.current().expose_secret());
        let mut authorization = HeaderValue::try_from(bearer).map_err(|_| {
            let cause = "the Agent Token holds a character that no token has";
            RelayError::Setup(Problem::new(cause, "Copy it again."))
        })?;
        authorization.set_sensitive(true);
        Ok(AgentClient { relay: self.clone(), authorization })
    }
}

/// Makes calls with one agent's token.
pub struct AgentClient {
    relay: Relay,
    authorization: HeaderValue,
}

type ResponseFuture<'a> = BoxFuture<'a, Result<Response, RelayError>>;

impl AgentClient {
    pub async fn call(&self, call: &Call) -> Result<RelayResponse, RelayError> {
        let response = self.send(self.request(call)?, Sharing::Multiplexed)?;
        let response = response.await?;
        Box::pin(RelayResponse::read(response)).await
    }

    /// For a call whose response may be large. An HTTP/1.1 connection keeps a buffer as large as
    /// its largest response, so this one stays off those that hold thousands of long polls.
    pub async fn call_large(&self, call: &Call) -> Result<RelayResponse, RelayError> {
        let response = self.send(self.request(call)?, Sharing::Exclusive)?;
        RelayResponse::read(response.await?).await
    }

    /// Reads the response only when the budget allows. The call gets its own connection: over
    /// HTTP/2, unread responses would use up the flow-control window that sends share.
    pub async fn call_budgeted(
        &self,
        call: &Call,
        permit: &mut ResponsePermit,
    ) -> Result<RelayResponse, RelayError> {
        let mut request = self.request(call)?;
        *request.timeout_mut() = Some(TIMEOUT_WITH_BUDGET);
        if !permit.keep_alive {
            let close = HeaderValue::from_static("close");
            request.headers_mut().insert(CONNECTION, close);
        }
        let mut response = with_timeout(self.send(request, Sharing::Exclusive)?).await?;
        let body = permit.read(&mut response).await?;
        RelayResponse::new(response.status(), response.headers(), body)
    }

    /// Makes a call with the `headers` that ask to upgrade its connection.
    pub async fn upgrade(&self, call: &Call, headers: HeaderMap) -> Result<Response, RelayError> {
        let mut request = self.request(call)?;
        request.headers_mut().extend(headers);
        self.send(request, Sharing::Exclusive)?.await
    }

    fn request(&self, call: &Call) -> Result<Request, RelayError> {
        let mut url = Url::clone(&self.relay.url);
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.clear().extend(&call.path);
        }
        url.set_query(call.query.as_deref());
        let mut request = Request::new(call.method.clone(), url);
        let headers = request.headers_mut();
        headers.insert(AUTHORIZATION, self.authorization.clone());
        if let Some(key) = &call.idempotency_key {
            let key = key.parse().map_err(RelayError::connection)?;
            headers.insert("idempotency-key", key);
        }
        if call.body.is_some() {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        *request.body_mut() = call.body.clone().map(Into::into);
        *request.timeout_mut() = Some(TIMEOUT + call.hold);
        Ok(request)
    }

    /// Not an `async fn`, whose future would keep room for `request` throughout a long poll.
    fn send(&self, request: Request, sharing: Sharing) -> Result<ResponseFuture<'_>, RelayError> {
        Ok(match &self.relay.backend {
            Backend::Network(pool) => Box::pin(pool.send(request, sharing)?),
            Backend::InProcess(dialer) => Box::pin(dialer.send(request)),
        })
    }
}
