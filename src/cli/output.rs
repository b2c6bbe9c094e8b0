//! Results on stdout. Unlike `println!`, a closed pipe ends the command quietly.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

use super::{Failure, Outcome};

/// Styles from `anstyle` are dropped unless stdout is a terminal.
pub fn line(text: impl Display) -> Outcome {
    written(anstream::stdout().write_all(format!("{text}\n").as_bytes()))
}

/// Exactly these bytes.
pub fn bytes(bytes: &[u8]) -> Outcome {
    let mut stdout = io::stdout().lock();
    written(stdout.write_all(bytes).and_then(|()| stdout.flush()))
}

/// One JSON value on one line.
pub fn json(value: &impl Serialize) -> Outcome {
    bytes((serde_json::to_string(value)? + "\n").as_bytes())
}

fn written(result: io::Result<()>) -> Outcome {
    result.map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::OutputClosed,
        _ => Failure::Running(format!("cannot write to stdout: {error}")),
    })
}
