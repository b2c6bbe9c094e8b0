//! `/sim/...`: the simulator's own routes, for tests in any language.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::agent::Agent;
use super::backend::SimBackend;
use super::conversation::Conversation;
use super::record::{Event, Route, Sent};
use super::request_faults::{Effect, Fault};

/// The most messages that one request may make.
const MAX_MESSAGES: usize = 100_000;
/// The most text that one request may make.
const MAX_BYTES: usize = 256 << 20;

type Backend = State<Arc<SimBackend>>;
type ControlResult<T> = Result<T, (StatusCode, String)>;

pub fn routes() -> Router<Arc<SimBackend>> {
    Router::new()
        .route("/sim/status", get(status))
        .route("/sim/say", post(say))
        .route("/sim/emit", post(emit))
        .route("/sim/transcript", get(transcript))
        .route("/sim/faults", post(inject).delete(clear))
        .route("/sim/disrupt", post(disrupt))
}

fn bad_request<T>(reason: &str) -> ControlResult<T> {
    Err((StatusCode::BAD_REQUEST, format!("{reason}\n")))
}

/// The agent with this handle or id; by default the first.
fn find_agent(backend: &SimBackend, name: Option<&str>) -> ControlResult<Agent> {
    let agents = backend.agents.read();
    let found = agents
        .iter()
        .find(|agent| name.is_none_or(|name| name == agent.handle() || name == agent.id()));
    found.cloned().ok_or_else(|| {
        let count = agents.len();
        let reason = format!("no such agent; there are agent-1 to agent-{count}\n");
        (StatusCode::NOT_FOUND, reason)
    })
}

async fn status(backend: Backend) -> Json<Value> {
    let describe = |agent: &Agent| {
        let counts = agent.counts();
        json!({"id": agent.id(), "handle": agent.handle(), "pending": counts.pending(), "counts": counts, "violations": agent.violations()})
    };
    Json(json!({"agents": backend.agents.read().iter().map(describe).collect::<Vec<_>>()}))
}

// Also the arguments of `sim say`, whose help these comments are.
#[derive(Debug, Serialize, Deserialize, clap::Args)]
#[serde(deny_unknown_fields)]
#[group(skip)]
pub struct SayRequest {
    #[arg(skip)]
    pub agent: Option<String>,
    /// Any name; it is also the person's handle
    conversation: String,
    /// What the person writes
    text: String,
    /// Make a new conversation a group
    #[arg(long)]
    #[serde(default)]
    group: bool,
    /// Say this many messages, numbered
    #[arg(long, value_name = "N")]
    count: Option<usize>,
    /// Spread them over this many conversations, numbered
    #[arg(long, value_name = "N", requires = "count")]
    conversations: Option<usize>,
}

fn event_ids(event: &Event) -> Value {
    json!({"event_id": event.id, "conversation_id": event.conversation_id, "message_id": event.message_id})
}

async fn say(backend: Backend, Json(say): Json<SayRequest>) -> ControlResult<Json<Value>> {
    let agent = find_agent(&backend, say.agent.as_deref())?;
    let count = say.count.unwrap_or(1);
    if say.conversation.is_empty() || say.text.is_empty() || say.conversations == Some(0) {
        return bad_request(
            "conversation and text must not be empty, and conversations must not be 0",
        );
    }
    if count > MAX_MESSAGES || count * (say.text.len() + say.conversation.len()) > MAX_BYTES {
        return bad_request("one request makes 100,000 messages and 256 MiB at most");
    }
    let mut events = Vec::with_capacity(count);
    for number in 0..count {
        let name = match say.conversations {
            Some(all) => format!("{}-{}", say.conversation, number % all + 1),
            None => say.conversation.clone(),
        };
        let text = match say.count {
            Some(_) => format!("{} {}", say.text, number + 1),
            None => say.text.clone(),
        };
        let conversation = Conversation::open(&agent, &name, say.group);
        events.push(event_ids(&conversation.say(&text)));
        tokio::task::consume_budget().await;
    }
    Ok(Json(json!({"events": events})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct EmitRequest {
    agent: Option<String>,
    conversation: Option<String>,
    event_type: String,
    data: Value,
}

async fn emit(backend: Backend, Json(emit): Json<EmitRequest>) -> ControlResult<Json<Value>> {
    let agent = find_agent(&backend, emit.agent.as_deref())?;
    Ok(Json(event_ids(&match emit.conversation {
        Some(name) => agent.conversation(&name).emit(&emit.event_type, &emit.data),
        None => agent.emit(&emit.event_type, &emit.data),
    })))
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TranscriptQuery {
    pub agent: Option<String>,
    pub conversation: Option<String>,
    /// Hold the request until there are this many messages.
    pub wait: Option<usize>,
    /// In seconds.
    pub timeout: Option<f64>,
}

#[derive(Serialize)]
struct TranscriptResponse {
    messages: Vec<Sent>,
}

/// Answers 408, with the messages so far, if the wait times out.
async fn transcript(
    backend: Backend,
    Query(query): Query<TranscriptQuery>,
) -> ControlResult<(StatusCode, Json<TranscriptResponse>)> {
    let agent = find_agent(&backend, query.agent.as_deref())?;
    let Ok(timeout) = Duration::try_from_secs_f64(query.timeout.unwrap_or(30.0)) else {
        return bad_request("timeout is a number of seconds");
    };
    let (wanted, started) = (query.wait.unwrap_or(0), Instant::now());
    let chosen = |sent: &&Sent| {
        query
            .conversation
            .as_deref()
            .is_none_or(|name| *name == *sent.conversation || *name == *sent.conversation_id)
    };
    let (mut messages, mut seen) = (Vec::new(), 0);
    loop {
        agent.read(|state| {
            messages.extend(state.transcript.iter().skip(seen).filter(chosen).cloned());
            seen = state.transcript.len();
        });
        let left = timeout.saturating_sub(started.elapsed());
        if messages.len() >= wanted || left.is_zero() {
            break;
        }
        let enough = seen.saturating_add(wanted - messages.len());
        let _look_either_way = agent.wait_until(left, move |counts| counts.sent >= enough).await;
    }
    let status =
        if messages.len() >= wanted { StatusCode::OK } else { StatusCode::REQUEST_TIMEOUT };
    Ok((status, Json(TranscriptResponse { messages })))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FaultRequest {
    route: Route,
    effect: EffectName,
    status: Option<u16>,
    retry_after: Option<u64>,
    body: Option<String>,
    milliseconds: Option<u32>,
    agent: Option<String>,
    conversation: Option<String>,
    after: Option<usize>,
    times: Option<usize>,
    share: Option<f64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum EffectName {
    Answer,
    Html,
    Hang,
    Delay,
    LoseResponse,
    Reset,
}

async fn inject(backend: Backend, Json(request): Json<FaultRequest>) -> ControlResult<StatusCode> {
    let effect = match (request.effect, request.status, request.milliseconds) {
        (EffectName::Answer, Some(status @ 200..600), _) => {
            Effect::Answer { status, retry_after: request.retry_after, body: request.body }
        }
        (EffectName::Html, Some(status @ 200..600), _) => Effect::Html(status),
        (EffectName::Answer | EffectName::Html, ..) => {
            return bad_request("this effect needs a status from 200 to 599");
        }
        (EffectName::Delay, _, Some(milliseconds)) => {
            Effect::Delay(Duration::from_millis(milliseconds.into()))
        }
        (EffectName::Delay, ..) => return bad_request("a delay needs milliseconds"),
        (EffectName::Hang, ..) => Effect::Hang,
        (EffectName::LoseResponse, ..) => Effect::LoseResponse,
        (EffectName::Reset, ..) => Effect::Reset,
    };
    let share = request.share.unwrap_or(1.0);
    if !(0.0..=1.0).contains(&share) {
        return bad_request("share is a number from 0 to 1");
    }
    let mut fault = Fault::new(request.route, effect)
        .after(request.after.unwrap_or(0))
        .times(request.times.unwrap_or(usize::MAX))
        .share(share);
    let agent = find_agent(&backend, request.agent.as_deref())?;
    if request.agent.is_some() {
        fault = fault.agent(&agent);
    }
    if let Some(name) = request.conversation {
        fault = fault.conversation(&agent.conversation(&name));
    }
    backend.faults.inject(fault);
    Ok(StatusCode::NO_CONTENT)
}

async fn clear(backend: Backend) -> StatusCode {
    backend.faults.clear();
    StatusCode::NO_CONTENT
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DisruptRequest {
    agent: Option<String>,
    action: Disruption,
    on: Option<bool>,
    code: Option<u16>,
    count: Option<usize>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Disruption {
    DropSockets,
    CloseSockets,
    ExpirePending,
    AcknowledgeElsewhere,
    DropWebhooks,
    RevokeToken,
    RestoreToken,
    LoseAcks,
    RenumberOnReplay,
    IgnorePings,
    HoldEvents,
    RivalPoller,
}

async fn disrupt(
    backend: Backend,
    Json(disrupt): Json<DisruptRequest>,
) -> ControlResult<StatusCode> {
    let agent = find_agent(&backend, disrupt.agent.as_deref())?;
    let on = disrupt.on.unwrap_or(true);
    match disrupt.action {
        Disruption::DropSockets => agent.drop_sockets(),
        Disruption::CloseSockets => agent.close_sockets(disrupt.code.unwrap_or(1012)),
        Disruption::ExpirePending => drop(agent.expire_pending()),
        Disruption::AcknowledgeElsewhere => drop(agent.acknowledge_elsewhere()),
        Disruption::DropWebhooks => agent.drop_webhooks(disrupt.count.unwrap_or(1)),
        Disruption::RevokeToken => agent.revoke_token(),
        Disruption::RestoreToken => agent.restore_token(),
        Disruption::LoseAcks => agent.lose_acks(on),
        Disruption::RenumberOnReplay => agent.renumber_on_replay(on),
        Disruption::IgnorePings => agent.ignore_pings(on),
        Disruption::HoldEvents => agent.hold_events(on),
        Disruption::RivalPoller => agent.rival_poller(on),
    }
    Ok(StatusCode::NO_CONTENT)
}
