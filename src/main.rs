use std::process::ExitCode;
use std::time::Duration;

use relay_bridge::{cli, telemetry};

/// glibc's allocator took a fifth of the time spent on an event.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// What these have brought goes to the broker before more are read, so that the two work at once.
const SOCKETS_PER_TURN: usize = 16;

/// Gives stderr's reader this long for the last lines, also when `main` ends in a panic.
struct FlushStderr(Duration);

impl Drop for FlushStderr {
    fn drop(&mut self) {
        telemetry::stderr::flush(self.0);
    }
}

fn main() -> ExitCode {
    let command = cli::parse();
    // A server must exit when it is told to. Any other command may be waiting for a pager.
    let _flush = FlushStderr(match command {
        cli::Command::Run(_) | cli::Command::Sim(_) => Duration::from_millis(500),
        _ => Duration::MAX,
    });
    relay_bridge::util::tls::choose_provider();
    // Each agent holds sockets. Where the limit cannot be raised, the old one may still do.
    rlimit::increase_nofile_limit(u64::MAX).ok();

    let outcome = run(command);
    telemetry::traces::flush();
    outcome.map_or_else(cli::Failure::report, |()| ExitCode::SUCCESS)
}

fn run(command: cli::Command) -> cli::Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_io_events_per_tick(SOCKETS_PER_TURN)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(command.run());
    // A thread that is stuck in DNS, stdin or a broker's library must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
