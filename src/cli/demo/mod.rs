//! `demo`: a simulated Relay, the bridge, a broker and a bot in one process.

mod narrator;
mod person;
mod play;

use std::num::NonZeroUsize;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::Level;

use self::play::Play;
use super::printer::remark;
use super::signals::stop_on_signal;
use super::{Failure, Outcome, connect};
use crate::admin::health::{Condition, Health, Role};
use crate::admin::logging;
use crate::bridge::Bridge;
use crate::config::{Config, Flag, LogFormat, Settings};
use crate::sim::{Generation, Options, Sim};

const PREFIX: &str = "relay-demo";
const EXPLAIN_WAIT_AFTER: Duration = Duration::from_secs(3);

pub const EXAMPLES: &str = "\
Examples:
  relay-bridge demo
  echo 'Hello' | relay-bridge demo
  relay-bridge demo --no-bot --broker nats://localhost:4222";

#[derive(clap::Args)]
pub struct Args {
    /// Use this broker, under the prefix relay-demo, in place of the embedded one
    #[arg(short, long, value_name = "URL")]
    broker: Option<String>,
    /// Leave the answering to your own bot
    #[arg(long)]
    no_bot: bool,
    /// End after this many round trips. Unless lines are piped in, the person follows a script
    #[arg(long, value_name = "N")]
    exit_after: Option<NonZeroUsize>,
}

pub async fn run(args: Args) -> Outcome {
    logging::init(LogFormat::Text, Level::ERROR);
    let interrupted = stop_on_signal()?;
    let folder = tempfile::Builder::new().prefix("relay-demo-").tempdir()?;
    let embedded = format!("sqlite:{}", folder.path().join("broker.db").display());
    let sim = Sim::start(Options::quiet(Generation::Current))?;
    let config = configure(&sim, args.broker.as_ref().unwrap_or(&embedded))?;

    let stop = CancellationToken::new();
    let bridge = start(&config, &stop)?;
    let (health, status_page) = (bridge.health(), bridge.admin_address());
    let show = async {
        let _stop = stop.drop_guard_ref();
        let show = async {
            wait_until_leading(&health).await?;
            connect::with_session(
                &config.broker,
                connect::Purpose::PublishCommands,
                async |session| {
                    narrator::introduce(&args, &config.broker, status_page)?;
                    Play::new(&args, &config.broker, &sim, session).run().await
                },
            )
            .await
        };
        (interrupted.run_until_cancelled(show).await).unwrap_or(Ok(()))
    };
    // The bridge gets to hand its lease over, however the show ends.
    let (shown, ()) = tokio::try_join!(async { Ok(show.await) }, bridge.run())?;
    shown?;
    narrator::conclude()
}

/// Reads no variable and no file, so that nothing can point the demo at the real Relay.
fn configure(sim: &Sim, broker: &str) -> Result<Config, Failure> {
    let flags = [
        Flag::new("--broker", "broker.url", broker),
        Flag::new("demo", "broker.prefix", PREFIX),
        Flag::new("demo", "relay.url", sim.url()),
        Flag::new("demo", "relay.token", &sim.agent().token()),
        Flag::new("demo", "outbound.pace", "false"),
    ];
    Ok(Settings::read(None, [], &flags)?.config()?)
}

/// With the status page on its usual port, or else on a free one.
fn start(config: &Config, stop: &CancellationToken) -> Result<Bridge, Failure> {
    let mut elsewhere = config.clone();
    elsewhere.admin.listen.set_port(0);
    let usual = Bridge::start(config.clone(), stop.clone());
    Ok(usual.or_else(|_| Bridge::start(elsewhere, stop.clone()))?)
}

async fn wait_until_leading(health: &Health) -> Outcome {
    let mut explain_at = Some(Instant::now() + EXPLAIN_WAIT_AFTER);
    loop {
        let status = health.status();
        if let Condition::Retrying(problem) | Condition::Blocked(problem) = &status.broker {
            let advice = "Check `--broker`, or leave it out to use the embedded broker.";
            return Err(Failure::Running(format!("{}. {advice}", problem.cause)));
        }
        if status.role == Role::Leader && status.reasons_not_ready().is_empty() {
            return Ok(());
        }
        let is_late = |at: &mut Instant| status.role == Role::Standby && Instant::now() >= *at;
        if explain_at.take_if(is_late).is_some() {
            remark("Waiting for this broker's lease, which another demo holds or has just held…");
        }
        sleep(Duration::from_millis(20)).await;
    }
}
