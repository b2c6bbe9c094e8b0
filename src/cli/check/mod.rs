//! `check`: tries what `run` needs, and changes and consumes nothing.

mod broker;
mod relay;
mod step;

use futures_util::future::OptionFuture;
use serde_json::json;

use self::step::Step;
use super::agents::counted;
use super::{ConfigFlags, Failure, Outcome, output};
use crate::admin::traces;
use crate::config::{Config, ConfigError};
use crate::problem::Problem;
use crate::state::origin_of;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  RELAY_AGENT_TOKEN=... relay-bridge check --broker nats://localhost:4222
  relay-bridge check --config bridge.toml --json
  relay-bridge check --config bridge.toml --requirements > provision.sh

It is safe beside a running bridge.
Exit status: 0 if every step passes, 1 if one fails, 2 for a mistake in the configuration.")]
pub struct Args {
    /// Print the destinations, settings and permissions to provision, and connect to nothing
    #[arg(long, conflicts_with = "json")]
    requirements: bool,
    /// Print {ok, steps} as JSON, with a step for each agent
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: ConfigFlags,
}

pub async fn run(args: Args) -> Outcome {
    let settings = args.flags.load();
    if args.requirements {
        return output::bytes(crate::broker::requirements(&settings?.broker()?).as_bytes());
    }
    let config = settings.as_ref().map_err(Clone::clone);
    let config = config.and_then(|settings| settings.config());
    let mut steps = configuration(config.as_ref());
    let misconfigured = steps.iter().any(Step::has_failed);

    // A mistake in one part is no reason to leave the other untried.
    let settings = settings.ok();
    let relay = settings.as_ref().and_then(|all| all.relay().ok());
    let broker = settings.as_ref().and_then(|all| all.broker().ok());
    let origin = relay.as_ref().map(|(relay, _)| origin_of(&relay.url));
    let events = config.map(|config| config.events).unwrap_or_default();
    let at_relay = (relay.as_ref()).map(|(relay, agents)| relay::steps(relay, agents, &events));
    let at_broker = (broker.as_ref()).map(|broker| broker::steps(broker, origin.as_deref()));
    let (at_relay, at_broker) =
        tokio::join!(OptionFuture::from(at_relay), OptionFuture::from(at_broker));
    for (part, found) in [("relay", at_relay), ("broker", at_broker)] {
        let untried = || vec![Step::skipped(part, "its configuration has a mistake")];
        steps.extend(found.unwrap_or_else(untried));
    }

    let ok = !steps.iter().any(Step::has_failed);
    let printed = match args.json {
        true => output::json(&json!({"ok": ok, "steps": steps})),
        false => step::print(&steps),
    };
    match (ok, misconfigured) {
        (true, _) => printed,
        (false, true) => Err(Failure::Usage("the configuration is wrong".into())),
        (false, false) => Err(Failure::Reported),
    }
}

fn configuration(config: Result<&Config, &ConfigError>) -> Vec<Step> {
    const SUBJECT: &str = "configuration";
    match config {
        Ok(Config { agents, broker, .. }) => {
            let (agents, kind) = (counted(agents.len(), "agent"), broker.kind.name());
            let found = format!("{agents}, {kind}, prefix {}", broker.prefix);
            vec![Step::new(SUBJECT, traces::init().map(|()| found))]
        }
        Err(ConfigError(mistakes)) => {
            let fix = "Correct it. `relay-bridge config show` says where each value comes from.";
            let problems = mistakes.iter().map(|it| Problem::new(it.to_string(), fix));
            problems.map(|it| Step::new(SUBJECT, Err(it))).collect()
        }
    }
}
