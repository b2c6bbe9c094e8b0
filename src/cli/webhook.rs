//! `webhook register`, `list` and `delete`.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use futures_util::{StreamExt, stream};
use secrecy::ExposeSecret;
use serde_json::json;
use url::Url;

use super::agents::{Agents, counted};
use super::{ConfigFlags, Failure, Outcome, output};
use crate::admin::logging::OneLine;
use crate::config::AgentConfig;
use crate::relay::{Agent, ErrorKind, RelayError, Subscription};
use crate::roster::IDENTIFY_AT_ONCE;

pub const EXAMPLES: &str = "\
Examples:
  relay-bridge webhook register https://bridge.example.com > webhook-secret
  relay-bridge webhook register https://bridge.example.com --config bridge.toml --agent sales --yes
  relay-bridge webhook list
  relay-bridge webhook delete https://bridge.example.com/webhooks/relay";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Subscribe a URL to every event type, and print its signing secret, this once
    #[command(after_help = EXAMPLES)]
    Register {
        /// Where Relay reaches the bridge; without a path, the agent's own is added
        url: String,
        /// Go ahead even if that takes the events away from a socket, a poll or another webhook
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Show the subscriptions that Relay has
    List(Common),
    /// Remove a subscription. After the last one, events wait for the socket or poll
    Delete {
        /// As `webhook list` shows it
        #[arg(value_name = "ID_OR_URL")]
        which: String,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(clap::Args)]
pub struct Common {
    /// Which of [[agents]]
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Print one JSON object per subscription
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: ConfigFlags,
}

pub async fn run(command: Command) -> Outcome {
    let (Command::Register { common, .. } | Command::List(common) | Command::Delete { common, .. }) =
        &command;
    let (agents, _) = Agents::load(&common.flags, common.agent.as_deref())?;
    match &command {
        Command::Register { url, yes, .. } => register(&agents, url, *yes, common.json).await,
        Command::List(_) => list(&agents, common.json).await,
        Command::Delete { which, .. } => delete(&agents, which.trim(), common.json).await,
    }
}

async fn register(agents: &Agents, url: &str, yes: bool, json: bool) -> Outcome {
    let config = agents.only()?;
    let url = target(url, &config.webhook_path)?;
    let (agent, existing) = look_up(agents, config).await.map_err(failure)?;
    if let Some(warning) = what_it_displaces(&agent, &existing) {
        say(format_args!("warning: {warning}"));
        if !yes {
            confirm()?;
        }
    }
    let (subscription, secret) = agent.subscribe(url.as_str()).await.map_err(failure)?;
    let secret = secret.map(|secret| secret.current());
    let secret = secret.as_ref().map(|secret| secret.expose_secret());
    say(format_args!("Registered {url} as {}.", subscription.id));
    say(match secret {
        Some(_) => "Relay shows the signing secret only now. Give it to the bridge.",
        None => "Relay keeps the signing secret that the webhook had.",
    });
    if url.path().trim_end_matches('/') != config.webhook_path {
        let path = &config.webhook_path;
        say(format_args!("A proxy must lead that URL to {path}."));
    }
    if json {
        let mut described = describe(config, &subscription);
        described["secret"] = secret.into();
        return output::json(&described);
    }
    secret.map_or(Ok(()), |secret| output::line(OneLine(secret)))
}

fn target(text: &str, own_path: &str) -> Result<Url, Failure> {
    let url = Url::parse(text).ok();
    let mut url =
        (url.filter(|url| matches!(url.scheme(), "http" | "https"))).ok_or_else(|| {
            Failure::Usage("the URL must look like https://bridge.example.com".into())
        })?;
    if url.path() == "/" {
        url.set_path(own_path);
    }
    Ok(url)
}

fn what_it_displaces(agent: &Agent, existing: &[Subscription]) -> Option<String> {
    if let Some(only) = existing.iter().find(|it| it.is_the_only_one_allowed()) {
        return Some(format!(
            "Relay allows one webhook, so this one replaces {}.",
            only.url
        ));
    }
    let pulls = agent.webhook_stops_pull() && !existing.iter().any(|it| it.stops_pull);
    pulls.then(|| {
        "with a webhook, Relay stops this agent's socket or poll and sends its events there. \
         It gives up on them within half an hour, so start the bridge with the secret at once."
            .to_owned()
    })
}

fn confirm() -> Outcome {
    if !io::stdin().is_terminal() {
        return Err(Failure::Usage("pass --yes to register it anyway".into()));
    }
    write!(io::stderr(), "Register it? [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::Running("nothing was registered".into())),
    }
}

async fn list(agents: &Agents, json: bool) -> Outcome {
    let found = stream::iter(&agents.configs).map(async |it| (it, look_up(agents, it).await));
    let (mut found, mut outcome) = (found.buffered(IDENTIFY_AT_ONCE), Ok(()));
    let width = agents.configs.iter().map(|it| it.name.len()).max();
    let (width, mut any) = (width.unwrap_or_default(), false);
    while let Some((config, found)) = found.next().await {
        let subscriptions = found.map(|(_, all)| all).unwrap_or_else(|error| {
            say(format_args!(
                "error: agent {}: {}",
                config.name,
                error.problem()
            ));
            outcome = Err(Failure::Reported);
            Vec::new()
        });
        for subscription in &subscriptions {
            any = true;
            match json {
                true => output::json(&describe(config, subscription))?,
                false => print(&format!("{:width$}", config.name), subscription)?,
            }
        }
    }
    if !any && outcome.is_ok() {
        say("Relay has no subscription.");
    }
    outcome
}

fn print(agent: &str, subscription: &Subscription) -> Outcome {
    let Subscription { id, url, .. } = subscription;
    let state = if subscription.active {
        "active"
    } else {
        "paused"
    };
    let types = subscription.events.as_ref();
    let types = types.map_or("all types".into(), |types| counted(types.len(), "type"));
    output::line(OneLine(&format!(
        "{agent}  {id}  {state}  {types:9}  {url}"
    )))
}

async fn delete(agents: &Agents, which: &str, json: bool) -> Outcome {
    let config = agents.only()?;
    let (agent, mut found) = look_up(agents, config).await.map_err(failure)?;
    found.retain(|subscription| subscription.id == which || subscription.url == which);
    let [subscription] = found.as_slice() else {
        return Err(Failure::Running(format!(
            "that names {} of agent {}. Pass an id from `relay-bridge webhook list`.",
            counted(found.len(), "subscription"),
            config.name,
        )));
    };
    agent.unsubscribe(&subscription.id).await.map_err(failure)?;
    match json {
        true => output::json(&describe(config, subscription)),
        false => output::line(format_args!("Deleted {}.", OneLine(&subscription.url))),
    }
}

async fn look_up(
    agents: &Agents,
    config: &AgentConfig,
) -> Result<(Agent, Vec<Subscription>), RelayError> {
    let agent = agents.identify(config).await?;
    let subscriptions = agent.subscriptions().await?;
    Ok((agent, subscriptions))
}

fn describe(config: &AgentConfig, subscription: &Subscription) -> serde_json::Value {
    let mut described = json!(subscription);
    described["agent"] = config.name.as_str().into();
    described
}

/// Relay's own words say best why it refuses a URL.
fn failure(error: RelayError) -> Failure {
    let text = match error.kind() {
        ErrorKind::ThisMessage => error.failure().message,
        ErrorKind::Passing => error.to_string(),
        ErrorKind::ThisSetup => error.problem().to_string(),
    };
    Failure::Running(OneLine(&text).to_string())
}

/// On stderr, so that stdout can go straight into the secret's file.
fn say(text: impl Display) {
    writeln!(io::stderr(), "{}", OneLine(&text.to_string())).ok();
}
