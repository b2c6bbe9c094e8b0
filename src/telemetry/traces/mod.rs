//! OpenTelemetry traces over OTLP. Nothing outside this folder depends on the OpenTelemetry crates.

mod export;
mod span;

pub use opentelemetry::trace::SpanKind;

pub use self::export::{flush, init};
pub use self::span::{Parent, Span};
