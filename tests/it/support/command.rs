//! Runs one of the binary's commands, feeds its stdin, and checks its output.

use std::fs;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::{BridgeSetup, TEST_TIMEOUT, eventually};

/// Runs a command to its end, with no input. `arguments` are separated by spaces.
pub async fn run(setup: &BridgeSetup, arguments: &str) -> CommandOutput {
    start(setup, arguments).finish().await
}

pub fn start(setup: &BridgeSetup, arguments: &str) -> RunningCommand {
    RunningCommand::start(setup.command(&Vec::from_iter(arguments.split(' '))))
}

/// How many lines of `text` hold all the `words`.
pub fn lines_with(text: &str, words: &[&str]) -> usize {
    let holds_all = |line: &&str| words.iter().all(|word| line.contains(word));
    text.lines().filter(holds_all).count()
}

/// Killed when dropped.
pub struct RunningCommand {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

#[derive(Debug)]
pub struct CommandOutput {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl RunningCommand {
    pub fn start(command: std::process::Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let child = Command::from(command)
            .env_remove("CLICOLOR_FORCE")
            .stdin(Stdio::piped())
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap())
            .kill_on_drop(true)
            .spawn();
        Self { child: child.unwrap(), stdout, stderr }
    }

    pub async fn write(&mut self, input: impl AsRef<[u8]>) {
        let stdin = self.child.stdin.as_mut().unwrap();
        stdin.write_all(input.as_ref()).await.unwrap();
    }

    pub fn stdout(&self) -> String {
        text_of(&self.stdout)
    }

    /// Waits for `words` on either stream.
    pub async fn wait_for_output(&mut self, words: &str) {
        eventually(words, TEST_TIMEOUT, async || {
            let has_ended = self.child.try_wait().unwrap().is_some();
            let said = self.stdout() + &text_of(&self.stderr);
            assert!(said.contains(words) || !has_ended, "no `{words}` in {said}");
            said.contains(words).then_some(()).ok_or(said)
        })
        .await;
    }

    pub async fn interrupt(self) -> CommandOutput {
        let pid = Pid::from_raw(self.child.id().unwrap().cast_signed());
        kill(pid, Signal::SIGINT).unwrap();
        self.finish().await
    }

    /// Closes stdin, and waits for the exit.
    pub async fn finish(mut self) -> CommandOutput {
        let status = timeout(TEST_TIMEOUT, self.child.wait()).await;
        let (stdout, stderr) = (self.stdout(), text_of(&self.stderr));
        let status = status.unwrap_or_else(|_| panic!("it did not end:\n{stdout}{stderr}"));
        CommandOutput { status: status.unwrap().code().unwrap(), stdout, stderr }
    }
}

impl CommandOutput {
    #[track_caller]
    pub fn exits_with(self, status: i32, on_stderr: &str) -> Self {
        let as_expected = self.status == status && self.stderr.contains(on_stderr);
        assert!(as_expected, "expected {status} and `{on_stderr}`: {self:#?}");
        self
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        self.exits_with(status, "")
    }

    /// Asserts that one line of stdout or stderr holds all the `words`.
    #[track_caller]
    pub fn has_line(self, words: &[&str]) -> Self {
        let all = format!("{}{}", self.stdout, self.stderr);
        assert!(lines_with(&all, words) > 0, "no {words:?} in\n{all}");
        self
    }

    pub fn json_lines(&self) -> Vec<Value> {
        let lines = self.stdout.lines();
        lines.map(|line| line.parse().unwrap()).collect()
    }

    /// One text field of every line of JSON.
    pub fn column(&self, field: &str) -> Vec<String> {
        let text = |line: &Value| line[field].as_str().unwrap().to_owned();
        self.json_lines().iter().map(text).collect()
    }
}

fn text_of(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned()
}
