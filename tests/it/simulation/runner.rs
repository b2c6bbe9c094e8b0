//! Runs each seed on a runtime of its own, and many seeds on all cores.

use std::cell::Cell;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, panic, thread};

use parking_lot::Mutex;
use relay_bridge::internals::util::clock;
use tracing::subscriber::DefaultGuard;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::Writer;

use super::schedule;
use super::testbed::Outcome;

/// A broken bridge fails most seeds, and a few are enough to go on.
const MOST_FAILURES: usize = 10;

thread_local! {
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `test` on this thread, with a paused clock and with `fastrand` seeded.
pub fn simulate<T>(seed: u64, test: impl Future<Output = T>) -> T {
    // The bridge recovers from a panic in one of its tasks, so the checker would not see it.
    static NOTE_PANICS: Once = Once::new();
    NOTE_PANICS.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            HAS_PANICKED.set(true);
            report(info);
        }));
    });
    HAS_PANICKED.set(false);
    fastrand::seed(seed);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let output = runtime.block_on(async {
        let _clock = clock::follow_tokio("2027-01-01T00:00:00Z".parse().unwrap());
        test.await
    });
    assert!(!HAS_PANICKED.get(), "a task has panicked");
    output
}

pub fn run_seed(seed: u64) -> Outcome {
    simulate(seed, schedule::run(seed))
}

/// Runs the seeds below `count`, and adds their outcomes up.
pub fn run_seeds(count: u64) -> Outcome {
    let next_seed = AtomicU64::new(0);
    let (totals, failed) = (Mutex::new(Outcome::default()), Mutex::new(Vec::new()));
    let work = || {
        while failed.lock().len() < MOST_FAILURES {
            let seed = next_seed.fetch_add(1, Ordering::Relaxed);
            if seed >= count {
                return;
            }
            match panic::catch_unwind(|| run_seed(seed)) {
                Ok(outcome) => *totals.lock() += outcome,
                Err(_) => {
                    println!("seed {seed} has failed");
                    failed.lock().push(seed);
                }
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let failed = failed.into_inner();
    assert!(failed.is_empty(), "seeds {failed:?} have failed. Replay one with SIMULATION_SEED.");
    totals.into_inner()
}

/// Prints this thread's log with the simulated time, until the guard is dropped.
pub fn log_to_stdout() -> DefaultGuard {
    let time: fn(&mut Writer<'_>) -> fmt::Result = |out| write!(out, "{:.3}", clock::now());
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "info".into());
    let subscriber = tracing_subscriber::fmt().with_env_filter(filter);
    let subscriber = subscriber.with_timer(time).with_ansi(false);
    tracing::subscriber::set_default(subscriber.with_test_writer().finish())
}
