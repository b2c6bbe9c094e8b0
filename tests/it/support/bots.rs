//! The bots in `examples/`, built once and run as their users would run them.

use std::{
    ffi::OsString,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use super::{
    Kind, TEST_TIMEOUT, TestBroker, eventually,
    process::Process,
    tools::{cache, in_checkout, lock_file, python, run_blocking, stdout_of},
};

#[derive(Clone, Copy, Debug)]
pub enum Bot {
    /// There is one for each kind of server.
    Python,
    /// On NATS.
    Go,
    /// On Kafka.
    Java,
    /// On RabbitMQ.
    TypeScript,
}

/// Killed when dropped.
pub struct RunningBot {
    pub process: Process,
    _folder: TempDir,
}

impl Bot {
    /// Bots create no destinations, so start the bridge first.
    pub async fn start(self, broker: &TestBroker) -> RunningBot {
        let kind = broker.kind;
        let mut command = run_blocking(move || self.command(kind)).await;
        command.env("BROKER_URL", &broker.url).env("RELAY_PREFIX", &broker.prefix);

        let _folder = TempDir::new().unwrap();
        let process = Process::spawn(&command, &_folder.path().join("log"));
        let mut bot = RunningBot { process, _folder };
        eventually("the bot to start", TEST_TIMEOUT, async || {
            assert!(bot.process.is_running(), "the {self:?} bot ended");
            bot.process.log().contains("Reading ")
        })
        .await;
        bot
    }

    fn command(self, kind: Kind) -> Command {
        let script = |name| {
            let mut python = python();
            python.arg(in_checkout("examples/python").join(name));
            python
        };
        match (self, kind) {
            (Bot::Python, Kind::Kafka) => script("kafka_bot.py"),
            (Bot::Python, Kind::Nats) => script("nats_bot.py"),
            (Bot::Python, Kind::RabbitMq) => script("rabbitmq_bot.py"),
            (Bot::Go, Kind::Nats) => built("go", "go build", &["./echo-bot"]),
            (Bot::Java, Kind::Kafka) => built(
                "java",
                "mvn -q -B",
                &[
                    "java",
                    "-XX:TieredStopAtLevel=1",
                    "-cp",
                    "target/classes:target/dependency/*",
                    "EchoBot",
                ],
            ),
            (Bot::TypeScript, Kind::RabbitMq) => {
                built("typescript", "npm ci && npm run build", &["node", "dist/bot.js"])
            }
            _ => panic!("there is no {self:?} bot for {kind:?}"),
        }
    }
}

impl Drop for RunningBot {
    fn drop(&mut self) {
        self.process.print_log_on_panic();
    }
}

/// Builds a copy of the example in the cache, once for each version of its sources.
fn built(example: &str, build: &str, run: &[&str]) -> Command {
    let mut files = sources(&in_checkout("examples").join(example), Path::new(""));
    files.sort();
    let mut hasher = DefaultHasher::new();
    (&files, build).hash(&mut hasher);
    let name = format!("bots/{example}-{:x}", hasher.finish());

    let lock = lock_file(&format!("{name}.lock"));
    lock.lock().unwrap();
    let folder = cache().join(name);
    if !folder.join(".built").exists() {
        for (path, content) in files {
            let path = folder.join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        stdout_of(Command::new("sh").args(["-c", build]).current_dir(&folder));
        fs::write(folder.join(".built"), "").unwrap();
    }

    let mut command = Command::new(run[0]);
    command.args(&run[1..]).current_dir(folder);
    command
}

fn sources(root: &Path, folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let build_output = ["dist", "echo-bot", "node_modules", "target"].map(OsString::from);
    let entries = fs::read_dir(root.join(folder)).unwrap().map(Result::unwrap);
    entries
        .filter(|entry| !build_output.contains(&entry.file_name()))
        .flat_map(|entry| {
            let path = folder.join(entry.file_name());
            if entry.path().is_dir() {
                sources(root, &path)
            } else {
                vec![(path, fs::read(entry.path()).unwrap())]
            }
        })
        .collect()
}
