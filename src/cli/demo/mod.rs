//! `demo`: a simulated Relay, the bridge, a broker and a bot in one process.

mod args;
mod display;
mod person_input;
mod round_trips;

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::Level;

pub use self::args::DemoArgs;
use self::round_trips::RoundTrips;
use super::output::notice;
use super::service::{self, Service};
use super::signals::stop_on_signal;
use super::{CliError, CliResult, connect};
use crate::config::{Config, Flag, Purpose, Settings};
use crate::sim::{Generation, Options, Sim};
use crate::telemetry::health::{Condition, Health, Role};
use crate::telemetry::logging::{self, LogFormat};

const PREFIX: &str = "relay-demo";
const EXPLAIN_WAIT_AFTER: Duration = Duration::from_secs(3);

pub const EXAMPLES: &str = "\
Examples:
  relay-bridge demo
  echo 'Hello' | relay-bridge demo
  relay-bridge demo --no-bot --broker nats://localhost:4222";

pub async fn run(args: DemoArgs) -> CliResult {
    logging::init(LogFormat::Text, Level::ERROR);
    let interrupted = stop_on_signal()?;
    let folder = tempfile::Builder::new().prefix("relay-demo-").tempdir()?;
    let embedded = format!("sqlite:{}", folder.path().join("broker.db").display());
    let sim = Sim::start(Options::quiet(Generation::Current))?;
    let config = configure(&sim, args.broker.as_ref().unwrap_or(&embedded))?;

    let stop = CancellationToken::new();
    let service = start_bridge(&config, &stop)?;
    let (health, status_page) = (service.bridge.health(), service.admin_address);
    let round_trips = async {
        wait_until_leading(&health).await?;
        connect::with_session(&config.broker, Purpose::PublishCommands, async |session| {
            display::print_header(&args, &config.broker, status_page)?;
            let round_trips = RoundTrips::new(&args, &config.broker.destinations, &sim, session);
            round_trips.run().await
        })
        .await
    };
    // However the round trips end, the bridge stops gracefully and releases its lease.
    let until_interrupted = async {
        let _stop = stop.drop_guard_ref();
        Ok(interrupted.run_until_cancelled(round_trips).await)
    };
    let (outcome, ()) = tokio::try_join!(until_interrupted, service.run())?;
    outcome.unwrap_or(Ok(()))?;
    display::print_next_steps()
}

/// Reads no variable and no file, so that nothing can point the demo at the real Relay.
fn configure(sim: &Sim, broker: &str) -> Result<Config, CliError> {
    let flags = [
        Flag::new("--broker", "broker.url", broker),
        Flag::new("demo", "broker.prefix", PREFIX),
        Flag::new("demo", "relay.url", sim.url()),
        Flag::new("demo", "relay.token", &sim.agent().token()),
        Flag::new("demo", "outbound.pace", "false"),
    ];
    Ok(Settings::read(None, [], &flags)?.config()?)
}

/// The status page gets its usual port, or a free one if that is taken.
fn start_bridge(config: &Config, stop: &CancellationToken) -> Result<Service, CliError> {
    let mut on_any_port = config.clone();
    on_any_port.admin.listen.set_port(0);
    let usual = service::start(config.clone(), stop.clone());
    Ok(usual.or_else(|_| service::start(on_any_port, stop.clone()))?)
}

async fn wait_until_leading(health: &Health) -> CliResult {
    let mut explain_at = Some(Instant::now() + EXPLAIN_WAIT_AFTER);
    loop {
        let status = health.status();
        if let Condition::Retrying(problem) | Condition::Blocked(problem) = &status.broker {
            let advice = "Check `--broker`, or leave it out to use the embedded broker.";
            return Err(CliError::Running(format!("{}. {advice}", problem.cause)));
        }
        if status.role == Role::Leader && status.reasons_not_ready().is_empty() {
            return Ok(());
        }
        let is_late = |at: &mut Instant| status.role == Role::Standby && Instant::now() >= *at;
        if explain_at.take_if(is_late).is_some() {
            notice("Waiting for this broker's lease, which another demo holds or has just held…");
        }
        sleep(Duration::from_millis(20)).await;
    }
}
