//! The real binary as a company runs it: many agents, a proxy, secured brokers and a pager.

mod backfill;
mod check;
mod egress;
mod fleet;
mod forty_agents;
mod observing;
mod webhook_commands;
mod webhook_port;

use std::fs;
use std::path::PathBuf;

use relay_bridge::broker::{self, Session};
use relay_bridge::config::BrokerConfig;
use relay_bridge::sim::{Agent, Generation, Options, Sim};
use relay_bridge::state::State;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::config::finish;
use crate::support::tools::unblocked;
use crate::support::{Bridge, Kind, PATIENCE, Setup, TestBroker, Topic, eventually};

/// A simulator, a broker, and the settings that join them.
struct Site {
    sim: Sim,
    broker: TestBroker,
    setup: Setup,
    secrets: TempDir,
}

impl Site {
    async fn embedded() -> Self {
        Self::on(Kind::Sqlite).await
    }

    async fn on(kind: Kind) -> Self {
        Self::new(
            Options::quiet(Generation::Current),
            TestBroker::shared(kind).await,
        )
    }

    fn new(options: Options, broker: TestBroker) -> Self {
        let sim = Sim::start(options).unwrap();
        Self {
            setup: Setup::new(&sim, &broker),
            secrets: TempDir::new().unwrap(),
            sim,
            broker,
        }
    }

    /// Lists this many `[[agents]]`, each named after its handle, with its token in a file.
    fn with_agents(mut self, count: usize) -> Self {
        (1..count).for_each(|_| drop(self.sim.add_agent(None, None)));
        self.setup = self.setup.env("RELAY_AGENT_TOKEN", "");
        for (n, agent) in self.sim.agents().iter().enumerate() {
            let file = self.write_secret(agent.handle(), &agent.token());
            self.setup = (self.setup)
                .set(&format!("agents.{n}.name"), agent.handle())
                .set(&format!("agents.{n}.token_file"), file.display());
        }
        self
    }

    fn write_secret(&self, name: &str, value: &str) -> PathBuf {
        let file = self.secrets.path().join(name);
        fs::write(&file, format!("{value}\n")).unwrap();
        file
    }

    async fn command(&self, command: &Value) {
        let mut commands = Topic::open(&self.broker, "outbound").await;
        commands.publish([command]).await;
    }

    /// One event in, and one answer out.
    async fn converse(&self, agent: &Agent) {
        let (person, before) = (agent.conversation("ana"), agent.counts().sent);
        person.say("hello");
        assert_eq!(agent.wait_acknowledged(PATIENCE).await.unwrap().lost, 0);
        let answer = json!({"agent": agent.id(), "conversation_id": person.id(), "text": "hi"});
        self.command(&answer).await;
        agent.wait_sent(before + 1, PATIENCE).await.unwrap();
    }

    /// As if a bridge for another Relay had led the prefix.
    async fn give_prefix_to(&self, origin: &str) {
        let config = BrokerConfig::from_url(&self.broker.url, &self.broker.prefix).unwrap();
        let session = Session::new(broker::connect(&config).await.unwrap());
        session.broker().prepare().await.unwrap();
        let state = State::load(&session).await.unwrap();
        state.claim(origin).await.unwrap();
        session.broker().close().await;
    }
}

#[derive(Debug)]
struct Ran {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Ran {
    #[track_caller]
    fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}{}", self.stdout, self.stderr);
        self
    }

    /// One line of stdout or stderr holds all the `words`.
    #[track_caller]
    fn says(self, words: &[&str]) -> Self {
        let all = format!("{}{}", self.stdout, self.stderr);
        assert!(lines_with(&all, words) > 0, "no {words:?} in\n{all}");
        self
    }

    fn json_lines(&self) -> Vec<Value> {
        let lines = self.stdout.lines();
        lines.map(|it| serde_json::from_str(it).unwrap()).collect()
    }
}

/// Runs one of the binary's commands to its end, with no terminal.
async fn run(setup: &Setup, arguments: &str) -> Ran {
    let mut command = setup.command(&arguments.split(' ').collect::<Vec<_>>());
    let (status, stdout, stderr) = unblocked(move || finish(&mut command)).await;
    Ran {
        status,
        stdout,
        stderr,
    }
}

async fn status_of(setup: &Setup, bridge: &Bridge) -> Ran {
    run(
        setup,
        &format!("status --url 127.0.0.1:{}", bridge.admin_port),
    )
    .await
}

fn lines_with(text: &str, words: &[&str]) -> usize {
    let holds_all = |line: &&str| words.iter().all(|word| line.contains(word));
    text.lines().filter(holds_all).count()
}

/// Waits until the series, named without `relay_bridge_`, is at least `least`.
async fn wait_metric(bridge: &Bridge, series: &str, least: u32) {
    let start = format!("relay_bridge_{series} ");
    eventually(series, PATIENCE, async || {
        let (_, page) = bridge.get("/metrics").await?;
        let value = page.lines().find_map(|line| line.strip_prefix(&start))?;
        (value.parse::<f64>().unwrap() >= least.into()).then_some(())
    })
    .await;
}

async fn wait_state(bridge: &Bridge, agent: &str, state: &str) {
    let series = format!(r#"agent_state{{agent="{agent}",state="{state}"}}"#);
    wait_metric(bridge, &series, 1).await;
}
