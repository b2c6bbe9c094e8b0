//! Checks each agent's token, API version, transport and webhook subscription.

use std::collections::HashMap;

use futures_util::{StreamExt, stream};
use http::StatusCode;
use url::Url;

use super::step::CheckStep;
use crate::bridge::registry::{IDENTIFY_AT_ONCE, same_agent_as};
use crate::cli::format::some_of;
use crate::config::{AgentConfig, EventsConfig, RelayConfig};
use crate::model::api::Transport;
use crate::relay::{Agent, ErrorKind, Relay, RelayError, WebhookSubscription};
use crate::util::problem::Problem;

const REGISTER_COMMAND: &str = "`relay-bridge webhook register URL`";

pub async fn steps(
    relay: &RelayConfig,
    agents: &[AgentConfig],
    events: &EventsConfig,
) -> Vec<CheckStep> {
    let relay = match Relay::new(relay) {
        Ok(relay) => relay,
        Err(problem) => return vec![CheckStep::new("relay", Err(problem))],
    };
    let checked = stream::iter(agents).map(|config| agent_steps(&relay, config, events));
    let checked: Vec<_> = checked.buffered(IDENTIFY_AT_ONCE).collect().await;

    let (mut all, mut names_by_id) = (Vec::new(), HashMap::new());
    for (config, (id, mut steps)) in agents.iter().zip(checked) {
        if let Some(other) = id.and_then(|id| names_by_id.insert(id, &config.name)) {
            steps = vec![CheckStep::new("token", Err(same_agent_as(other)))];
        }
        all.extend(steps.into_iter().map(|step| step.for_agent(&config.name)));
    }
    all
}

/// Also returns the agent's id, by which two tokens of one agent are found.
async fn agent_steps(
    relay: &Relay,
    config: &AgentConfig,
    events: &EventsConfig,
) -> (Option<String>, Vec<CheckStep>) {
    let agent = match Agent::identify(relay, config).await {
        Ok(agent) => agent,
        Err(error) => {
            let refused = error.status() == Some(StatusCode::UNAUTHORIZED);
            let subject = if refused { "token" } else { "relay" };
            return (None, vec![CheckStep::new(subject, Err(problem(error)))]);
        }
    };
    let who = agent.handle.as_ref().map(|handle| format!("@{handle}, "));
    let how = config.api.map_or("detected", |_| "as configured");
    let transport = agent.check_transport().await.map_err(problem);
    let mut steps = vec![
        CheckStep::new("token", Ok("accepted".into())).detail(who.unwrap_or_default() + &agent.id),
        CheckStep::new("generation", Ok(format!("{}, {how}", agent.api_version().name()))),
        CheckStep::new("transport", transport.map(|()| agent.transport.name().into())),
    ];
    if agent.transport == Transport::Webhook || config.webhook_secrets.is_some() {
        let step = subscription_step(&agent, &config.webhook_path, events).await;
        steps
            .push(step.unwrap_or_else(|error| CheckStep::new("subscription", Err(problem(error)))));
    }
    (Some(agent.id), steps)
}

async fn subscription_step(
    agent: &Agent,
    path: &str,
    events: &EventsConfig,
) -> Result<CheckStep, RelayError> {
    let mut active = agent.subscriptions().await?;
    active.retain(|subscription| subscription.active);
    // A proxy may rewrite the path, so one that differs proves nothing.
    let at_path = |it: &WebhookSubscription| {
        Url::parse(&it.url).is_ok_and(|url| url.path().trim_end_matches('/').ends_with(path))
    };
    let path_differs = !active.iter().any(at_path);
    active.retain(|subscription| path_differs || at_path(subscription));

    let catalogue = agent.event_types().await?;
    let lists_types = active.iter().all(|it| it.events.is_some());
    let found = match catalogue.is_none() && lists_types {
        true => "covers messages; this API version does not list its other types",
        false => "covers every type",
    };
    let mut missing = catalogue.unwrap_or_else(|| vec!["message.received".into()]);
    missing.retain(|name| !events.exclude.iter().any(|pattern| pattern.matches(name)));
    missing.retain(|name| !active.iter().any(|it| it.covers(name)));
    let outcome = if active.is_empty() {
        let cause = "Relay has no active subscription, so no webhook will come";
        let fix = format!("Run {REGISTER_COMMAND}, and give the bridge the secret that it prints.");
        Err(Problem::new(cause, fix))
    } else if !missing.is_empty() {
        Err(Problem::new(
            format!("Relay will not deliver {}", some_of(missing)),
            format!(
                "Replace the subscription with {REGISTER_COMMAND}, or list them in `events.exclude`."
            ),
        ))
    } else if path_differs {
        Ok(format!("{found}, if a proxy leads it to the agent's path"))
    } else {
        Ok(found.to_owned())
    };
    let urls = some_of(active.iter().map(|subscription| &subscription.url));
    Ok(CheckStep::new("subscription", outcome).detail(urls))
}

/// The usual fix for a transient error says that the bridge retries, which `check` does not.
fn problem(error: RelayError) -> Problem {
    match error.kind() {
        ErrorKind::Transient if error.status().is_some() => {
            Problem::new(error.to_string(), "Try again in a moment.")
        }
        _ => error.problem(),
    }
}
