//! The running bridge: leader election, the agent registry, and the two directions.

mod bookmark;
pub mod dead_letters;
pub mod inbound;
mod leader_election;
mod outbound;
mod recent_writers;
mod reconnect;
pub mod registry;
mod replica;
pub mod state;
mod term;
mod webhook_router;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::info;

pub use self::reconnect::WITHOUT_BACKLOG;
use self::replica::Replica;
use crate::broker::Connector;
use crate::config::{self, Config};
use crate::relay::Relay;
use crate::relay::webhook::{self, Webhooks};
use crate::telemetry::health::{Health, Role};
use crate::telemetry::metrics::Metrics;
use crate::util::problem::Problem;

/// Leaves a second for traces, within the ten that the process has.
const STOP_WITHIN: Duration = Duration::from_millis(8500);

/// One replica with its background tasks. Dropping it aborts them.
pub struct Bridge {
    replica: Replica,
    background: JoinSet<()>,
}

impl Bridge {
    /// Starts asking Relay about the tokens. The broker is not contacted before [`Self::run`].
    pub fn new(
        config: Config,
        connector: Arc<dyn Connector>,
        relay: Relay,
        stop: CancellationToken,
    ) -> Self {
        let mut background = JoinSet::new();
        background.spawn(config::watch_secret_files(&config).map(drop));
        let replica = Replica::new(config, connector, relay, stop);
        for agent in replica.registry.agents() {
            background.spawn(replica.registry.clone().keep_identified(agent.clone()));
        }
        Self { replica, background }
    }

    pub fn health(&self) -> Health {
        self.replica.health.clone()
    }

    pub fn metrics(&self) -> Metrics {
        Metrics::clone(&self.replica.metrics)
    }

    /// The handler for Relay's webhooks. `None` if no agent has a webhook secret.
    pub fn webhooks(&self) -> Option<Webhooks> {
        let replica = &self.replica;
        let endpoints = replica.webhook_router.endpoints(&replica.registry);
        let dropped = replica.metrics.webhook_connections_dropped.clone();
        (!endpoints.is_empty()).then(|| Webhooks::new(endpoints, dropped))
    }

    /// A stopping bridge keeps its broker session until this server has answered its requests.
    pub fn serve_webhooks(&mut self, listener: TcpListener, webhooks: Webhooks) {
        let server = webhook::serve(listener, webhooks, self.replica.stop.clone());
        let server = self.replica.webhook_server.track_future(server);
        self.background.spawn(server);
    }

    /// Bridges until `stop`. Fails only if the bridge cannot start, whatever breaks later.
    pub async fn run(self) -> Result<(), Problem> {
        let replica = &self.replica;
        replica.webhook_server.close();
        let mut refusal = None;
        let out_of_time = async {
            let all_refused = replica.registry.none_can_start();
            refusal = replica.stop.run_until_cancelled(all_refused).await;
            replica.stop.cancel();
            replica.health.set_role(Role::Stopping);
            info!("stopping");
            sleep(STOP_WITHIN).await;
        };
        tokio::select! {
            biased;
            () = out_of_time => {}
            ended = reconnect::run(replica) => ended?,
        }
        refusal.map_or(Ok(()), Err)
    }
}
