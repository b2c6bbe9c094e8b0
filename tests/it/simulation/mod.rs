//! The real engine on the in-memory broker and an in-process Relay, under a paused clock. A seed
//! draws the faults, and the fault suite's checker judges. `docs/testing.md` has the commands.

mod fairness;
mod fault;
mod replica;
mod runner;
mod schedule;
mod scripted;
mod testbed;

use self::runner::{run_seed, run_seeds};

/// Any twelve seeds in a row have each flavor of broker with each transport.
const DEFAULT_SEEDS: u64 = 300;

#[test]
fn no_schedule_loses_doubles_or_reorders() {
    if let Some(seed) = number("SIMULATION_SEED") {
        let _logging = runner::log_to_stdout();
        return println!("seed {seed}: {}", run_seed(seed).verdict);
    }
    let count = number("SIMULATION_SEEDS").unwrap_or(DEFAULT_SEEDS);
    let totals = run_seeds(count);
    println!("{count} seeds: {totals}");

    // Faults that never met any work would prove nothing.
    let at_least = count as usize / 10;
    for (what, found) in [
        ("takeovers", totals.takeovers),
        ("leaders lost with commands parked", totals.losses_with_parked),
        ("cancelled commands", totals.verdict.cancels.cancelled),
        ("writes in doubt", totals.writes_in_doubt),
        ("late writes", totals.late_writes),
        ("repeated events", totals.repeated_events),
        ("repeated sends", totals.repeated_sends),
        ("backfilled messages", totals.verdict.backfilled),
    ] {
        assert!(found >= at_least, "only {found} {what}");
    }
}

#[test]
fn a_seed_replays_the_same() {
    let difference = |seed| {
        let (first, second) = (run_seed(seed).timeline, run_seed(seed).timeline);
        let found = first.iter().zip(&second).find(|(one, other)| one != other);
        (first != second).then(|| format!("seed {seed}: {found:?}"))
    };
    let seeds = 0..number("SIMULATION_SEEDS").unwrap_or(24);
    let differences = Vec::from_iter(seeds.filter_map(difference));
    assert!(differences.is_empty(), "{differences:#?}");
}

fn number(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?.parse();
    Some(value.unwrap_or_else(|_| panic!("{name} is not a number")))
}
