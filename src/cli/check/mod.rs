//! `check`: tries what `run` needs, and changes and consumes nothing.

mod broker;
mod relay;
mod step;

use futures_util::future::OptionFuture;
use serde_json::json;

use self::step::CheckStep;
use super::format::counted;
use super::{CliError, CliResult, ConfigFlags, output};
use crate::bridge::state::origin_of;
use crate::config::{Config, ConfigError};
use crate::telemetry::traces;
use crate::util::problem::Problem;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  RELAY_AGENT_TOKEN=... relay-bridge check --broker nats://localhost:4222
  relay-bridge check --config bridge.toml --json
  relay-bridge check --config bridge.toml --requirements > provision.sh

It is safe beside a running bridge.
Exit status: 0 if no step fails, 1 if one fails, 2 for a mistake in the configuration.")]
pub struct CheckArgs {
    /// Print the destinations, settings and permissions to provision, and connect to nothing
    #[arg(long, conflicts_with = "json")]
    requirements: bool,
    /// Print {ok, steps} as JSON, with a step for each agent
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: ConfigFlags,
}

pub async fn run(args: CheckArgs) -> CliResult {
    let settings = args.flags.load();
    if args.requirements {
        let config = settings?.broker()?;
        let requirements = crate::broker::requirements(&config, &config.destinations.all())?;
        return output::bytes(requirements.as_bytes());
    }
    let config = settings.as_ref().map_err(Clone::clone);
    let config = config.and_then(|settings| settings.config());
    let mut steps = configuration_steps(config.as_ref());
    let misconfigured = steps.iter().any(CheckStep::has_failed);

    // Relay is checked even if the broker's settings are wrong, and the other way round.
    let settings = settings.ok();
    let relay = settings.as_ref().and_then(|all| all.relay().ok());
    let broker = settings.as_ref().and_then(|all| all.broker().ok());
    let origin = relay.as_ref().map(|(relay, _)| origin_of(&relay.url));
    let events = config.map(|config| config.events).unwrap_or_default();
    let at_relay = relay.as_ref().map(|(relay, agents)| relay::steps(relay, agents, &events));
    let at_broker = broker.as_ref().map(|broker| broker::steps(broker, origin.as_deref()));
    let (at_relay, at_broker) =
        tokio::join!(OptionFuture::from(at_relay), OptionFuture::from(at_broker));
    for (part, found) in [("relay", at_relay), ("broker", at_broker)] {
        let untried = || vec![CheckStep::skipped(part, "its configuration has a mistake")];
        steps.extend(found.unwrap_or_else(untried));
    }

    let ok = !steps.iter().any(CheckStep::has_failed);
    let printed = match args.json {
        true => output::json(&json!({"ok": ok, "steps": steps})),
        false => step::print(&steps),
    };
    match (ok, misconfigured) {
        (true, _) => printed,
        (false, true) => Err(CliError::Usage("the configuration is wrong".into())),
        (false, false) => Err(CliError::Reported),
    }
}

fn configuration_steps(config: Result<&Config, &ConfigError>) -> Vec<CheckStep> {
    const SUBJECT: &str = "configuration";
    match config {
        Ok(Config { agents, broker, .. }) => {
            let (agents, kind) = (counted(agents.len(), "agent"), broker.kind.name());
            let found = format!("{agents}, {kind}, prefix {}", broker.prefix);
            vec![CheckStep::new(SUBJECT, traces::init().map(|()| found))]
        }
        Err(ConfigError(mistakes)) => {
            let fix = "Correct it. `relay-bridge config show` says where each value comes from.";
            let problems = mistakes.iter().map(|it| Problem::new(it.to_string(), fix));
            problems.map(|it| CheckStep::new(SUBJECT, Err(it))).collect()
        }
    }
}
