//! How a command ends, and the exit status that says so.

use std::io::Write;
use std::process::ExitCode;

use anstream::AutoStream;
use anstyle::AnsiColor;

use crate::admin::stderr;
use crate::config::ConfigError;

pub type Outcome = Result<(), Failure>;

#[derive(Debug)]
pub enum Failure {
    /// Wrong usage or configuration: status 2.
    Usage(String),
    /// Something failed while running: status 1.
    Running(String),
    /// The command's own output has said what failed: status 1.
    Reported,
    /// Whoever read stdout has seen enough, as `head` does: status 0.
    OutputClosed,
}

impl Failure {
    pub fn report(self) -> ExitCode {
        let (status, message) = match self {
            Self::Usage(message) => (2, Some(message)),
            Self::Running(message) => (1, Some(message)),
            Self::Reported => (1, None),
            Self::OutputClosed => (0, None),
        };
        if let Some(message) = message {
            let red = AnsiColor::Red.on_default().bold();
            let mut line = AutoStream::new(Vec::new(), AutoStream::choice(&std::io::stderr()));
            writeln!(line, "{red}error:{red:#} {message}").ok();
            stderr::write_last(&line.into_inner());
        }
        status.into()
    }
}

/// Lets `?` take any error.
impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        match error.into() {
            error if error.is::<ConfigError>() => Self::Usage(format!("{error:#}")),
            error => Self::Running(format!("{error:#}")),
        }
    }
}
