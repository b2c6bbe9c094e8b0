//! The running bridge: its listeners, its sessions with the broker, and its turns at leading.

mod door;
mod leadership;
mod sessions;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::info;

use self::door::Door;
use crate::admin;
use crate::admin::health::{Condition, Health, Role};
use crate::admin::metrics::Metrics;
use crate::broker::BrokerError;
use crate::config::{self, Config};
use crate::outbound::Outbound;
use crate::problem::Problem;
use crate::relay::webhook::{self, Webhooks};
use crate::roster::Roster;
use crate::state::origin_of;

/// Leaves a second for traces, within the ten that the process has.
const STOP_WITHIN: Duration = Duration::from_millis(8500);

pub struct Bridge {
    config: Arc<Config>,
    /// Names this process in the lease.
    instance: String,
    health: Health,
    metrics: Arc<Metrics>,
    roster: Arc<Roster>,
    outbound: Arc<Outbound>,
    door: Arc<Door>,
    admin_address: SocketAddr,
    /// Until then an earlier leader may act.
    predecessor_gone_at: Mutex<Instant>,
    /// Tracks the webhook listener.
    listener: TaskTracker,
    stop: CancellationToken,
    _background: JoinSet<()>,
}

/// Why a session with the broker is over.
enum Ended {
    Broker(BrokerError),
    /// The prefix is not this bridge's to use.
    Refused(Problem),
}

impl From<BrokerError> for Ended {
    fn from(error: BrokerError) -> Self {
        Self::Broker(error)
    }
}

impl Bridge {
    /// Opens the listeners and starts asking Relay about the tokens.
    pub fn start(config: Config, stop: CancellationToken) -> Result<Self, Problem> {
        let instance = instance_name();
        let (health, metrics) = (
            Health::new(&config, &instance),
            Metrics::new(config.agents.len()),
        );
        let roster = Arc::new(Roster::new(&config, &health, &metrics)?);
        let door = Arc::new(Door::new(origin_of(&config.relay.url), stop.clone()));

        let mut background = JoinSet::new();
        let (admin, admin_address) = listen("admin.listen", config.admin.listen)?;
        background.spawn(admin::serve(admin, health.clone(), metrics.clone()));
        let (listener, endpoints) = (TaskTracker::new(), door.endpoints(&roster));
        if !endpoints.is_empty() {
            let (socket, _) = listen("webhook.listen", config.webhook.listen)?;
            let webhooks = Webhooks::new(endpoints, metrics.webhook_connections_dropped.clone());
            listener.spawn(webhook::serve(socket, webhooks, stop.clone()));
        }
        listener.close();
        background.spawn(config::watch_secret_files(&config).map(drop));
        for member in &roster.members {
            background.spawn(roster.clone().keep_identified(member.clone()));
        }
        Ok(Self {
            config: Arc::new(config),
            metrics: Arc::new(metrics),
            outbound: Arc::default(),
            predecessor_gone_at: Mutex::new(Instant::now()),
            _background: background,
            instance,
            health,
            roster,
            door,
            admin_address,
            listener,
            stop,
        })
    }

    pub fn admin_address(&self) -> SocketAddr {
        self.admin_address
    }

    pub fn health(&self) -> Health {
        self.health.clone()
    }

    /// Bridges until `stop`. Fails only if the bridge cannot start, whatever breaks later.
    pub async fn run(self) -> Result<(), Problem> {
        let mut refusal = None;
        let out_of_time = async {
            refusal = self
                .stop
                .run_until_cancelled(self.roster.none_can_start())
                .await;
            self.stop.cancel();
            self.health.set_role(Role::Stopping);
            info!("stopping");
            sleep(STOP_WITHIN).await;
        };
        tokio::select! {
            biased;
            () = out_of_time => {}
            ended = sessions::run(&self) => ended?,
        }
        refusal.map_or(Ok(()), Err)
    }

    /// What is left of `wait`, or of a longer one that a lost session cut short: the lease then
    /// shows only this process's own claim.
    fn wait_for_predecessor(&self, wait: Duration) -> Duration {
        let (mut gone_at, now) = (self.predecessor_gone_at.lock(), Instant::now());
        *gone_at = (*gone_at).max(now + wait);
        *gone_at - now
    }

    /// A standby talks to Relay about its tokens only, so the troubles of a leader no longer apply.
    fn step_down(&self) {
        self.health.set_role(Role::Connecting);
        let agents = self.health.status().agents;
        for (member, status) in self.roster.members.iter().zip(agents) {
            if *status.condition() != Condition::Working && member.agent.borrow().is_some() {
                member.doubt();
            }
        }
    }
}

/// The host's name, which in Kubernetes is the pod's, made unique to this run.
fn instance_name() -> String {
    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "bridge".to_owned());
    format!("{host}-{:08x}", uuid::Uuid::new_v4().as_fields().0)
}

fn listen(key: &str, address: SocketAddr) -> Result<(TcpListener, SocketAddr), Problem> {
    let bind = || {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        // The default backlog of 128 drops connections when Relay resumes after an outage.
        let listener = socket.listen(webhook::MAX_CONNECTIONS as u32)?;
        listener.local_addr().map(|bound| (listener, bound))
    };
    let (listener, bound) = bind().map_err(|error: std::io::Error| {
        let cause = format!("cannot listen on {address}: {error}");
        Problem::new(cause, format!("Give `{key}` a free address."))
    })?;
    info!(address = %bound, "{key} is open");
    Ok((listener, bound))
}
