//! Wires the bridge to its broker, to Relay and to its two listeners.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::admin;
use crate::bridge::Bridge;
use crate::broker::ConfiguredConnector;
use crate::config::Config;
use crate::relay::Relay;
use crate::util::listen::listen;
use crate::util::problem::Problem;

pub struct Service {
    pub bridge: Bridge,
    pub admin_address: SocketAddr,
    /// Dropping it stops the server.
    _admin_server: JoinSet<()>,
}

/// Opens the listeners. The broker is not contacted before [`Service::run`].
pub fn start(config: Config, stop: CancellationToken) -> Result<Service, Problem> {
    let (admin_listen, webhook_listen) = (config.admin.listen, config.webhook.listen);
    let connector = Arc::new(ConfiguredConnector(config.broker.clone()));
    let relay = Relay::new(&config.relay)?;
    let mut bridge = Bridge::new(config, connector, relay, stop);

    let (listener, admin_address) = listen("admin.listen", admin_listen)?;
    let mut admin_server = JoinSet::new();
    admin_server.spawn(admin::serve(listener, bridge.health(), bridge.metrics()));
    if let Some(webhooks) = bridge.webhooks() {
        let (listener, _) = listen("webhook.listen", webhook_listen)?;
        bridge.serve_webhooks(listener, webhooks);
    }
    Ok(Service { bridge, admin_address, _admin_server: admin_server })
}

impl Service {
    pub async fn run(self) -> Result<(), Problem> {
        self.bridge.run().await
    }
}
