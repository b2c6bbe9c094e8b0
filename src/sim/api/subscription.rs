//! The routes that manage webhooks.

use std::sync::Arc;

use serde_json::{Value, json};
use url::{Host, Url};

use super::{
    Answer, Call, no_content,
    refusal::{CONFLICT, INVALID, LIMIT_EXCEEDED, NOT_FOUND, Refusal, require},
    reply,
};
use crate::sim::{Generation, signing::Secret, state::State, webhook::Subscription};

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
struct Form {
    target: Option<(String, Vec<Url>)>,
    event_types: Option<Vec<String>>,
    active: Option<bool>,
}

fn field_names(generation: Generation) -> [&'static str; 3] {
    match generation {
        Generation::Current => ["target_url", "subscribed_events", "is_active"],
        _ => ["url", "events", "enabled"],
    }
}

impl Form {
    fn read(generation: Generation, call: &Call) -> Result<Self, Refusal> {
        fn field<T: serde::de::DeserializeOwned>(
            body: &Value,
            name: &str,
        ) -> Result<Option<T>, Refusal> {
            serde_json::from_value(body[name].clone())
                .map_err(|_| INVALID.because(format!("{name} has the wrong type.")))
        }
        let (body, [url, event_types, active]) = (call.json()?, field_names(generation));
        let event_types: Option<Vec<String>> = field(&body, event_types)?;
        if let Some(types) = &event_types {
            require(!types.is_empty(), "Name at least one event type.")?;
            let known = generation != Generation::Current
                || types
                    .iter()
                    .all(|name| EVENT_TYPES.contains(&name.as_str()));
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
fn target(text: String) -> Result<(String, Vec<Url>), Refusal> {
    let url = Url::parse(&text).map_err(|_| INVALID.because("The target is not a URL."))?;
    let loopback = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        name => name == Some(Host::Domain("localhost")),
    };
    match (url.scheme(), loopback) {
        ("http", true) => Ok((text, vec![url])),
        ("https", false) => Ok((text, Vec::new())),
        _ => Err(INVALID.because("The target must be a public HTTPS URL.")),
    }
}

fn describe(generation: Generation, subscription: &Subscription) -> Value {
    let [url, event_types, active] = field_names(generation);
    let mut described = json!({
        "id": subscription.id, url: subscription.url, event_types: subscription.event_types,
        active: subscription.active, "created_at": subscription.created_at, "updated_at": subscription.created_at,
    });
    if generation != Generation::Current {
        described["secret_prefix"] = subscription
            .secrets
            .first()
            .and_then(|secret| secret.text.get(..10))
            .into();
    } else if subscription.event_types.is_none() {
        described[event_types] = EVENT_TYPES.as_slice().into();
    }
    described
}

fn find<'a>(state: &'a mut State, id: &str) -> Result<&'a mut Subscription, Refusal> {
    state
        .webhooks
        .find(id)
        .ok_or_else(|| NOT_FOUND.because("No such webhook."))
}

fn present(state: &mut State, status: u16, id: &str, secret: Option<Secret>) -> Answer {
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
    Ok(reply(status, answer.to_string()))
}

pub fn event_types(_: &mut State, _: &Call) -> Answer {
    Ok(reply(
        200,
        json!({"events": EVENT_TYPES.as_slice(), "doc_url": "https://docs.relayapp.im"})
            .to_string(),
    ))
}

pub fn list(state: &mut State, _: &Call) -> Answer {
    let generation = state.generation();
    let all: Vec<_> = state
        .webhooks
        .subscriptions
        .iter()
        .map(|subscription| describe(generation, subscription))
        .collect();
    let name = if generation == Generation::Current {
        "subscriptions"
    } else {
        "webhooks"
    };
    Ok(reply(200, json!({name: all}).to_string()))
}

pub fn create(state: &mut State, call: &Call) -> Answer {
    let (id, secret) = register(state, call)?;
    present(state, 201, &id, Some(secret))
}

fn register(state: &mut State, call: &Call) -> Result<(Arc<str>, Secret), Refusal> {
    let Form {
        target,
        event_types,
        ..
    } = Form::read(state.generation(), call)?;
    let (url, targets) = target.ok_or_else(|| INVALID.because("The target URL is required."))?;
    let current = state.generation() == Generation::Current;
    let subscriptions = &state.webhooks.subscriptions;
    if current {
        require(event_types.is_some(), "subscribed_events is required.")?;
    } else if subscriptions
        .iter()
        .any(|subscription| subscription.url == url)
    {
        return Err(CONFLICT.because("That URL is registered already."));
    } else if state.webhooks.enabled() >= 5 {
        return Err(LIMIT_EXCEEDED.because("An agent has five enabled webhooks at most."));
    }
    let (replays, secret) = (!current && subscriptions.is_empty(), Secret::random());
    let id = state.subscribe(url, targets, secret.clone(), event_types);
    // Before `current`, a first registration also gets recent events that were acknowledged.
    for index in (state.events.len().saturating_sub(1000)..state.events.len()).filter(|_| replays) {
        if state.events[index].acknowledged.is_some() && !state.events[index].body.is_empty() {
            state.queue_for_webhooks(index);
        }
    }
    Ok((id, secret))
}

pub fn show(state: &mut State, call: &Call) -> Answer {
    present(state, 200, &call.id, None)
}

pub fn change(state: &mut State, call: &Call) -> Answer {
    let form = Form::read(state.generation(), call)?;
    let subscription = find(state, &call.id)?;
    if let Some(target) = form.target {
        (subscription.url, subscription.targets) = target;
    }
    subscription.event_types = form.event_types.or(subscription.event_types.take());
    subscription.active = form.active.unwrap_or(subscription.active);
    state.reroute();
    show(state, call)
}

pub fn delete(state: &mut State, call: &Call) -> Answer {
    find(state, &call.id)?;
    state.unsubscribe(&call.id);
    no_content()
}

pub fn rotate(state: &mut State, call: &Call) -> Answer {
    let (subscription, secret) = (find(state, &call.id)?, Secret::random());
    subscription.secrets = [&secret]
        .into_iter()
        .chain(subscription.secrets.first())
        .cloned()
        .collect();
    present(state, 200, &call.id, Some(secret))
}

/// `/v1/webhook`: the one receiver of some revisions of `after`.
pub fn single(state: &mut State, call: &Call) -> Answer {
    let existing = state
        .webhooks
        .subscriptions
        .first()
        .map(|subscription| subscription.id.clone());
    let id = existing.as_deref().unwrap_or_default();
    match call.head.method.as_str() {
        "GET" => present(state, 200, id, None),
        "DELETE" => {
            state.unsubscribe(id);
            no_content()
        }
        _ if existing.is_some() => {
            let target = Form::read(state.generation(), call)?.target;
            let subscription = find(state, id)?;
            (subscription.url, subscription.targets) =
                target.ok_or_else(|| INVALID.because("url is required."))?;
            present(state, 200, id, None)
        }
        _ => {
            let (id, secret) = register(state, call)?;
            present(state, 200, &id, Some(secret))
        }
    }
}
