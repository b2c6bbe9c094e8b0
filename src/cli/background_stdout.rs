//! Writes stdout on another thread, so that a slow reader cannot stall a broker's heartbeats.

use tokio::sync::mpsc;

use super::{CliError, CliResult, output};

const BUFFERED_LINES: usize = 16;

pub struct Printer(mpsc::Sender<String>);

impl Printer {
    /// Runs `work`, and returns once all its lines are written. Stops `work` if stdout is closed.
    /// With `json`, lines are written byte for byte.
    pub async fn run(json: bool, work: impl AsyncFnOnce(&Self) -> CliResult) -> CliResult {
        let (sender, mut lines) = mpsc::channel::<String>(BUFFERED_LINES);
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

    pub async fn line(&self, line: String) -> CliResult {
        self.0.send(line).await.map_err(|_| CliError::OutputClosed)
    }
}
