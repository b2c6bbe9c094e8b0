//! One replica of the bridge, which can crash, stop and start again.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, StatusCode};
use jiff::Timestamp;
use parking_lot::Mutex;
use relay_bridge::internals::bridge::Bridge;
use relay_bridge::internals::broker::memory::{MemoryClient, SimulatedLink};
use relay_bridge::internals::broker::{self, Connection, Connector};
use relay_bridge::internals::config::Config;
use relay_bridge::internals::relay::{Relay, Webhooks};
use relay_bridge::internals::telemetry::{Health, Metrics, Role};
use relay_bridge::internals::util::clock;
use relay_bridge::sim::Sim;
use tokio_util::sync::CancellationToken;

pub struct Replica {
    client: Arc<RecordingClient>,
    process: Mutex<Process>,
}

/// Notes when sessions end: a replica then connects again, unless its process has ended.
struct RecordingClient {
    client: MemoryClient,
    session_losses: Mutex<Vec<Timestamp>>,
}

impl RecordingClient {
    fn note_loss(&self) {
        self.session_losses.lock().push(clock::now());
    }
}

#[async_trait]
impl Connector for RecordingClient {
    async fn connect(&self) -> broker::Result<Box<dyn Connection>> {
        self.note_loss();
        self.client.connect().await
    }
}

/// One run of a replica, from its start until it crashes or stops.
#[derive(Clone)]
struct Process {
    health: Health,
    metrics: Metrics,
    webhooks: Option<Arc<Webhooks>>,
    stop: CancellationToken,
    /// Cancelling it drops the bridge, with all its tasks and the webhooks that it is answering.
    ended: CancellationToken,
}

impl Replica {
    pub fn start(client: MemoryClient, config: &Config, sim: &Sim) -> Self {
        let client = Arc::new(RecordingClient { client, session_losses: Mutex::default() });
        let process = Mutex::new(Process::start(&client, config, sim));
        Self { client, process }
    }

    /// Its own link to the broker, which outlasts a restart.
    pub fn link(&self) -> &SimulatedLink {
        &self.client.client.link
    }

    pub fn session_losses(&self) -> Vec<Timestamp> {
        self.client.session_losses.lock().clone()
    }

    /// Those of its last process.
    pub fn metrics(&self) -> Metrics {
        self.process.lock().metrics.clone()
    }

    /// `None` while it is not running.
    pub fn role(&self) -> Option<Role> {
        let process = self.process.lock();
        (!process.ended.is_cancelled()).then(|| process.health.status().role)
    }

    /// As `kill -9` does.
    pub fn crash(&self) {
        self.process.lock().ended.cancel();
        self.link().end_sessions();
    }

    /// As SIGTERM does. The future resolves when the replica has stopped, and may be dropped.
    pub fn stop(&self) -> impl Future<Output = ()> + use<> {
        let process = self.process.lock();
        process.stop.cancel();
        process.ended.clone().cancelled_owned()
    }

    /// Starts it again if it has crashed, or once it has stopped.
    pub async fn revive(&self, config: &Config, sim: &Sim) {
        let Process { stop, ended, .. } = self.process.lock().clone();
        if stop.is_cancelled() || ended.is_cancelled() {
            ended.cancelled().await;
            *self.process.lock() = Process::start(&self.client, config, sim);
        }
    }

    /// `None` stands for a connection that was refused or broken.
    pub async fn answer_webhook(&self, request: Request<Bytes>) -> Option<StatusCode> {
        let process = self.process.lock().clone();
        let webhooks = process.webhooks.filter(|_| !process.stop.is_cancelled())?;
        let answer = webhooks.handle(request);
        process.ended.run_until_cancelled(answer).await
    }
}

impl Process {
    fn start(client: &Arc<RecordingClient>, config: &Config, sim: &Sim) -> Self {
        let (stop, ended) = (CancellationToken::new(), CancellationToken::new());
        let relay = Relay::in_process(&config.relay, sim.dialer());
        let client = client.clone();
        let bridge = Bridge::new(config.clone(), client.clone(), relay, stop.clone());
        let process = Self {
            health: bridge.health(),
            metrics: bridge.metrics(),
            webhooks: bridge.webhooks().map(Arc::new),
            ended: ended.clone(),
            stop,
        };
        tokio::spawn(async move {
            let _ended = ended.drop_guard_ref();
            tokio::select! {
                biased;
                () = ended.cancelled() => {}
                outcome = bridge.run() => outcome.unwrap(),
            }
            client.note_loss();
        });
        process
    }
}
