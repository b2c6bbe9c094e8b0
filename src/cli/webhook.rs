//! `webhook register`, `list` and `delete`.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use futures_util::{StreamExt, stream};
use secrecy::ExposeSecret;
use serde_json::json;
use url::Url;

use super::agent_selection::Agents;
use super::format::counted;
use super::{CliError, CliResult, ConfigFlags, output};
use crate::bridge::registry::IDENTIFY_AT_ONCE;
use crate::config::AgentConfig;
use crate::relay::{Agent, ErrorKind, RelayError, WebhookSubscription};
use crate::telemetry::logging::OneLine;

pub const EXAMPLES: &str = "\
Examples:
  relay-bridge webhook register https://bridge.example.com > webhook-secret
  relay-bridge webhook register https://bridge.example.com --config bridge.toml --agent sales --yes
  relay-bridge webhook list
  relay-bridge webhook delete https://bridge.example.com/webhooks/relay";

#[derive(clap::Subcommand)]
pub enum WebhookCommand {
    /// Subscribe a URL to every event type, and print its signing secret, this once
    #[command(after_help = EXAMPLES)]
    Register {
        /// Where Relay reaches the bridge; without a path, the agent's own is added
        url: String,
        /// Go ahead even if that takes the events away from a socket, a poll or another webhook
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        common: WebhookArgs,
    },
    /// Show the subscriptions that Relay has
    List(WebhookArgs),
    /// Remove a subscription. After the last one, events wait for the socket or poll
    Delete {
        /// As `webhook list` shows it
        #[arg(value_name = "ID_OR_URL")]
        id_or_url: String,
        #[command(flatten)]
        common: WebhookArgs,
    },
}

#[derive(clap::Args)]
pub struct WebhookArgs {
    /// Which of [[agents]]
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Print one JSON object per subscription
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: ConfigFlags,
}

pub async fn run(command: WebhookCommand) -> CliResult {
    let (WebhookCommand::Register { common, .. }
    | WebhookCommand::List(common)
    | WebhookCommand::Delete { common, .. }) = &command;
    let (agents, _) = Agents::load(&common.flags, common.agent.as_deref())?;
    let json = common.json;
    match &command {
        WebhookCommand::Register { url, yes, .. } => register(&agents, url, *yes, json).await,
        WebhookCommand::List(_) => list(&agents, json).await,
        WebhookCommand::Delete { id_or_url, .. } => delete(&agents, id_or_url.trim(), json).await,
    }
}

async fn register(agents: &Agents, url: &str, yes: bool, json: bool) -> CliResult {
    let config = agents.only()?;
    let url = target_url(url, &config.webhook_path)?;
    let (agent, existing) = fetch_subscriptions(agents, config).await.map_err(relay_failure)?;
    if let Some(warning) = takeover_warning(&agent, &existing) {
        notice(format_args!("warning: {warning}"));
        if !yes {
            confirm()?;
        }
    }
    let (subscription, secret) = agent.subscribe(url.as_str()).await.map_err(relay_failure)?;
    let secret = secret.map(|secret| secret.current());
    let secret = secret.as_ref().map(|secret| secret.expose_secret());
    notice(format_args!("Registered {url} as {}.", subscription.id));
    notice(match secret {
        Some(_) => "Relay shows the signing secret only now. Give it to the bridge.",
        None => "Relay keeps the signing secret that the webhook had.",
    });
    if url.path().trim_end_matches('/') != config.webhook_path {
        let path = &config.webhook_path;
        notice(format_args!("A proxy must lead that URL to {path}."));
    }
    if json {
        let mut object = to_json(config, &subscription);
        object["secret"] = secret.into();
        return output::json(&object);
    }
    secret.map_or(Ok(()), |secret| output::line(OneLine(secret)))
}

/// The URL to register. One without a path gets the agent's.
fn target_url(text: &str, own_path: &str) -> Result<Url, CliError> {
    let url = Url::parse(text).ok();
    let mut url =
        (url.filter(|url| matches!(url.scheme(), "http" | "https"))).ok_or_else(|| {
            CliError::Usage("the URL must look like https://bridge.example.com".into())
        })?;
    if url.path() == "/" {
        url.set_path(own_path);
    }
    Ok(url)
}

/// A warning if a new webhook would take the events from whatever receives them now.
fn takeover_warning(agent: &Agent, existing: &[WebhookSubscription]) -> Option<String> {
    if let Some(only) = existing.iter().find(|it| it.is_single_receiver()) {
        return Some(format!("Relay allows one webhook, so this one replaces {}.", only.url));
    }
    let stops_pull = agent.webhook_stops_pull() && !existing.iter().any(|it| it.stops_pull);
    stops_pull.then(|| {
        "with a webhook, Relay stops this agent's socket or poll and sends its events there. \
         It gives up on them within half an hour, so start the bridge with the secret at once."
            .to_owned()
    })
}

fn confirm() -> CliResult {
    if !io::stdin().is_terminal() {
        return Err(CliError::Usage("pass --yes to register it anyway".into()));
    }
    write!(io::stderr(), "Register it? [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(CliError::Running("nothing was registered".into())),
    }
}

async fn list(agents: &Agents, json: bool) -> CliResult {
    let found =
        stream::iter(&agents.configs).map(async |it| (it, fetch_subscriptions(agents, it).await));
    let (mut found, mut outcome) = (found.buffered(IDENTIFY_AT_ONCE), Ok(()));
    let width = agents.configs.iter().map(|it| it.name.len()).max();
    let (width, mut any) = (width.unwrap_or_default(), false);
    while let Some((config, found)) = found.next().await {
        let subscriptions = found.map(|(_, all)| all).unwrap_or_else(|error| {
            notice(format_args!("error: agent {}: {}", config.name, error.problem()));
            outcome = Err(CliError::Reported);
            Vec::new()
        });
        for subscription in &subscriptions {
            any = true;
            match json {
                true => output::json(&to_json(config, subscription))?,
                false => print_subscription(&format!("{:width$}", config.name), subscription)?,
            }
        }
    }
    if !any && outcome.is_ok() {
        notice("Relay has no subscription.");
    }
    outcome
}

fn print_subscription(agent: &str, subscription: &WebhookSubscription) -> CliResult {
    let WebhookSubscription { id, url, .. } = subscription;
    let state = if subscription.active { "active" } else { "paused" };
    let types = subscription.events.as_ref();
    let types = types.map_or("all types".into(), |types| counted(types.len(), "type"));
    output::line(OneLine(&format!("{agent}  {id}  {state}  {types:9}  {url}")))
}

async fn delete(agents: &Agents, id_or_url: &str, json: bool) -> CliResult {
    let config = agents.only()?;
    let (agent, mut found) = fetch_subscriptions(agents, config).await.map_err(relay_failure)?;
    found.retain(|subscription| subscription.id == id_or_url || subscription.url == id_or_url);
    let [subscription] = found.as_slice() else {
        return Err(CliError::Running(format!(
            "that names {} of agent {}. Pass an id from `relay-bridge webhook list`.",
            counted(found.len(), "subscription"),
            config.name,
        )));
    };
    agent.unsubscribe(&subscription.id).await.map_err(relay_failure)?;
    match json {
        true => output::json(&to_json(config, subscription)),
        false => output::line(format_args!("Deleted {}.", OneLine(&subscription.url))),
    }
}

async fn fetch_subscriptions(
    agents: &Agents,
    config: &AgentConfig,
) -> Result<(Agent, Vec<WebhookSubscription>), RelayError> {
    let agent = Agent::identify(&agents.relay, config).await?;
    let subscriptions = agent.subscriptions().await?;
    Ok((agent, subscriptions))
}

fn to_json(config: &AgentConfig, subscription: &WebhookSubscription) -> serde_json::Value {
    let mut object = json!(subscription);
    object["agent"] = config.name.as_str().into();
    object
}

/// A refusal is shown in Relay's own words, which say best what is wrong with a URL.
fn relay_failure(error: RelayError) -> CliError {
    let text = match error.kind() {
        ErrorKind::Permanent => error.failure().message,
        ErrorKind::Transient => error.to_string(),
        ErrorKind::Configuration => error.problem().to_string(),
    };
    CliError::Running(OneLine(&text).to_string())
}

/// Escapes what came from Relay. It goes to stderr, so that stdout can be the secret's file.
fn notice(text: impl Display) {
    output::notice(OneLine(&text.to_string()));
}
