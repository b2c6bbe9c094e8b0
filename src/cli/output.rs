//! Writes to stdout and stderr. Unlike with `println!`, a closed pipe ends the command quietly.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

use super::{CliError, CliResult};

/// A line on stdout. Its styles are dropped unless stdout is a terminal.
pub fn line(text: impl Display) -> CliResult {
    to_outcome(anstream::stdout().write_all(format!("{text}\n").as_bytes()))
}

/// Exactly these bytes, on stdout.
pub fn bytes(bytes: &[u8]) -> CliResult {
    let mut stdout = io::stdout().lock();
    to_outcome(stdout.write_all(bytes).and_then(|()| stdout.flush()))
}

/// One JSON value on one line.
pub fn json(value: &impl Serialize) -> CliResult {
    bytes((serde_json::to_string(value)? + "\n").as_bytes())
}

/// A line on stderr, so that it stays out of a pipe or file that takes the results.
pub fn notice(text: impl Display) {
    (anstream::stderr().write_all(format!("{text}\n").as_bytes())).ok();
}

fn to_outcome(result: io::Result<()>) -> CliResult {
    result.map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => CliError::OutputClosed,
        _ => CliError::Running(format!("cannot write to stdout: {error}")),
    })
}
