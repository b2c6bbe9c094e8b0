//! `/sim/...`: the simulator's own routes, for tests in any language.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    extract::{Query, State},
    routing::{get, post},
};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Agent, Effect, Event, Fault, Route, Sent, world::World};

/// The most messages that one request may make.
const MOST_MESSAGES: usize = 100_000;
/// The most text that one request may make.
const MOST_BYTES: usize = 256 << 20;

type Outcome<T> = Result<T, (StatusCode, String)>;

pub fn routes() -> Router<Arc<World>> {
    Router::new()
        .route("/sim/status", get(status))
        .route("/sim/say", post(say))
        .route("/sim/emit", post(emit))
        .route("/sim/transcript", get(transcript))
        .route("/sim/faults", post(inject).delete(clear))
        .route("/sim/disrupt", post(disrupt))
}

fn bad_request<T>(reason: &str) -> Outcome<T> {
    Err((StatusCode::BAD_REQUEST, format!("{reason}\n")))
}

/// The agent with this handle or id; by default the first.
fn find(world: &World, name: Option<&str>) -> Outcome<Agent> {
    let agents = world.agents.read();
    let found = agents
        .iter()
        .find(|agent| name.is_none_or(|name| name == agent.handle() || name == agent.id()));
    found.cloned().ok_or_else(|| {
        (
            StatusCode::NOT_FOUND,
            format!(
                "no such agent; there are agent-1 to agent-{}\n",
                agents.len()
            ),
        )
    })
}

async fn status(State(world): State<Arc<World>>) -> Json<Value> {
    let describe = |agent: &Agent| {
        let counts = agent.counts();
        json!({"id": agent.id(), "handle": agent.handle(), "pending": counts.pending(), "counts": counts, "violations": agent.violations()})
    };
    Json(json!({"agents": world.agents.read().iter().map(describe).collect::<Vec<_>>()}))
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Say {
    pub agent: Option<String>,
    pub conversation: String,
    pub text: String,
    #[serde(default)]
    pub group: bool,
    /// Says this many messages, each with its number after the text.
    pub count: Option<usize>,
    /// Spreads them over this many conversations, each with its number after the name.
    pub conversations: Option<usize>,
}

fn identify(event: &Event) -> Value {
    json!({"event_id": event.id, "conversation_id": event.conversation_id, "message_id": event.message_id})
}

async fn say(State(world): State<Arc<World>>, Json(say): Json<Say>) -> Outcome<Json<Value>> {
    let agent = find(&world, say.agent.as_deref())?;
    let count = say.count.unwrap_or(1);
    if say.conversation.is_empty() || say.text.is_empty() || say.conversations == Some(0) {
        return bad_request(
            "conversation and text must not be empty, and conversations must not be 0",
        );
    }
    if count > MOST_MESSAGES || count * (say.text.len() + say.conversation.len()) > MOST_BYTES {
        return bad_request("one request makes 100,000 messages and 256 MiB at most");
    }
    let mut events = Vec::with_capacity(count);
    for number in 0..count {
        let name = say.conversations.map_or_else(
            || say.conversation.clone(),
            |all| format!("{}-{}", say.conversation, number % all + 1),
        );
        let text = say.count.map_or_else(
            || say.text.clone(),
            |_| format!("{} {}", say.text, number + 1),
        );
        let conversation = if say.group {
            agent.group(&name)
        } else {
            agent.conversation(&name)
        };
        events.push(identify(&conversation.say(&text)));
        tokio::task::consume_budget().await;
    }
    Ok(Json(json!({"events": events})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Emit {
    agent: Option<String>,
    conversation: Option<String>,
    event_type: String,
    data: Value,
}

async fn emit(State(world): State<Arc<World>>, Json(emit): Json<Emit>) -> Outcome<Json<Value>> {
    let agent = find(&world, emit.agent.as_deref())?;
    Ok(Json(identify(&match emit.conversation {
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
struct Transcript {
    messages: Vec<Sent>,
}

/// Answers 408, with what there is, if the wait was in vain.
async fn transcript(
    State(world): State<Arc<World>>,
    Query(query): Query<TranscriptQuery>,
) -> Outcome<(StatusCode, Json<Transcript>)> {
    let agent = find(&world, query.agent.as_deref())?;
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
        let _look_either_way = agent
            .wait_until(left, move |counts| counts.sent >= enough)
            .await;
    }
    let status = if messages.len() >= wanted {
        StatusCode::OK
    } else {
        StatusCode::REQUEST_TIMEOUT
    };
    Ok((status, Json(Transcript { messages })))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Script {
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

async fn inject(
    State(world): State<Arc<World>>,
    Json(script): Json<Script>,
) -> Outcome<StatusCode> {
    let effect = match (script.effect, script.status, script.milliseconds) {
        (EffectName::Answer, Some(status @ 200..600), _) => Effect::Answer {
            status,
            retry_after: script.retry_after,
            body: script.body,
        },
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
    let share = script.share.unwrap_or(1.0);
    if !(0.0..=1.0).contains(&share) {
        return bad_request("share is a number from 0 to 1");
    }
    let mut fault = Fault::new(script.route, effect)
        .after(script.after.unwrap_or(0))
        .times(script.times.unwrap_or(usize::MAX))
        .share(share);
    let agent = find(&world, script.agent.as_deref())?;
    if script.agent.is_some() {
        fault = fault.agent(&agent);
    }
    if let Some(name) = script.conversation {
        fault = fault.conversation(&agent.conversation(&name));
    }
    world.faults.inject(fault);
    Ok(StatusCode::NO_CONTENT)
}

async fn clear(State(world): State<Arc<World>>) -> StatusCode {
    world.faults.clear();
    StatusCode::NO_CONTENT
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Disrupt {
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
    State(world): State<Arc<World>>,
    Json(disrupt): Json<Disrupt>,
) -> Outcome<StatusCode> {
    let (agent, on) = (
        find(&world, disrupt.agent.as_deref())?,
        disrupt.on.unwrap_or(true),
    );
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
