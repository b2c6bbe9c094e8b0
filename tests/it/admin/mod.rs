//! The admin port, logs and traces.

mod endpoints;
mod logs;
pub mod page;
mod stderr;
mod traces;

use relay_bridge::internals::model::{ApiVersion, Transport};
use relay_bridge::internals::telemetry::{
    AgentHealth, AgentMetrics, Condition, Health, Metrics, Role,
};
use relay_bridge::internals::util::Problem;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::config::finish;
use crate::support::tools::run_blocking;

/// An admin server whose health and metrics the test sets.
struct Admin {
    address: String,
    health: Health,
    metrics: Metrics,
    agents: Vec<(AgentHealth, AgentMetrics)>,
}

impl Admin {
    async fn start(agents: &[&str]) -> Self {
        let health = Health::new("bridge-0", "http://127.0.0.1:1", "kafka", "relay");
        let metrics = Metrics::default();
        let add = |name: &&str| (health.add_agent(name, None, None), metrics.add_agent(name));
        let agents = agents.iter().map(add).collect();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        tokio::spawn(relay_bridge::internals::serve_admin(
            listener,
            health.clone(),
            metrics.clone(),
        ));
        Self { address, health, metrics, agents }
    }

    async fn working(agents: &[&str]) -> Self {
        let admin = Self::start(agents).await;
        admin.health.set_role(Role::Leader);
        admin.health.set_broker(Condition::Working);
        for (agent, _) in &admin.agents {
            agent.set_identity("id", ApiVersion::Current, Transport::Websocket);
            agent.set_receiving(Condition::Working);
        }
        admin
    }

    fn block(&self, agent: usize, cause: &str) {
        let problem = Problem::new(cause, "Replace the token");
        self.agents[agent].0.set_receiving(Condition::Blocked(problem));
    }

    /// Gives the agent the only backlog: 300,000 commands, from two hours ago.
    fn add_backlog(&self, agent: usize) {
        let (all, own) = (&self.metrics, &self.agents[agent].1);
        let published = jiff::Timestamp::now().as_second() as f64 - 7200.0;
        all.commands_waiting.set(300_000);
        own.commands_waiting.set(300_000);
        all.oldest_command_at.set(published);
        own.oldest_command_at.set(published);
        all.commands_parked.set(299_000);
        own.commands_cancelled.inc_by(12);
    }

    /// The head and the body.
    async fn get(&self, path: &str) -> (String, String) {
        let mut stream = TcpStream::connect(&self.address).await.unwrap();
        stream
            .write_all(format!("GET {path} HTTP/1.1\r\nhost: a\r\n\r\n").as_bytes())
            .await
            .unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.unwrap();
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        (head.to_owned(), body.to_owned())
    }
}

/// Logging and tracing are set up once per process, from its environment. So a test runs itself
/// again as a child, which does `work` and exits; the parent gets the child's stderr.
async fn in_own_process(variables: &[(&str, &str)], work: fn()) -> String {
    const IS_CHILD: &str = "TEST_IN_OWN_PROCESS";
    if std::env::var_os(IS_CHILD).is_some() {
        work();
        relay_bridge::internals::telemetry::stderr::flush(crate::support::TEST_TIMEOUT);
        std::process::exit(0);
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    child.env_clear().env(IS_CHILD, "1").envs(variables.iter().copied());
    let (status, _, stderr) = run_blocking(move || finish(&mut child)).await;
    assert_eq!(status, 0, "{stderr}");
    stderr
}
