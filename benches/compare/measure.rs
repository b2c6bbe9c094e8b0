//! Rounds, medians, and what the kernel has counted for a process.

use std::time::Duration;

use crate::rig::Rig;
use crate::support::process::Process;

#[derive(Clone, Copy)]
pub struct Figures {
    pub per_second: f64,
    /// Zero where no process of its own was measured.
    pub cpu_micros: f64,
    pub peak_mib: f64,
}

impl Figures {
    pub const COLUMNS: [&str; 4] = ["Case", "Per second", "CPU µs each", "Peak MiB"];

    pub fn print(&self, case: &str) {
        let Self {
            per_second,
            cpu_micros,
            peak_mib,
        } = self;
        println!("| {case} | {per_second:.0} | {cpu_micros:.1} | {peak_mib:.1} |");
    }
}

pub fn cpu_seconds(process: &Process) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", process.pid())).unwrap();
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
    let ticks = fields
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<f64>().unwrap());
    ticks.sum::<f64>() / 100.0
}

/// The most that was ever resident, the program's own code included.
pub fn peak_mib(process: &Process) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let kib = status
        .split_once("VmHWM:")
        .unwrap()
        .1
        .split_whitespace()
        .next();
    kib.unwrap().parse::<f64>().unwrap() / 1024.0
}

pub fn quantile(values: &mut [f64], share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

/// Warms up with ever larger rounds until one is of the wanted length, and takes the median of
/// those that follow. `round` performs so many and says how long that took.
pub async fn rounds(
    rig: &Rig<'_>,
    process: Option<&Process>,
    warm_up: Duration,
    mut round: impl AsyncFnMut(usize) -> Duration,
) -> Figures {
    let wanted = rig.arguments.seconds;
    let (mut count, mut took, mut warmed) = (64, Duration::ZERO, Duration::ZERO);
    while took.as_secs_f64() < wanted / 4.0 || warmed < warm_up {
        took = round(count).await;
        warmed += took;
        count = (count as f64 * (wanted / took.as_secs_f64()).clamp(0.5, 8.0)) as usize + 1;
    }
    let cpu = || process.map_or(0.0, cpu_seconds);
    let (cpu_before, mut rates) = (cpu(), Vec::new());
    for _ in 0..rig.arguments.rounds {
        rates.push(count as f64 / round(count).await.as_secs_f64());
    }
    Figures {
        cpu_micros: (cpu() - cpu_before) * 1e6 / (count * rates.len()) as f64,
        per_second: quantile(&mut rates, 0.5),
        peak_mib: process.map_or(0.0, peak_mib),
    }
}
