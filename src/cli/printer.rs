//! Output for commands that hold a connection: a slow reader must not stop its heartbeats.

use std::fmt::Display;
use std::io::Write;

use tokio::sync::mpsc;

use super::{Failure, Outcome, output};

const LINES_AHEAD: usize = 16;

pub struct Printer(mpsc::Sender<String>);

impl Printer {
    /// Runs `work`, and returns once all that it printed is written. Lines of `json` go untouched.
    pub async fn run(json: bool, work: impl AsyncFnOnce(&Self) -> Outcome) -> Outcome {
        let (sender, mut lines) = mpsc::channel::<String>(LINES_AHEAD);
        let writer = tokio::task::spawn_blocking(move || {
            std::iter::from_fn(|| lines.blocking_recv()).try_for_each(|line| match json {
                true => output::bytes((line + "\n").as_bytes()),
                false => output::line(line),
            })
        });
        let printer = Self(sender);
        let outcome = tokio::select! {
            outcome = work(&printer) => outcome,
            () = printer.0.closed() => Ok(()),
        };
        drop(printer);
        writer.await?.and(outcome)
    }

    pub async fn line(&self, line: String) -> Outcome {
        self.0.send(line).await.map_err(|_| Failure::OutputClosed)
    }
}

/// A remark on stderr, which is no part of the result.
pub fn remark(text: impl Display) {
    (anstream::stderr().write_all(format!("{text}\n").as_bytes())).ok();
}
