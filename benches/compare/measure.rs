//! Rounds, medians, and what the kernel has counted for a process.

use std::time::Duration;

use crate::harness::Harness;
use crate::support::process::Process;

#[derive(Clone, Copy)]
pub struct Measurement {
    pub per_second: f64,
    /// Zero where no process of its own was measured.
    pub cpu_micros: f64,
    pub peak_mib: f64,
    pub code_mib: f64,
}

impl Measurement {
    pub const COLUMNS: [&str; 5] = ["Case", "Per second", "CPU µs each", "Peak MiB", "Code MiB"];

    pub fn print(&self, case: &str) {
        let Self { per_second, cpu_micros, peak_mib, code_mib } = self;
        println!("| {case} | {per_second:.0} | {cpu_micros:.1} | {peak_mib:.1} | {code_mib:.1} |");
    }
}

pub fn cpu_seconds(process: &Process) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", process.pid())).unwrap();
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
    let ticks = fields.skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap());
    ticks.sum::<f64>() / 100.0
}

/// The most that was ever resident, the program's own code included.
pub fn peak_mib(process: &Process) -> f64 {
    status_mib(process, "VmHWM:")
}

/// The resident part of the program and its libraries, which the kernel can drop and read again.
pub fn code_mib(process: &Process) -> f64 {
    status_mib(process, "RssFile:")
}

fn status_mib(process: &Process, label: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let kib = status.split_once(label).unwrap().1.split_whitespace().next();
    kib.unwrap().parse::<f64>().unwrap() / 1024.0
}

pub fn quantile(values: &mut [f64], share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

/// One case's rounds. A `round` argument performs the given number of events, and returns the time.
#[derive(Default)]
pub struct Rounds {
    count: usize,
    rates: Vec<f64>,
    cpu_seconds: f64,
}

impl Rounds {
    /// Runs ever larger rounds, for at least `least` and until one is of the wanted length.
    pub async fn warmed_up(
        harness: &Harness<'_>,
        least: Duration,
        mut round: impl AsyncFnMut(usize) -> Duration,
    ) -> Self {
        let wanted = harness.arguments.seconds;
        let (mut count, mut took, mut warmed) = (64, Duration::ZERO, Duration::ZERO);
        while took.as_secs_f64() < wanted / 4.0 || warmed < least {
            took = round(count).await;
            warmed += took;
            count = (count as f64 * (wanted / took.as_secs_f64()).clamp(0.5, 8.0)) as usize + 1;
        }
        Self { count, ..Self::default() }
    }

    pub async fn add(
        &mut self,
        process: Option<&Process>,
        round: impl AsyncFnOnce(usize) -> Duration,
    ) {
        let cpu = || process.map_or(0.0, cpu_seconds);
        let (before, took) = (cpu(), round(self.count).await);
        self.cpu_seconds += cpu() - before;
        self.rates.push(self.count as f64 / took.as_secs_f64());
    }

    pub fn measurement(mut self, process: Option<&Process>) -> Measurement {
        Measurement {
            cpu_micros: self.cpu_seconds * 1e6 / (self.count * self.rates.len()) as f64,
            per_second: quantile(&mut self.rates, 0.5),
            peak_mib: process.map_or(0.0, peak_mib),
            code_mib: process.map_or(0.0, code_mib),
        }
    }
}

/// Measures one case by itself, without interleaving its rounds with another's.
pub async fn rounds(
    harness: &Harness<'_>,
    process: &Process,
    mut round: impl AsyncFnMut(usize) -> Duration,
) -> Measurement {
    let mut rounds = Rounds::warmed_up(harness, Duration::ZERO, &mut round).await;
    for _ in 0..harness.arguments.rounds {
        rounds.add(Some(process), &mut round).await;
    }
    rounds.measurement(Some(process))
}
