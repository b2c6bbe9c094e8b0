//! A private native server, for a test that has to break or secure one.
//!
//! How each is launched is in `tests/servers/`, which `tests/brokers` uses too.

use std::{
    fs::{self, File},
    path::Path,
    process::Command,
    time::Duration,
};

pub use nix::sys::signal::Signal;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    Kind, Proxy, TEST_TIMEOUT, TestBroker, eventually,
    ports::Ports,
    process::Process,
    tools::{in_checkout, installed, run_blocking, stdout_of, try_lock},
};

/// Additions to a server's launch script. In each, `{dir}` stands for the server's folder, `{port}`
/// for its client port and `{spare_port}` for [`Server::spare_port`].
#[derive(Clone, Default)]
pub struct Options {
    files: Vec<(String, String)>,
    config: String,
    arguments: Vec<String>,
    environment: Vec<(String, String)>,
}

impl Options {
    /// Lines for the end of `server.properties`, `nats.conf` or `rabbitmq.conf`, where they
    /// override earlier ones.
    pub fn config(mut self, lines: impl AsRef<str>) -> Self {
        self.config.push_str(lines.as_ref());
        self.config.push('\n');
        self
    }

    /// A file in the server's folder. RabbitMQ reads `enabled_plugins` and `advanced.config` there.
    pub fn file(mut self, name: &str, content: impl Into<String>) -> Self {
        self.files.push((name.into(), content.into()));
        self
    }

    /// An argument for Kafka's `StorageTool format`, or for `nats-server`.
    pub fn arg(mut self, argument: impl Into<String>) -> Self {
        self.arguments.push(argument.into());
        self
    }

    pub fn env(mut self, name: &str, value: impl Into<String>) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// `SSL`, `SASL_SSL` or `SASL_PLAINTEXT` for the listeners of clients and proxies. Tools and
    /// the controller stay on plain ones, as `User:ANONYMOUS`.
    pub fn kafka_protocol(self, protocol: &str) -> Self {
        self.env("KAFKA_PROTOCOL", protocol)
    }
}

/// Killed, and its data removed, when dropped.
pub struct Server {
    kind: Kind,
    options: Options,
    /// Every run so far, the present one last. Earlier ones are kept, because their process
    /// group may hold the `epmd` that a cluster needs.
    runs: Vec<Process>,
    folder: TempDir,
    ports: Ports,
}

impl Server {
    pub async fn start(kind: Kind) -> Self {
        Self::start_with(kind, Options::default()).await
    }

    pub async fn start_with(kind: Kind, options: Options) -> Self {
        let mut server = Self::stopped(kind, options);
        server.restart().await;
        server
    }

    /// A server that has an address but does not run until [`Server::restart`].
    pub fn stopped(kind: Kind, options: Options) -> Self {
        Self::on(Ports::reserve(), kind, options)
    }

    pub(super) fn on(ports: Ports, kind: Kind, options: Options) -> Self {
        let folder = TempDir::with_prefix(format!("{}-", script_name(kind))).unwrap();
        let server = Self { kind, options, runs: Vec::new(), folder, ports };
        let config = ("extra.conf".into(), server.options.config.clone());
        for (name, content) in server.options.files.iter().chain([&config]) {
            fs::write(server.dir().join(name), server.expand(content)).unwrap();
        }
        server
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn url(&self) -> String {
        self.kind.url([self.port()])
    }

    /// This server with a new prefix.
    pub fn broker(&self) -> TestBroker {
        TestBroker::at(self.kind, self.url())
    }

    pub fn port(&self) -> u16 {
        self.ports.get(0)
    }

    /// A port for one more listener, such as RabbitMQ's for TLS.
    pub fn spare_port(&self) -> u16 {
        self.ports.get(5)
    }

    /// What NATS's monitoring endpoint says at `/jsz`, `/connz` and the like, if it answers.
    pub async fn nats_report(&self, path: &str) -> Option<serde_json::Value> {
        let mut monitor = TcpStream::connect(("127.0.0.1", self.ports.get(1))).await.ok()?;
        let request = format!("GET {path} HTTP/1.0\r\n\r\n");
        monitor.write_all(request.as_bytes()).await.ok()?;
        let mut response = String::new();
        monitor.read_to_string(&mut response).await.ok()?;
        serde_json::from_str(response.split_once("\r\n\r\n")?.1).ok()
    }

    pub fn dir(&self) -> &Path {
        self.folder.path()
    }

    /// All that the server has printed, over every run.
    pub fn log(&self) -> String {
        self.runs.last().map(Process::log).unwrap_or_default()
    }

    /// A proxy in front of this server, and the URL that leads through it. [`Server::url`] stays
    /// direct. For a second one at the same time, use [`Server::proxies`].
    pub async fn proxy(&self) -> (Proxy, String) {
        self.proxy_on(4, 3).await
    }

    /// Two such proxies, so that one replica can be cut off while the other is not.
    pub async fn proxies(&self) -> [(Proxy, String); 2] {
        [self.proxy().await, self.proxy_on(9, 8).await]
    }

    /// Kafka tells a client where to connect, so each of its proxies has a fixed port, and a
    /// listener that advertises it.
    async fn proxy_on(&self, advertised: u16, listener: u16) -> (Proxy, String) {
        let proxy = match self.kind {
            Kind::Kafka => Proxy::on(self.ports.get(advertised), self.ports.get(listener)).await,
            _ => Proxy::to(self.port()).await,
        };
        let url = self.kind.url([proxy.port()]);
        (proxy, url)
    }

    pub fn signal(&self, signal: Signal) {
        self.runs.last().expect("the server was never started").signal(signal);
    }

    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }

    pub fn is_running(&mut self) -> bool {
        self.runs.last_mut().is_some_and(Process::is_running)
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        if let Some(run) = self.runs.last_mut() {
            run.kill();
        }
    }

    /// A clean shutdown.
    pub async fn stop(&mut self) {
        if self.is_running() {
            self.thaw();
            self.signal(Signal::SIGTERM);
            eventually("the server to stop", TEST_TIMEOUT, async || !self.is_running()).await;
        }
    }

    /// Starts the server on the same ports and data, after a clean shutdown if it is running.
    pub async fn restart(&mut self) {
        self.stop().await;
        let _slot = acquire_start_slot(self.kind).await;
        self.launch();
        self.wait_listening().await;
    }

    /// Runs `rabbitmqctl` against this node and returns what it prints.
    pub async fn rabbitmqctl(&self, arguments: &[&str]) -> String {
        self.run_tool("rabbitmqctl", arguments).await
    }

    /// Runs one of Kafka's tools by its class, such as `org.apache.kafka.tools.AclCommand`, or one
    /// of RabbitMQ's by its name, against this node. Returns what it prints.
    pub async fn run_tool(&self, name: &str, arguments: &[&str]) -> String {
        let mut tool = self.tool(name);
        tool.args(arguments);
        run_blocking(move || stdout_of(&mut tool)).await
    }

    /// The command behind [`Server::run_tool`], for a tool that reads input or may fail.
    pub fn tool(&self, name: &str) -> Command {
        assert_ne!(self.kind, Kind::Nats, "NATS comes with no tools");
        let mut command = self.command();
        command.args(["tool", name]);
        command
    }

    pub(super) fn launch(&mut self) {
        let mut command = self.command();
        command
            .arg("run")
            .args(self.options.arguments.iter().map(|argument| self.expand(argument)));
        self.runs.push(Process::spawn(&command, &self.dir().join("log")));
    }

    /// All three servers open their client port as the last step of starting.
    pub(super) async fn wait_listening(&mut self) {
        let what = format!("{:?} to listen", self.kind);
        eventually(&what, TEST_TIMEOUT * 2, async || {
            assert!(self.is_running(), "{:?} ended while starting", self.kind);
            TcpStream::connect(("127.0.0.1", self.port())).await.map(drop)
        })
        .await;
    }

    fn command(&self) -> Command {
        let mut command = Command::new(in_checkout("tests/servers").join(script_name(self.kind)));
        command.env("NODE_DIR", self.dir()).env("NODE_PORT", self.port().to_string());
        command
            .envs(self.options.environment.iter().map(|(name, value)| (name, self.expand(value))));
        command
    }

    fn expand(&self, text: &str) -> String {
        text.replace("{dir}", &self.dir().to_string_lossy())
            .replace("{port}", &self.port().to_string())
            .replace("{spare_port}", &self.spare_port().to_string())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(run) = self.runs.last() {
            run.print_log_on_panic();
        }
    }
}

fn script_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Kafka => "kafka",
        Kind::Nats => "nats",
        Kind::RabbitMq => "rabbitmq",
        Kind::Sqlite => panic!("SQLite has no server"),
    }
}

/// Installs the server, so that a download counts against no deadline, and waits for a slot. A JVM
/// or Erlang VM takes a whole core while it starts, so the machine starts one per core at a time.
pub(super) async fn acquire_start_slot(kind: Kind) -> Option<File> {
    let package = if kind == Kind::RabbitMq { "rabbitmq-server" } else { script_name(kind) };
    run_blocking(move || installed(package)).await;
    if kind == Kind::Nats {
        return None;
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let slot = async || (0..cores).find_map(|core| try_lock(&format!("starting/{core}")));
    Some(eventually("other servers to start", Duration::from_secs(1200), slot).await)
}
