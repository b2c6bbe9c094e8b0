//! The real binary, configured as a user would: through its environment.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use nix::sys::signal::Signal;
use relay_bridge::sim::{Sim, WEBHOOK_SECRET};
use serde_json::Value;
use tempfile::TempDir;

use super::ports::free_port;
use super::process::Process;
use super::tools::{run_blocking, stdout_of};
use super::{TEST_TIMEOUT, TestBroker, eventually};

/// A bridge's settings. Each `start` is one more replica, on ports of its own.
#[derive(Clone)]
pub struct BridgeSetup {
    binary: PathBuf,
    environment: BTreeMap<String, String>,
}

impl BridgeSetup {
    /// For the simulator's first agent.
    pub fn new(sim: &Sim, broker: &TestBroker) -> Self {
        let empty = Self {
            binary: env!("CARGO_BIN_EXE_relay-bridge").into(),
            environment: BTreeMap::new(),
        };
        empty
            .env("RELAY_AGENT_TOKEN", sim.agent().token())
            .env("RELAY_API_URL", sim.url())
            .set("broker.url", &broker.url)
            .set("broker.prefix", &broker.prefix)
    }

    /// Runs another build of the binary, such as an earlier release.
    pub fn binary(mut self, path: &Path) -> Self {
        self.binary = path.into();
        self
    }

    /// An empty value removes the variable.
    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.environment.insert(name.into(), value.to_string());
        self.environment.retain(|_, value| !value.is_empty());
        self
    }

    /// Sets a configuration key, such as `outbound.pace`.
    pub fn set(self, key: &str, value: impl ToString) -> Self {
        let name = key.replace('.', "__").to_uppercase();
        self.env(&format!("RELAY_BRIDGE_{name}"), value)
    }

    /// Opens the webhook listener, with the simulator's usual secret.
    pub fn webhooks(self) -> Self {
        self.env("RELAY_WEBHOOK_SECRET", WEBHOOK_SECRET)
    }

    /// Any of the binary's commands, with these settings.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        let inherited = std::env::vars().map(|(name, _)| name);
        for name in inherited.filter(|name| name.starts_with("RELAY_") || name.starts_with("OTEL_"))
        {
            command.env_remove(name);
        }
        command.args(arguments).envs(&self.environment);
        command
    }

    /// Runs a command that must succeed, and returns what it prints.
    pub async fn output_of(&self, arguments: &[&str]) -> String {
        let mut command = self.command(arguments);
        run_blocking(move || stdout_of(&mut command)).await
    }

    pub async fn dead_letter_ids(&self) -> Vec<String> {
        let listed = self.output_of(&["dead-letters", "list", "--json"]).await;
        let id = |line| serde_json::from_str::<Value>(line).unwrap()["id"].to_string();
        listed.lines().map(id).collect()
    }

    fn run_on(&self, admin_port: u16, webhook_port: u16) -> Command {
        self.clone()
            .set("admin.listen", format!("127.0.0.1:{admin_port}"))
            .set("webhook.listen", format!("127.0.0.1:{webhook_port}"))
            .command(&["run"])
    }

    /// Starts `run`, and does not wait for it.
    pub fn start(&self) -> Bridge {
        let (admin_port, webhook_port) = (free_port(), free_port());
        let command = self.run_on(admin_port, webhook_port);
        let folder = TempDir::new().unwrap();
        Bridge {
            process: Process::spawn(&command, &folder.path().join("bridge.log")),
            http: http_client(),
            command,
            folder,
            admin_port,
            webhook_port,
        }
    }

    /// Starts `run`, and waits until it leads and is ready.
    pub async fn lead(&self) -> Bridge {
        let bridge = self.start();
        bridge.wait_role("leader").await;
        bridge
    }
}

pub fn http_client() -> reqwest::Client {
    relay_bridge::internals::util::tls::choose_provider();
    let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]);
    builder.build().unwrap()
}

/// Killed when dropped. A failing test shows the end of its log.
pub struct Bridge {
    pub process: Process,
    pub admin_port: u16,
    pub webhook_port: u16,
    command: Command,
    folder: TempDir,
    http: reqwest::Client,
}

impl Bridge {
    pub fn webhook_url(&self) -> String {
        format!("http://127.0.0.1:{}/webhooks/relay", self.webhook_port)
    }

    /// The status and body of an admin page, if the bridge answers.
    pub async fn get(&self, path: &str) -> Option<(u16, String)> {
        let url = format!("http://127.0.0.1:{}{path}", self.admin_port);
        let response = self.http.get(url).send().await.ok()?;
        Some((response.status().as_u16(), response.text().await.ok()?))
    }

    /// `/status`, or null while the bridge does not answer.
    pub async fn status(&self) -> Value {
        let page = self.get("/status").await;
        page.map_or(Value::Null, |(_, body)| serde_json::from_str(&body).unwrap())
    }

    /// Waits until the bridge is ready as `leader` or `standby`.
    pub async fn wait_role(&self, role: &str) {
        eventually(role, TEST_TIMEOUT, async || match self.status().await {
            status if status["role"] == role && status["ready"] == true => Ok(()),
            status => Err(status),
        })
        .await;
    }

    /// Waits until `/readyz` fails with a reason that holds `words`.
    pub async fn wait_not_ready(&self, words: &str) {
        eventually(words, TEST_TIMEOUT, async || match self.get("/readyz").await {
            Some((503, why)) if why.contains(words) => Ok(()),
            other => Err(other),
        })
        .await;
    }

    /// Waits until the series, named without `relay_bridge_`, is at least `least`.
    pub async fn wait_metric(&self, series: &str, least: u32) {
        let start = format!("relay_bridge_{series} ");
        eventually(series, TEST_TIMEOUT, async || {
            let (_, page) = self.get("/metrics").await?;
            let value = page.lines().find_map(|line| line.strip_prefix(&start))?;
            (value.parse::<f64>().unwrap() >= least.into()).then_some(())
        })
        .await;
    }

    pub async fn wait_agent_state(&self, agent: &str, state: &str) {
        let series = format!(r#"agent_state{{agent="{agent}",state="{state}"}}"#);
        self.wait_metric(&series, 1).await;
    }

    pub async fn wait_exit(&mut self) -> ExitStatus {
        eventually("the bridge to exit", TEST_TIMEOUT, async || self.process.exit_status()).await
    }

    /// SIGTERM, and the exit that follows.
    pub async fn terminate(&mut self) -> ExitStatus {
        self.process.signal(Signal::SIGTERM);
        self.wait_exit().await
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Starts an ended bridge again, on the same ports and with the same log.
    pub fn restart(&mut self) {
        self.process = Process::spawn(&self.command, &self.folder.path().join("bridge.log"));
    }

    /// Like `restart`, with other settings.
    pub fn restart_with(&mut self, setup: &BridgeSetup) {
        self.command = setup.run_on(self.admin_port, self.webhook_port);
        self.restart();
    }

    pub fn log(&self) -> String {
        self.process.log()
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        self.process.print_log_on_panic();
    }
}
