//! The real binary, with stdout and stderr on a pipe that nobody reads.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Command;

use relay_bridge::sim::{Generation, Options, Sim};
use tempfile::TempDir;

use crate::support::bridge::http_client;
use crate::support::ports::free_port;
use crate::support::process::Process;
use crate::support::servers::Signal;
use crate::support::tools::{run_blocking, stdout_of};
use crate::support::{BridgeSetup, Kind, TEST_TIMEOUT, TestBroker, Topic, eventually};

/// Each is one line of the log, and together they overfill the pipe and the bridge's queue.
const BAD_COMMANDS: usize = 8000;

struct BridgeWithUnreadLog {
    process: Process,
    pipe: File,
    admin: String,
    _folder: TempDir,
}

impl BridgeWithUnreadLog {
    fn start(setup: BridgeSetup) -> Self {
        let (folder, admin) = (TempDir::new().unwrap(), format!("127.0.0.1:{}", free_port()));
        let path = folder.path().join("pipe");
        stdout_of(Command::new("mkfifo").arg(&path));
        let command = setup.set("admin.listen", &admin).command(&["run"]);
        Self {
            pipe: open_both_ends(&path),
            process: Process::spawn(&command, &path),
            admin,
            _folder: folder,
        }
    }

    async fn metric(&self, name: &str) -> Option<f64> {
        let request = http_client().get(format!("http://{}/metrics", self.admin));
        let answer = request.timeout(TEST_TIMEOUT).send().await.ok()?;
        let page = answer.text().await.ok()?;
        let value = |line: &str| line.strip_prefix(name)?.trim().parse().ok();
        page.lines().find_map(value)
    }

    async fn overfill(&self, broker: &TestBroker, times: usize) {
        let mut commands = Topic::open(broker, "outbound").await;
        commands.publish([&"nonsense"; BAD_COMMANDS]).await;
        let results = BAD_COMMANDS * times;
        Topic::open(broker, "results").await.at_least(results).await;
    }
}

/// Opening only one end would wait for the other.
fn open_both_ends(pipe: &Path) -> File {
    File::options().read(true).write(true).open(pipe).unwrap()
}

#[tokio::test]
async fn an_unread_log_drops_lines_and_holds_up_neither_work_nor_the_exit() {
    let sim = Sim::start(Options::quiet(Generation::Current)).unwrap();
    let broker = TestBroker::shared(Kind::Sqlite).await;
    let mut bridge = BridgeWithUnreadLog::start(BridgeSetup::new(&sim, &broker));
    eventually("a leader", TEST_TIMEOUT, async || {
        bridge.metric("relay_bridge_leader").await == Some(1.0)
    })
    .await;
    bridge.overfill(&broker, 1).await;
    let dropped = bridge.metric("relay_bridge_log_lines_dropped_total").await;
    assert!(dropped > Some(0.0), "{dropped:?}");

    let pipe = BufReader::new(bridge.pipe.try_clone().unwrap());
    let mut lines = pipe.lines().map(Result::unwrap);
    let notice = run_blocking(move || lines.find(|line| line.contains("were dropped"))).await;
    let notice: serde_json::Value = serde_json::from_str(&notice.unwrap()).unwrap();
    assert!(notice["lines"].as_f64() >= dropped);

    bridge.overfill(&broker, 2).await;
    bridge.process.signal(Signal::SIGTERM);
    let exit = eventually("the exit", TEST_TIMEOUT, async || bridge.process.exit_status()).await;
    assert!(exit.success());
}
