//! Each agent's token, generation, transport and subscription.

use std::collections::HashMap;

use futures_util::{StreamExt, stream};
use http::StatusCode;
use url::Url;

use super::step::Step;
use crate::cli::agents::some_of;
use crate::config::{AgentConfig, EventsConfig, RelayConfig, Transport};
use crate::problem::Problem;
use crate::relay::{Agent, ErrorKind, Relay, RelayError, Subscription};
use crate::roster::{IDENTIFY_AT_ONCE, same_agent_as};

const REGISTER: &str = "`relay-bridge webhook register URL`";

pub async fn steps(
    relay: &RelayConfig,
    agents: &[AgentConfig],
    events: &EventsConfig,
) -> Vec<Step> {
    let relay = match Relay::new(relay) {
        Ok(relay) => relay,
        Err(problem) => return vec![Step::new("relay", Err(problem))],
    };
    let tried = stream::iter(agents).map(|config| try_agent(&relay, config, events));
    let tried: Vec<_> = tried.buffered(IDENTIFY_AT_ONCE).collect().await;

    let (mut all, mut names) = (Vec::new(), HashMap::new());
    for (config, (id, mut steps)) in agents.iter().zip(tried) {
        if let Some(other) = id.and_then(|id| names.insert(id, &config.name)) {
            steps = vec![Step::new("token", Err(same_agent_as(other)))];
        }
        all.extend(steps.into_iter().map(|step| step.of_agent(&config.name)));
    }
    all
}

/// Also returns the agent's id.
async fn try_agent(
    relay: &Relay,
    config: &AgentConfig,
    events: &EventsConfig,
) -> (Option<String>, Vec<Step>) {
    let agent = match Agent::identify(relay, config).await {
        Ok(agent) => agent,
        Err(error) => {
            let refused = error.status() == Some(StatusCode::UNAUTHORIZED);
            let subject = if refused { "token" } else { "relay" };
            return (None, vec![Step::new(subject, Err(problem(error)))]);
        }
    };
    let who = agent.handle.as_ref().map(|handle| format!("@{handle}, "));
    let how = config.api.map_or("detected", |_| "as configured");
    let transport = agent.check_transport().await.map_err(problem);
    let mut steps = vec![
        Step::new("token", Ok("accepted".into())).detail(who.unwrap_or_default() + &agent.id),
        Step::new(
            "generation",
            Ok(format!("{}, {how}", agent.generation().name())),
        ),
        Step::new(
            "transport",
            transport.map(|()| agent.transport.name().into()),
        ),
    ];
    if agent.transport == Transport::Webhook || config.webhook_secrets.is_some() {
        let step = subscription(&agent, &config.webhook_path, events).await;
        steps.push(step.unwrap_or_else(|error| Step::new("subscription", Err(problem(error)))));
    }
    (Some(agent.id), steps)
}

async fn subscription(
    agent: &Agent,
    path: &str,
    events: &EventsConfig,
) -> Result<Step, RelayError> {
    let mut active = agent.subscriptions().await?;
    active.retain(|subscription| subscription.active);
    // A proxy may rewrite the path, so one that differs proves nothing.
    let at_path = |it: &Subscription| {
        Url::parse(&it.url).is_ok_and(|url| url.path().trim_end_matches('/').ends_with(path))
    };
    let path_differs = !active.iter().any(at_path);
    active.retain(|subscription| path_differs || at_path(subscription));

    let catalogue = agent.event_types().await?;
    let lists_types = active.iter().all(|it| it.events.is_some());
    let found = match catalogue.is_none() && lists_types {
        true => "covers messages; this generation does not list its other types",
        false => "covers every type",
    };
    let mut lacking = catalogue.unwrap_or_else(|| vec!["message.received".into()]);
    lacking.retain(|name| !events.exclude.iter().any(|pattern| pattern.matches(name)));
    lacking.retain(|name| !active.iter().any(|it| it.covers(name)));
    let outcome = if active.is_empty() {
        let cause = "Relay has no active subscription, so no webhook will come";
        let fix = format!("Run {REGISTER}, and give the bridge the secret that it prints.");
        Err(Problem::new(cause, fix))
    } else if !lacking.is_empty() {
        Err(Problem::new(
            format!("Relay will not deliver {}", some_of(lacking)),
            format!("Replace the subscription with {REGISTER}, or list them in `events.exclude`."),
        ))
    } else if path_differs {
        Ok(format!("{found}, if a proxy leads it to the agent's path"))
    } else {
        Ok(found.to_owned())
    };
    let urls = some_of(active.iter().map(|subscription| &subscription.url));
    Ok(Step::new("subscription", outcome).detail(urls))
}

/// Unlike the bridge, `check` does not keep trying.
fn problem(error: RelayError) -> Problem {
    match error.kind() {
        ErrorKind::Passing if error.status().is_some() => {
            Problem::new(error.to_string(), "Try again in a moment.")
        }
        _ => error.problem(),
    }
}
