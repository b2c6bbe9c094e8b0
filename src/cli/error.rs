//! The ways in which a command fails, and the exit status of each.

use std::io::Write;
use std::process::ExitCode;

use anstream::AutoStream;

use super::style::RED;
use crate::broker::BrokerError;
use crate::config::ConfigError;
use crate::telemetry::stderr;

pub type CliResult = Result<(), CliError>;

#[derive(Debug)]
pub enum CliError {
    /// Wrong usage or configuration: status 2.
    Usage(String),
    /// Something failed while running: status 1.
    Running(String),
    /// The command's own output has said what failed: status 1.
    Reported,
    /// The reader of stdout has closed it, as `head` does: status 0.
    OutputClosed,
}

impl CliError {
    /// Prints the message on stderr, and returns the exit status.
    pub fn report(self) -> ExitCode {
        let (status, message) = match self {
            Self::Usage(message) => (2, Some(message)),
            Self::Running(message) => (1, Some(message)),
            Self::Reported => (1, None),
            Self::OutputClosed => (0, None),
        };
        if let Some(message) = message {
            let red = RED.bold();
            let mut line = AutoStream::new(Vec::new(), AutoStream::choice(&std::io::stderr()));
            writeln!(line, "{red}error:{red:#} {message}").ok();
            stderr::write_last(&line.into_inner());
        }
        status.into()
    }
}

/// Lets `?` take any error. A broker's error is shown with its fix.
impl<E: Into<anyhow::Error>> From<E> for CliError {
    fn from(error: E) -> Self {
        let error = error.into();
        match error.downcast_ref::<BrokerError>() {
            Some(error) => Self::Running(error.problem().to_string()),
            None if error.is::<ConfigError>() => Self::Usage(format!("{error:#}")),
            None => Self::Running(format!("{error:#}")),
        }
    }
}
