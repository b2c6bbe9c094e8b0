//! A child process that cannot outlive its test.

use std::{
    fs::File,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, ChildStdin, Command, ExitStatus, Stdio},
};

use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};

/// Execs the program, and leaves a watchdog that kills its process group when stdin closes. That
/// happens however the test process ends, also where no destructor runs.
const WATCHDOG_SCRIPT: &str =
    r#"exec 3<&0 </dev/null; (read _ <&3; kill -KILL 0) & exec "$@" 3<&-"#;

/// Dropping it kills the process and all that it started.
pub struct Process {
    child: Child,
    log: PathBuf,
    _watchdog_stdin: Option<ChildStdin>,
}

impl Process {
    /// Starts `command` with its arguments, environment and folder, and appends output to `log`.
    pub fn spawn(command: &Command, log: &Path) -> Self {
        let output = File::options().create(true).append(true).open(log).unwrap();
        let mut shell = Command::new("sh");
        shell
            .args(["-c", WATCHDOG_SCRIPT, "sh"])
            .arg(command.get_program())
            .args(command.get_args());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => shell.env(name, value),
                None => shell.env_remove(name),
            };
        }
        let mut child = shell
            .current_dir(command.get_current_dir().unwrap_or(Path::new(".")))
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(output.try_clone().unwrap())
            .stderr(output)
            .spawn()
            .unwrap();
        Self { _watchdog_stdin: child.stdin.take(), child, log: log.into() }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    pub fn peak_memory_mib(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let (_, peak) = status.split_once("VmHWM:").unwrap();
        let kib: usize = peak.split_whitespace().next().unwrap().parse().unwrap();
        kib / 1024
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).expect("the process has ended");
    }

    /// `kill -9`, for the process alone.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Shows the end of the log among a failing test's output.
    pub fn print_log_on_panic(&self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let end = lines[lines.len().saturating_sub(30)..].join("\n");
            eprintln!("--- end of {} ---\n{end}", self.log.display());
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // The watchdog keeps the process group alive, so its id cannot have been reused.
        let _ = killpg(self.pid(), Signal::SIGKILL);
        let _ = self.child.wait();
    }
}
