//! Relay's HTTP API. Every request is logged, meets the faults, is authenticated, and is then
//! answered by the handler that [`routes`] names.

mod action;
pub mod attachment;
pub mod draft;
mod history;
mod identity;
mod parts;
pub mod poll;
pub mod refusal;
mod routes;
mod send;
mod socket;
pub mod stream;
mod subscription;

use std::{ops::RangeInclusive, sync::Arc, time::Instant};

use axum::{
    Extension,
    body::Body,
    extract,
    response::{Html, IntoResponse, Response},
};
use bytes::Bytes;
use http::{StatusCode, header::CONTENT_TYPE, request::Parts};
use serde_json::Value;

use self::{
    refusal::{
        INVALID, Kind, NOT_FOUND, Refusal, TOO_LARGE, UNAUTHORIZED, require, with_retry_after,
    },
    routes::{Endpoint, Handler},
};
use super::{Agent, Effect, Request, Route, server::Severed, state::State, world::World};

const LARGEST_BODY: usize = 8 << 20;

type Answer = Result<Response, Refusal>;

/// A request, read whole.
pub struct Call {
    head: Parts,
    body: Bytes,
    /// The id in the path, if there is one.
    id: String,
}

pub async fn answer(
    extract::State(world): extract::State<Arc<World>>,
    request: extract::Request,
) -> Response {
    let options = &world.shared.options;
    let (head, body) = request.into_parts();
    let (endpoint, id) = routes::resolve(options, &head.method, head.uri.path());
    let route = endpoint.map(|(route, _)| route);
    let limit = if route == Some(Route::Attachment) {
        attachment::LARGEST
    } else {
        LARGEST_BODY
    };
    let Ok(body) = axum::body::to_bytes(body, limit).await else {
        return TOO_LARGE
            .because("The request body is too large.")
            .render(options.generation);
    };
    let call = Call {
        id: id.into(),
        head,
        body,
    };
    let agent = call.token().and_then(|token| world.authenticate(token));

    let logged = (!options.frugal).then(|| {
        let mut requests = world.requests.lock();
        requests.push(call.record(route, agent.as_ref()));
        requests.len() - 1
    });
    let verdict = world
        .faults
        .judge(route, agent.as_ref().map(Agent::index), || {
            call.conversation_id(agent.as_ref()?)
        });
    let perform = async || {
        perform(&world, endpoint, agent, call)
            .await
            .unwrap_or_else(|refusal| refusal.render(options.generation))
    };
    let response = match verdict.effect {
        None | Some((Effect::Delay(_), _)) => Some(perform().await),
        Some((
            Effect::Answer {
                status,
                retry_after,
                body: Some(body),
            },
            _,
        )) => Some(with_retry_after(reply(status, body), retry_after)),
        Some((
            Effect::Answer {
                status,
                retry_after,
                body: None,
            },
            _,
        )) => {
            let refusal = Kind::of(status, options.generation).because("A scripted fault.");
            Some(refusal.retry_after(retry_after).render(options.generation))
        }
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
    if !verdict.delay.is_zero() {
        tokio::time::sleep(verdict.delay).await;
    }
    if let Some(index) = logged {
        world.requests.lock()[index].status =
            response.as_ref().map(|response| response.status().as_u16());
    }
    response.unwrap_or_else(|| Extension(Severed).into_response())
}

async fn perform(
    world: &World,
    endpoint: Option<Endpoint>,
    agent: Option<Agent>,
    call: Call,
) -> Answer {
    let (_, handler) = endpoint.ok_or_else(|| NOT_FOUND.because("No such route."))?;
    match (handler, agent) {
        (Handler::Open(handle), _) => handle(&world.shared, &call),
        // The front of Relay's API refuses this library's default; its media host does not.
        _ if call
            .header("user-agent")
            .is_some_and(|name| name.starts_with("Python-urllib")) =>
        {
            Ok((StatusCode::FORBIDDEN, "error code: 1010").into_response())
        }
        (_, None) => Err(bad_token()),
        (Handler::Agent(handle), Some(agent)) => agent.update(|state| handle(state, &call)),
        (Handler::Poll, Some(agent)) => poll::poll(&agent, &call).await,
        (Handler::Socket, Some(agent)) => socket::upgrade(agent, call).await,
    }
}

fn bad_token() -> Refusal {
    UNAUTHORIZED.because("The Agent Token is missing or not valid.")
}

fn status_code(status: u16) -> StatusCode {
    StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
}

fn reply(status: u16, json: impl Into<Body>) -> Response {
    (
        status_code(status),
        [(
            CONTENT_TYPE,
            http::HeaderValue::from_static("application/json"),
        )],
        json.into(),
    )
        .into_response()
}

fn no_content() -> Answer {
    Ok(StatusCode::NO_CONTENT.into_response())
}

fn proxy_page(status: u16) -> Response {
    let page = format!(
        "<!DOCTYPE html>\n<html><head><title>{status}</title></head><body><h1>Error {status}</h1></body></html>\n"
    );
    (status_code(status), Html(page)).into_response()
}

impl Call {
    fn header(&self, name: &str) -> Option<&str> {
        std::str::from_utf8(self.head.headers.get(name)?.as_bytes()).ok()
    }

    fn token(&self) -> Option<&str> {
        self.header("authorization")?.strip_prefix("Bearer ")
    }

    fn parameters(&self, name: &str) -> impl Iterator<Item = String> {
        let pairs =
            url::form_urlencoded::parse(self.head.uri.query().unwrap_or_default().as_bytes());
        pairs
            .filter(move |(key, _)| key == name)
            .map(|(_, value)| value.into_owned())
    }

    fn parameter(&self, name: &str) -> Option<String> {
        self.parameters(name).next()
    }

    fn number(&self, name: &str, bounds: RangeInclusive<usize>) -> Result<Option<usize>, Refusal> {
        let check = |text: String| {
            let refusal = || {
                INVALID.because(format!(
                    "{name} must be an integer from {} to {}.",
                    bounds.start(),
                    bounds.end()
                ))
            };
            text.parse()
                .ok()
                .filter(|number| bounds.contains(number))
                .ok_or_else(refusal)
        };
        self.parameter(name).map(check).transpose()
    }

    /// The body, which must be a JSON object.
    fn json(&self) -> Result<Value, Refusal> {
        let declared = self
            .header("content-type")
            .is_some_and(|value| value.starts_with("application/json"));
        require(declared, "Content-Type must be application/json.")?;
        let body = serde_json::from_slice(&self.body)
            .ok()
            .filter(Value::is_object);
        body.ok_or_else(|| INVALID.because("The body must be a JSON object."))
    }

    /// The conversation that the path or the body names, directly or through a message.
    fn conversation_id(&self, agent: &Agent) -> Option<String> {
        if self.id.is_empty() {
            return Some(
                self.json().ok()?[agent.shared().options.id_field()]
                    .as_str()?
                    .into(),
            );
        }
        let of_message = agent.read(|state| {
            Some(
                state
                    .chats
                    .at(state.chats.locate(&self.id)?)
                    .0
                    .id
                    .to_string(),
            )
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
            received: Instant::now(),
            status: None,
        }
    }
}

impl State {
    fn find_chat(&self, id: &str) -> Result<usize, Refusal> {
        self.chats
            .with_id(id)
            .ok_or_else(|| NOT_FOUND.because("No such conversation."))
    }

    fn find_message(&self, id: &str) -> Result<super::chat::Place, Refusal> {
        self.chats
            .locate(id)
            .ok_or_else(|| NOT_FOUND.because("No such message."))
    }
}
