//! A running command whose input a test writes and whose output it reads as it comes.

use std::fs;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::support::{PATIENCE, eventually};

/// Killed when dropped.
pub struct Tool {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

#[derive(Debug)]
pub struct Ended {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Tool {
    pub fn start(command: std::process::Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let child = Command::from(command)
            .env_remove("CLICOLOR_FORCE")
            .stdin(Stdio::piped())
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap())
            .kill_on_drop(true)
            .spawn();
        Self {
            child: child.unwrap(),
            stdout,
            stderr,
        }
    }

    pub async fn write(&mut self, input: impl AsRef<[u8]>) {
        let stdin = self.child.stdin.as_mut().unwrap();
        stdin.write_all(input.as_ref()).await.unwrap();
    }

    pub fn stdout(&self) -> String {
        text_of(&self.stdout)
    }

    /// Waits for `words` on either stream.
    pub async fn says(&mut self, words: &str) {
        eventually(words, PATIENCE, async || {
            let has_ended = self.child.try_wait().unwrap().is_some();
            let said = self.stdout() + &text_of(&self.stderr);
            assert!(said.contains(words) || !has_ended, "no `{words}` in {said}");
            said.contains(words).then_some(()).ok_or(said)
        })
        .await;
    }

    pub async fn interrupt(self) -> Ended {
        let pid = Pid::from_raw(self.child.id().unwrap().cast_signed());
        kill(pid, Signal::SIGINT).unwrap();
        self.end().await
    }

    /// Closes stdin, and waits for the exit.
    pub async fn end(mut self) -> Ended {
        let status = timeout(PATIENCE, self.child.wait()).await;
        let (stdout, stderr) = (self.stdout(), text_of(&self.stderr));
        let status = status.unwrap_or_else(|_| panic!("it did not end:\n{stdout}{stderr}"));
        Ended {
            status: status.unwrap().code().unwrap(),
            stdout,
            stderr,
        }
    }
}

impl Ended {
    #[track_caller]
    pub fn with(self, status: i32, on_stderr: &str) -> Self {
        let as_expected = self.status == status && self.stderr.contains(on_stderr);
        assert!(
            as_expected,
            "expected {status} and `{on_stderr}`: {self:#?}"
        );
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.with(0, "")
    }

    pub fn json(&self) -> Vec<Value> {
        let lines = self.stdout.lines();
        lines.map(|line| line.parse().unwrap()).collect()
    }

    /// One text field of every line.
    pub fn column(&self, field: &str) -> Vec<String> {
        let text = |line: &Value| line[field].as_str().unwrap().to_owned();
        self.json().iter().map(text).collect()
    }
}

fn text_of(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned()
}
