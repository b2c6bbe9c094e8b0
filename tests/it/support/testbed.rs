//! A simulator, a broker, and the settings that join them. A test starts the bridge itself.

use std::fs;
use std::path::PathBuf;

use relay_bridge::internals::bridge::State;
use relay_bridge::sim::{Agent, Conversation, Generation, Options, Sim};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::command::{self, CommandOutput, RunningCommand};
use super::{BridgeSetup, Kind, TEST_TIMEOUT, TestBroker, Topic};

pub struct Testbed {
    pub sim: Sim,
    pub broker: TestBroker,
    pub setup: BridgeSetup,
    secrets: TempDir,
}

impl Testbed {
    pub async fn on_sqlite() -> Self {
        Self::on(Kind::Sqlite).await
    }

    pub async fn on(kind: Kind) -> Self {
        Self::new(Options::quiet(Generation::Current), TestBroker::shared(kind).await)
    }

    pub fn new(options: Options, broker: TestBroker) -> Self {
        let sim = Sim::start(options).unwrap();
        Self {
            setup: BridgeSetup::new(&sim, &broker),
            secrets: TempDir::new().unwrap(),
            sim,
            broker,
        }
    }

    /// Lists this many `[[agents]]`, each named after its handle, with its token in a file.
    pub fn with_agents(mut self, count: usize) -> Self {
        (1..count).for_each(|_| drop(self.sim.add_agent(None, None)));
        self.setup = self.setup.env("RELAY_AGENT_TOKEN", "");
        for (n, agent) in self.sim.agents().iter().enumerate() {
            let file = self.write_secret(agent.handle(), &agent.token());
            self.setup = self
                .setup
                .set(&format!("agents.{n}.name"), agent.handle())
                .set(&format!("agents.{n}.token_file"), file.display());
        }
        self
    }

    /// Lets the bridge send as fast as the simulator answers.
    pub fn unpaced(mut self) -> Self {
        self.setup = self.setup.set("outbound.pace", false);
        self
    }

    pub fn person(&self, name: &str) -> Conversation {
        self.sim.agent().conversation(name)
    }

    /// Starts a command that must need only the broker, and so gets no token.
    pub fn start_tool(&self, arguments: &str) -> RunningCommand {
        command::start(&self.setup.clone().env("RELAY_AGENT_TOKEN", ""), arguments)
    }

    pub async fn run_tool(&self, arguments: &str) -> CommandOutput {
        self.start_tool(arguments).finish().await
    }

    pub async fn pipe_to_tool(&self, input: impl AsRef<[u8]>, arguments: &str) -> CommandOutput {
        let mut tool = self.start_tool(arguments);
        tool.write(input).await;
        tool.finish().await
    }

    pub fn write_secret(&self, name: &str, value: &str) -> PathBuf {
        let file = self.secrets.path().join(name);
        fs::write(&file, format!("{value}\n")).unwrap();
        file
    }

    pub async fn publish_command(&self, command: &Value) {
        let mut commands = Topic::open(&self.broker, "outbound").await;
        commands.publish([command]).await;
    }

    /// One event in, and one answer out.
    pub async fn round_trip(&self, agent: &Agent) {
        let (person, before) = (agent.conversation("ana"), agent.counts().sent);
        person.say("hello");
        assert_eq!(agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap().lost, 0);
        let answer = json!({"agent": agent.id(), "conversation_id": person.id(), "text": "hi"});
        self.publish_command(&answer).await;
        agent.wait_sent(before + 1, TEST_TIMEOUT).await.unwrap();
    }

    /// As if a bridge for another Relay had led the prefix.
    pub async fn claim_prefix_for(&self, origin: &str) {
        let session = self.broker.open_session().await;
        let state = State::load(&session).await.unwrap();
        state.claim(origin).await.unwrap();
        session.close().await;
    }
}

/// The texts that the agent has sent to `person`, in order.
pub fn texts_sent_to(person: &Conversation) -> Vec<String> {
    let transcript = person.transcript().into_iter();
    transcript.map(|sent| sent.text).collect()
}
