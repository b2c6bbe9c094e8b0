//! Sets up logging: one line per entry, on stderr, and nothing from libraries.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt::{self, Write};
use std::io::{IsTerminal, stderr};

use schemars::JsonSchema;
use serde::Deserialize;
use tracing::Level;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{EnvFilter, Layer};

use super::stderr::Stderr;

/// `Auto` is text on a terminal, else JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Auto,
    Text,
    Json,
}

/// Starts logging at `level`, which `RUST_LOG` overrides. Only the first call counts.
pub fn init(format: LogFormat, level: Level) {
    let terminal = stderr().is_terminal();
    let lines = tracing_subscriber::fmt::layer().with_writer(|| Stderr).log_internal_errors(false);
    let lines = if format == LogFormat::Json || (format == LogFormat::Auto && !terminal) {
        lines.json().flatten_event(true).with_span_list(false).boxed()
    } else {
        let fields = debug_fn(|line, field, value| match (field.name(), format!("{value:?}")) {
            ("message", text) => write!(line, "{}", OneLine(&text)),
            (name, text) => write!(line, "{name}={}", OneLine(&text)),
        });
        let colour = anstream::AutoStream::choice(&stderr()) != anstream::ColorChoice::Never;
        lines.with_ansi(colour).with_target(false).fmt_fields(fields.delimited(" ")).boxed()
    };
    let wanted = std::env::var("RUST_LOG").unwrap_or_default();
    // Libraries log frames, headers and URLs, so no setting lets them through. For the same
    // reason nothing forwards the `log` crate's records.
    let ours = filter_fn(|line| line.target().split("::").next() == Some(env!("CARGO_CRATE_NAME")));
    let subscriber = tracing_subscriber::registry()
        .with(lines)
        .with(EnvFilter::builder().parse_lossy(format!("{level},{}", wanted.trim())))
        .with(ours);
    tracing::subscriber::set_global_default(subscriber).ok();
    // The default hook would block if nobody reads stderr.
    std::panic::set_hook(Box::new(|panic| {
        let backtrace = Some(Backtrace::capture())
            .filter(|backtrace| backtrace.status() == BacktraceStatus::Captured);
        tracing::error!(backtrace = backtrace.map(display), "{panic}");
    }));
}

/// Displays untrusted text safely: characters that could start a line or control a terminal are
/// escaped.
pub struct OneLine<'a>(pub &'a str);

impl fmt::Display for OneLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            let separates_or_reorders =
                matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            match c.is_control() || separates_or_reorders {
                true => write!(f, "{}", c.escape_default()),
                false => f.write_char(c),
            }
        })
    }
}
