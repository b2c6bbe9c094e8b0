//! The command line: one file or folder per command, and the helpers that they share.

mod agent_selection;
mod arguments;
mod backfill;
mod background_stdout;
mod check;
mod command_message;
mod commands;
mod config;
mod connect;
mod dead_letters;
mod demo;
mod error;
mod event_text;
mod flags;
mod format;
mod input;
mod output;
mod result_view;
mod run;
mod send;
mod service;
mod signals;
mod since;
mod status;
mod style;
mod tail;
mod values;
mod webhook;

use std::process::ExitCode;
use std::time::Duration;

pub use self::arguments::CliCommand;
use self::arguments::parse;
use self::error::{CliError, CliResult};
use self::flags::ConfigFlags;
use crate::telemetry;
use crate::util::tls;

/// Events from this many sockets go to the broker before more are read, so that both work at once.
const SOCKETS_PER_TURN: usize = 16;

/// Gives stderr's reader this long for the last lines, also when `main` ends in a panic.
struct FlushStderr(Duration);

impl Drop for FlushStderr {
    fn drop(&mut self) {
        telemetry::stderr::flush(self.0);
    }
}

pub fn main() -> ExitCode {
    let command = parse();
    // A server must exit when it is told to. Any other command may be waiting for a pager.
    let _flush = FlushStderr(match command {
        CliCommand::Run(_) | CliCommand::Sim(_) => Duration::from_millis(500),
        _ => Duration::MAX,
    });
    tls::choose_provider();
    // Each agent holds sockets. Where the limit cannot be raised, the old one may still do.
    rlimit::increase_nofile_limit(u64::MAX).ok();

    let outcome = run(command);
    telemetry::traces::flush();
    outcome.map_or_else(CliError::report, |()| ExitCode::SUCCESS)
}

fn run(command: CliCommand) -> CliResult {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_io_events_per_tick(SOCKETS_PER_TURN)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(command.run());
    // A thread that is stuck in DNS, stdin or a broker's library must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
