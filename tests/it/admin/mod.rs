//! The admin port, logs and traces.

mod endpoints;
mod logs;
pub mod page;
mod stderr;
mod traces;

use relay_bridge::admin::health::{Condition, Health, Role};
use relay_bridge::admin::metrics::Metrics;
use relay_bridge::config::{Config, Generation, Transport};
use relay_bridge::problem::Problem;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::config::finish;
use crate::support::tools::unblocked;

/// An admin server whose health and metrics the test sets.
struct Admin {
    address: String,
    health: Health,
    metrics: Metrics,
}

impl Admin {
    async fn start(agents: &[&str]) -> Self {
        let entries = agents
            .iter()
            .map(|name| format!("[[agents]]\nname = '{name}'\ntoken = 'hunter2-{name}'\n"));
        let toml = format!(
            "broker.url = 'kafka://u:hunter2@h'\n{}",
            entries.collect::<String>()
        );
        let health = Health::new(&Config::from_toml(&toml).unwrap(), "bridge-0");
        let metrics = Metrics::new(agents.len());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        tokio::spawn(relay_bridge::admin::serve(
            listener,
            health.clone(),
            metrics.clone(),
        ));
        Self {
            address,
            health,
            metrics,
        }
    }

    async fn working(agents: &[&str]) -> Self {
        let admin = Self::start(agents).await;
        admin.health.set_role(Role::Leader);
        admin.health.set_broker(Condition::Working);
        for agent in (0..agents.len()).map(|index| admin.health.agent(index)) {
            agent.set_identity("id", Generation::Current, Transport::Websocket);
            agent.set_receiving(Condition::Working);
        }
        admin
    }

    fn block(&self, agent: usize, cause: &str) {
        let problem = Problem::new(cause, "Replace the token");
        self.health
            .agent(agent)
            .set_receiving(Condition::Blocked(problem));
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
    const MARK: &str = "TEST_IN_OWN_PROCESS";
    if std::env::var_os(MARK).is_some() {
        work();
        relay_bridge::admin::stderr::flush(crate::support::PATIENCE);
        std::process::exit(0);
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args([
        "--exact",
        "--nocapture",
        std::thread::current().name().unwrap(),
    ]);
    child
        .env_clear()
        .env(MARK, "1")
        .envs(variables.iter().copied());
    let (status, _, stderr) = unblocked(move || finish(&mut child)).await;
    assert_eq!(status, 0, "{stderr}");
    stderr
}
