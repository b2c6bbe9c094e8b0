//! The routes that manage webhooks.

use serde_json::{Value, json};
use url::{Host, Url};

use super::error::{
    ApiError, CONFLICT, HandlerResult, INVALID, LIMIT_EXCEEDED, NOT_FOUND, require, required,
    respond,
};
use super::request::ApiRequest;
use super::response::no_content;
use crate::sim::options::Generation;
use crate::sim::signing::SigningSecret;
use crate::sim::state::AgentState;
use crate::sim::state::webhooks::{DeliveryTarget, StoredSubscription};

/// The event types of `current`.
#[rustfmt::skip]
pub const EVENT_TYPES: [&str; 27] = [
    "message.received", "message.sent", "message.delivered", "message.read", "message.failed",
    "reaction.added", "reaction.removed", "participant.added", "participant.removed",
    "chat.created", "chat.group_name_updated", "chat.group_icon_updated",
    "chat.typing_indicator.started", "chat.typing_indicator.stopped", "contact.added", "contact.removed",
    "call.created", "call.updated", "call.ended", "payment.succeeded", "payment.canceled", "payment.expired",
    "location.sharing.started", "location.sharing.stopped", "rating.created", "rating.updated", "rating.deleted",
];

/// The fields of a request to create or change a subscription.
struct SubscriptionFields {
    target: Option<(String, Vec<DeliveryTarget>)>,
    event_types: Option<Vec<String>>,
    active: Option<bool>,
}

fn field_names(generation: Generation) -> [&'static str; 3] {
    match generation {
        Generation::Current => ["target_url", "subscribed_events", "is_active"],
        _ => ["url", "events", "enabled"],
    }
}

impl SubscriptionFields {
    fn read(generation: Generation, request: &ApiRequest) -> Result<Self, ApiError> {
        fn field<T: serde::de::DeserializeOwned>(
            body: &Value,
            name: &str,
        ) -> Result<Option<T>, ApiError> {
            serde_json::from_value(body[name].clone())
                .map_err(|_| INVALID.because(format!("{name} has the wrong type.")))
        }
        let (body, [url, event_types, active]) = (request.json()?, field_names(generation));
        let event_types: Option<Vec<String>> = field(&body, event_types)?;
        if let Some(types) = &event_types {
            require(!types.is_empty(), "Name at least one event type.")?;
            let is_known = |name: &String| EVENT_TYPES.contains(&name.as_str());
            let known = generation != Generation::Current || types.iter().all(is_known);
            require(known, "Unknown event type.")?;
        }
        Ok(Self {
            target: field(&body, url)?.map(target).transpose()?,
            event_types,
            active: field(&body, active)?,
        })
    }
}

/// Relay takes public HTTPS only. The simulator saves such a URL but never calls it, so that no
/// client can aim it at another host; in exchange it takes, and calls, HTTP on loopback.
fn target(text: String) -> Result<(String, Vec<DeliveryTarget>), ApiError> {
    let url = Url::parse(&text).map_err(|_| INVALID.because("The target is not a URL."))?;
    let loopback = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        name => name == Some(Host::Domain("localhost")),
    };
    match (url.scheme(), loopback) {
        ("http", true) => Ok((text, vec![DeliveryTarget::Http(url)])),
        ("https", false) => Ok((text, Vec::new())),
        _ => Err(INVALID.because("The target must be a public HTTPS URL.")),
    }
}

fn describe(generation: Generation, subscription: &StoredSubscription) -> Value {
    let [url, event_types, active] = field_names(generation);
    let mut described = json!({
        "id": subscription.id, url: subscription.url, event_types: subscription.event_types,
        active: subscription.active, "created_at": subscription.created_at, "updated_at": subscription.created_at,
    });
    if generation != Generation::Current {
        let secret = subscription.secrets.first();
        described["secret_prefix"] = secret.and_then(|secret| secret.text.get(..10)).into();
    } else if subscription.event_types.is_none() {
        described[event_types] = EVENT_TYPES.as_slice().into();
    }
    described
}

fn find<'a>(state: &'a mut AgentState, id: &str) -> Result<&'a mut StoredSubscription, ApiError> {
    let found = state.webhooks.find(id);
    found.ok_or_else(|| NOT_FOUND.because("No such webhook."))
}

fn respond_with(
    state: &mut AgentState,
    status: u16,
    id: &str,
    secret: Option<SigningSecret>,
) -> HandlerResult {
    let generation = state.generation();
    let mut answer = describe(generation, find(state, id)?);
    if generation == Generation::After && state.options().single_webhook {
        answer = json!({"webhook": {"url": answer["url"], "transport": "webhook"}});
    } else if generation != Generation::Current {
        answer = json!({"webhook": answer});
    }
    if let Some(secret) = secret {
        answer["signing_secret"] = secret.text.into();
    }
    respond(status, answer)
}

pub fn event_types(_: &mut AgentState, _: &ApiRequest) -> HandlerResult {
    let types = json!({"events": EVENT_TYPES.as_slice(), "doc_url": "https://docs.relayapp.im"});
    respond(200, types)
}

pub fn list(state: &mut AgentState, _: &ApiRequest) -> HandlerResult {
    let generation = state.generation();
    let all = state.webhooks.subscriptions.iter();
    let all: Vec<_> = all.map(|one| describe(generation, one)).collect();
    match generation {
        Generation::Current => respond(200, json!({"subscriptions": all})),
        _ => respond(200, json!({"webhooks": all})),
    }
}

pub fn create(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    register(state, request, 201)
}

fn register(state: &mut AgentState, request: &ApiRequest, status: u16) -> HandlerResult {
    let fields = SubscriptionFields::read(state.generation(), request)?;
    let event_types = fields.event_types;
    let (url, targets) = required(fields.target, "The target URL is required.")?;
    let current = state.generation() == Generation::Current;
    let subscriptions = &state.webhooks.subscriptions;
    if current {
        require(event_types.is_some(), "subscribed_events is required.")?;
    } else if subscriptions.iter().any(|other| other.url == url) {
        return Err(CONFLICT.because("That URL is registered already."));
    } else if state.webhooks.enabled() >= 5 {
        return Err(LIMIT_EXCEEDED.because("An agent has five enabled webhooks at most."));
    }
    let replays = !current && subscriptions.is_empty();
    let secret = SigningSecret::random();
    let id = state.subscribe(url, targets, secret.clone(), event_types);
    // Before `current`, a first registration also gets recent events that were acknowledged.
    for index in (state.events.len().saturating_sub(1000)..state.events.len()).filter(|_| replays) {
        if state.events[index].acknowledged.is_some() && !state.events[index].body.is_empty() {
            state.queue_for_webhooks(index);
        }
    }
    respond_with(state, status, &id, Some(secret))
}

pub fn show(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    respond_with(state, 200, &request.id, None)
}

pub fn change(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    let fields = SubscriptionFields::read(state.generation(), request)?;
    let subscription = find(state, &request.id)?;
    if let Some(target) = fields.target {
        (subscription.url, subscription.targets) = target;
    }
    subscription.event_types = fields.event_types.or(subscription.event_types.take());
    subscription.active = fields.active.unwrap_or(subscription.active);
    state.reroute();
    show(state, request)
}

pub fn delete(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    find(state, &request.id)?;
    state.unsubscribe(&request.id);
    Ok(no_content())
}

pub fn rotate(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    let (subscription, secret) = (find(state, &request.id)?, SigningSecret::random());
    let previous = subscription.secrets.first().cloned();
    subscription.secrets = [secret.clone()].into_iter().chain(previous).collect();
    respond_with(state, 200, &request.id, Some(secret))
}

/// `/v1/webhook`: the one receiver of some revisions of `after`.
pub fn single(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    let first = state.webhooks.subscriptions.first();
    let existing = first.map(|subscription| subscription.id.clone());
    let id = existing.as_deref().unwrap_or_default();
    match request.head.method.as_str() {
        "GET" => respond_with(state, 200, id, None),
        "DELETE" => {
            state.unsubscribe(id);
            Ok(no_content())
        }
        _ if existing.is_some() => {
            let target = SubscriptionFields::read(state.generation(), request)?.target;
            let subscription = find(state, id)?;
            (subscription.url, subscription.targets) = required(target, "url is required.")?;
            respond_with(state, 200, id, None)
        }
        _ => register(state, request, 200),
    }
}
