//! Spans, and the `traceparent` header that links them across processes.

use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry::trace::{
    Span as _, SpanContext, SpanId, SpanKind, Status, TraceContextExt, TraceFlags, TraceId,
    TraceState, Tracer,
};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::propagation::TraceContextPropagator;

use super::export;

/// What a span continues. A malformed one counts as `None`.
#[derive(Clone, Copy, Debug)]
pub enum Parent<'a> {
    None,
    /// Relay's `trace_id`: 32 hex digits.
    TraceId(&'a str),
    /// A W3C `traceparent` header.
    Traceparent(&'a str),
}

impl Parent<'_> {
    /// The span id is invalid where only the trace is known.
    fn context(self) -> Option<SpanContext> {
        let context = match self {
            Self::TraceId(id) if id.len() == 32 && id.bytes().all(|b| b.is_ascii_hexdigit()) => {
                // Sampled, or a bot that follows its parent's choice would record nothing.
                let (trace, flags) = (TraceId::from_hex(id).ok()?, TraceFlags::SAMPLED);
                SpanContext::new(trace, SpanId::INVALID, flags, true, TraceState::NONE)
            }
            Self::Traceparent(header) => TraceContextPropagator::new()
                .extract_with_context(&Context::new(), &TraceparentHeader(header))
                .span()
                .span_context()
                .clone(),
            _ => return None,
        };
        (context.trace_id() != TraceId::INVALID).then_some(context)
    }
}

struct TraceparentHeader<'a>(&'a str);

impl Extractor for TraceparentHeader<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        (key == "traceparent").then_some(self.0)
    }

    fn keys(&self) -> Vec<&str> {
        vec!["traceparent"]
    }
}

/// An attribute's value.
#[derive(Clone, Copy, Debug)]
pub enum AttributeValue<'a> {
    Text(&'a str),
    Number(i64),
}

impl<'a, T: AsRef<str> + ?Sized> From<&'a T> for AttributeValue<'a> {
    fn from(text: &'a T) -> Self {
        Self::Text(text.as_ref())
    }
}

impl From<i64> for AttributeValue<'_> {
    fn from(number: i64) -> Self {
        Self::Number(number)
    }
}

/// Ends when dropped. With tracing off it records nothing, and only hands its parent on.
pub struct Span {
    context: Option<SpanContext>,
    recording: Option<Box<opentelemetry_sdk::trace::Span>>,
}

impl Span {
    /// The name is `name_parts` with spaces between: `["send", "relay.events"]`.
    pub fn start(kind: SpanKind, name_parts: &[&str], parent: Parent) -> Self {
        let parent = parent.context();
        let Some(tracer) = export::tracer() else {
            return Self { context: parent, recording: None };
        };
        let builder = tracer.span_builder(name_parts.join(" ")).with_kind(kind);
        let start = |context: Context| builder.start_with_context(tracer, &context);
        let span = match parent {
            Some(span) if span.is_valid() => start(Context::new().with_remote_span_context(span)),
            Some(trace) => export::with_trace_id(trace.trace_id(), || start(Context::new())),
            None => start(Context::new()),
        };
        Self {
            context: Some(span.span_context().clone()),
            recording: span.is_recording().then(|| Box::new(span)),
        }
    }

    pub fn set<'a>(&mut self, key: &'static str, value: impl Into<AttributeValue<'a>>) {
        if let Some(span) = &mut self.recording {
            span.set_attribute(match value.into() {
                AttributeValue::Text(text) => KeyValue::new(key, text.to_owned()),
                AttributeValue::Number(number) => KeyValue::new(key, number),
            });
        }
    }

    /// `error_type` is a short code, never a message.
    pub fn fail(&mut self, error_type: &str) {
        self.set("error.type", error_type);
        if let Some(span) = &mut self.recording {
            span.set_status(Status::error(""));
        }
    }

    /// The header that makes the next span a child of this one. This runs for every event, and the
    /// SDK's propagator would allocate a context and a `tracestate` header each time.
    pub fn traceparent(&self) -> Option<String> {
        let context = self.context.as_ref()?;
        let (trace, flags) = (context.trace_id(), context.trace_flags());
        let span = match context.span_id() {
            // The header needs a span; one made from the trace is the same on every replay.
            SpanId::INVALID => SpanId::from(u128::from_be_bytes(trace.to_bytes()) as u64 | 1),
            span => span,
        };
        Some(format!("00-{trace}-{span}-{flags:02x}"))
    }
}
