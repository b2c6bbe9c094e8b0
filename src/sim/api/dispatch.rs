//! The path of every API request: it is authenticated, logged, checked against the faults, and then
//! answered by the handler that [`routes`] names.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{self, State};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::StatusCode;

use super::error::{ErrorCode, HandlerResult, NOT_FOUND, TOO_LARGE, bad_token};
use super::request::ApiRequest;
use super::response::{proxy_page, reply, with_retry_after};
use super::routes::{self, RouteEntry, RouteHandler};
use super::{attachment, poll, socket};
use crate::sim::agent::Agent;
use crate::sim::backend::SimBackend;
use crate::sim::ids::instant_now;
use crate::sim::record::{Request, Route};
use crate::sim::request_faults::Effect;

const MAX_BODY_BYTES: usize = 8 << 20;

/// Marks a response that must not be sent: the connection is closed instead.
#[derive(Clone, Copy)]
pub struct CloseConnection;

pub async fn handle(backend: State<Arc<SimBackend>>, request: extract::Request) -> Response {
    let options = &backend.shared.options;
    let (head, body) = request.into_parts();
    let (endpoint, id) = routes::resolve(options, &head.method, head.uri.path());
    let route = endpoint.map(|(route, _)| route);
    let limit =
        if route == Some(Route::Attachment) { attachment::MAX_BYTES } else { MAX_BODY_BYTES };
    let Ok(body) = axum::body::to_bytes(body, limit).await else {
        return TOO_LARGE.because("The request body is too large.").render(options.generation);
    };
    let request = ApiRequest { id: id.into(), head, body };
    let agent = request.token().and_then(|token| backend.authenticate(token));

    let logged = (!options.frugal).then(|| {
        let mut requests = backend.requests.lock();
        requests.push(request.record(route, agent.as_ref()));
        requests.len() - 1
    });
    let outcome = backend.faults.apply(route, agent.as_ref().map(Agent::index), || {
        request.conversation_id(agent.as_ref()?)
    });
    let perform = async || {
        perform(&backend, endpoint, agent, request)
            .await
            .unwrap_or_else(|error| error.render(options.generation))
    };
    let response = match outcome.effect {
        None | Some((Effect::Delay(_), _)) => Some(perform().await),
        Some((Effect::Answer { status, retry_after, body }, _)) => Some(match body {
            Some(body) => with_retry_after(reply(status, body), retry_after),
            None => {
                let error = ErrorCode::of(status, options.generation).because("A scripted fault.");
                error.retry_after(retry_after).render(options.generation)
            }
        }),
        Some((Effect::Html(status), _)) => Some(proxy_page(status)),
        Some((Effect::Hang, fault)) => {
            fault.cleared().await;
            Some(perform().await)
        }
        Some((Effect::LoseResponse, _)) => {
            perform().await;
            None
        }
        Some((Effect::Reset, _)) => None,
    };
    if !outcome.delay.is_zero() {
        tokio::time::sleep(outcome.delay).await;
    }
    if let Some(index) = logged {
        backend.requests.lock()[index].status =
            response.as_ref().map(|response| response.status().as_u16());
    }
    response.unwrap_or_else(|| Extension(CloseConnection).into_response())
}

async fn perform(
    backend: &SimBackend,
    endpoint: Option<RouteEntry>,
    agent: Option<Agent>,
    request: ApiRequest,
) -> HandlerResult {
    let (_, handler) = endpoint.ok_or_else(|| NOT_FOUND.because("No such route."))?;
    match (handler, agent) {
        (RouteHandler::Open(handler), _) => handler(&backend.shared, &request),
        // The proxy in front of Relay's API refuses urllib's default user agent. Its media host
        // does not.
        _ if request.header("user-agent").is_some_and(|name| name.starts_with("Python-urllib")) => {
            Ok((StatusCode::FORBIDDEN, "error code: 1010").into_response())
        }
        (_, None) => Err(bad_token()),
        (RouteHandler::Agent(handler), Some(agent)) => {
            agent.update(|state| handler(state, &request))
        }
        (RouteHandler::Poll, Some(agent)) => poll::poll(&agent, &request).await,
        (RouteHandler::Socket, Some(agent)) => socket::upgrade(agent, request).await,
    }
}

impl ApiRequest {
    /// The conversation that the path or the body names, directly or through a message.
    fn conversation_id(&self, agent: &Agent) -> Option<String> {
        if self.id.is_empty() {
            let field = agent.shared().options.id_field();
            return self.json().ok()?[field].as_str().map(Into::into);
        }
        let of_message = agent.read(|state| {
            let (chat, _) = state.chats.at(state.chats.locate(&self.id)?);
            Some(chat.id.to_string())
        });
        of_message.or_else(|| Some(self.id.clone()))
    }

    fn record(&self, route: Option<Route>, agent: Option<&Agent>) -> Request {
        Request {
            agent_id: agent.map(|agent| agent.id().into()),
            route,
            method: self.head.method.to_string(),
            path: self.head.uri.path().into(),
            query: self.head.uri.query().unwrap_or_default().into(),
            user_agent: self.header("user-agent").map(Into::into),
            idempotency_key: self.header("idempotency-key").map(Into::into),
            // A copy, or the log would keep each connection's whole read buffer alive.
            body: Bytes::copy_from_slice(&self.body),
            received: instant_now(),
            status: None,
        }
    }
}
