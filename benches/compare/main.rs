//! The bridge, its peers and the bare clients, side by side on real brokers.
//! `docs/performance.md` has the method and the current figures.

#![allow(clippy::unwrap_used, reason = "a panic is how a benchmark fails")]

mod backlog;
mod baselines;
mod chart;
mod cli_tools;
mod commands;
mod event_fixtures;
mod external;
mod footprint;
mod harness;
mod inbound_throughput;
mod load;
mod measure;
mod other_cases;
#[allow(dead_code, unused_imports, unused_macros, reason = "the tests use the rest")]
#[path = "../../tests/it/support/mod.rs"]
mod support;
mod transport;
mod webhook_latency;

use clap::{Parser, ValueEnum};
use tokio::runtime::Runtime;

use crate::baselines::Headers;
use crate::harness::Harness;
use crate::support::Kind;

/// The bridge's allocator, so that the baselines run with it too.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
pub struct Arguments {
    #[arg(default_values = ["intake", "delay", "commands", "footprint"])]
    sections: Vec<Section>,
    #[arg(long, value_delimiter = ',', default_values = ["kafka", "nats", "rabbitmq"])]
    brokers: Vec<String>,
    /// Measured rounds per case, after those that warm up
    #[arg(long, default_value_t = 9)]
    rounds: usize,
    /// About how long a round lasts
    #[arg(long, default_value_t = 0.6)]
    seconds: f64,
    /// How many commands wait in `backlog`; a sixtieth as many of the large ones
    #[arg(long, default_value_t = 300_000)]
    waiting: usize,
    /// Only the cases whose names hold this; may be repeated
    #[arg(long)]
    only: Vec<String>,
    /// Use this running broker, of the one kind in `--brokers`, instead of starting one
    #[arg(long)]
    url: Option<String>,
    /// Cargo passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Section {
    /// Events per second, CPU per event and peak memory, by transport
    Intake,
    /// The delay added at 100 events a second
    Delay,
    /// Commands per second when Relay answers in 50 ms
    Commands,
    /// Reading ahead, replies, memory, a restart and a cancel, while many commands wait
    Backlog,
    /// Start-up, a thousand agents, and a takeover's read-back
    Footprint,
    /// Other event sizes, tracing, a standby, and a distant or secured broker
    #[value(name = "wide")]
    OtherCases,
    /// The command-line tools, at 100,000 messages
    Tools,
    /// Peak memory after ten minutes at full load
    Endurance,
    /// Not a measurement: the process that `intake` starts as a baseline
    #[value(hide = true)]
    BareHandler,
    #[value(hide = true)]
    BareHandlerWithHeaders,
}

fn main() {
    relay_bridge::internals::util::tls::choose_provider();
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let arguments = Arguments::parse();
    match arguments.sections[..] {
        [Section::BareHandler] => baselines::serve(Headers::None),
        [Section::BareHandlerWithHeaders] => baselines::serve(Headers::AsTheBridge),
        _ => Runtime::new().unwrap().block_on(run(&arguments)),
    }
}

async fn run(arguments: &Arguments) {
    let mut chart_rows = Vec::new();
    for name in &arguments.brokers {
        let kind = match name.as_str() {
            "kafka" => Kind::Kafka,
            "nats" => Kind::Nats,
            "rabbitmq" => Kind::RabbitMq,
            "sqlite" => Kind::Sqlite,
            _ => panic!("--brokers takes kafka, nats, rabbitmq and sqlite"),
        };
        let harness = Harness::start(kind, arguments).await;
        for section in &arguments.sections {
            match section {
                Section::Intake => {
                    chart_rows.push((kind, inbound_throughput::compare(&harness).await))
                }
                Section::Delay => webhook_latency::compare(&harness).await,
                Section::Commands => commands::measure(&harness).await,
                Section::Backlog => backlog::measure(&harness).await,
                Section::Footprint => footprint::measure(&harness).await,
                Section::OtherCases => other_cases::measure(&harness).await,
                Section::Tools => cli_tools::measure(&harness).await,
                Section::Endurance => footprint::measure_endurance(&harness).await,
                Section::BareHandler | Section::BareHandlerWithHeaders => {}
            }
        }
    }
    if !chart_rows.is_empty() {
        let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/performance.svg");
        std::fs::write(path, chart::draw(&chart_rows)).unwrap();
        println!("\nThe chart is in {path}");
    }
}
