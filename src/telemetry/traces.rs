//! OpenTelemetry traces over OTLP. Nothing outside this file names an OpenTelemetry type.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opentelemetry::trace::{
    Span as _, SpanContext, SpanId, SpanKind, Status, TraceContextExt, TraceFlags, TraceId,
    TraceState, Tracer, TracerProvider,
};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{
    IdGenerator, RandomIdGenerator, SdkTracer, SdkTracerProvider, SpanData, SpanExporter,
};
use tracing::{info, warn};

use crate::util::problem::Problem;

const NAME: &str = env!("CARGO_PKG_NAME");
const FLUSH_TIME: Duration = Duration::from_millis(900);

static TRACING: OnceLock<(SdkTracerProvider, SdkTracer)> = OnceLock::new();

/// Starts exporting if the `OTEL_*` variables ask for it.
pub fn init() -> Result<(), Problem> {
    if !wanted()? {
        return Ok(());
    }
    // The library's message may quote the endpoint, and with it credentials.
    let exporter = opentelemetry_otlp::SpanExporter::builder()
        .with_http()
        .build()
        .map_err(|_| {
            Problem::new(
                "the OTEL_EXPORTER_OTLP_* variables do not describe a usable exporter",
                "Give an endpoint such as http://localhost:4318",
            )
        })?;
    let mut resource = Resource::builder()
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    let attributes = variable("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default();
    if variable("OTEL_SERVICE_NAME").is_none() && !attributes.contains("service.name") {
        resource = resource.with_service_name(NAME);
    }
    let provider = SdkTracerProvider::builder()
        .with_resource(resource.build())
        .with_id_generator(RelayIds)
        .with_batch_exporter(Reporting(exporter))
        .build();
    let tracer = provider.tracer(NAME);
    TRACING.set((provider, tracer)).ok();
    Ok(())
}

/// Sends the spans that are left, for at most a second.
pub fn flush() {
    // The exporter's retries can outlast that time, and would then fail unheard.
    if let Some((provider, _)) = TRACING.get()
        && provider.shutdown_with_timeout(FLUSH_TIME).is_err()
    {
        report_export(false);
    }
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?.trim().to_lowercase();
    (!value.is_empty()).then_some(value)
}

fn wanted() -> Result<bool, Problem> {
    let otlp = |name: &str| {
        variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
            .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
    };
    let endpoint = otlp("ENDPOINT");
    match variable("OTEL_TRACES_EXPORTER").as_deref() {
        _ if variable("OTEL_SDK_DISABLED").as_deref() == Some("true") => return Ok(false),
        Some("none") => return Ok(false),
        None if endpoint.is_none() => return Ok(false),
        None | Some("otlp") => {}
        Some(_) => {
            let cause = "OTEL_TRACES_EXPORTER names an exporter that the bridge does not have";
            return Err(Problem::new(cause, "Set it to otlp or none"));
        }
    }
    if otlp("PROTOCOL").is_some_and(|protocol| protocol != "http/protobuf") {
        return Err(Problem::new(
            "OTEL_EXPORTER_OTLP_PROTOCOL names a protocol that the bridge does not speak",
            "Set it to http/protobuf, and use the collector's HTTP port, usually 4318",
        ));
    }
    if endpoint.is_some_and(|url| !url.starts_with("http://") && !url.starts_with("https://")) {
        let cause = "OTEL_EXPORTER_OTLP_ENDPOINT is not an HTTP URL";
        return Err(Problem::new(cause, "Write it like http://localhost:4318"));
    }
    Ok(true)
}

/// Logs an outage of the collector once, since the SDK's own logs are off.
fn report_export(succeeded: bool) {
    static FAILING: AtomicBool = AtomicBool::new(false);
    match (FAILING.swap(!succeeded, Ordering::Relaxed), succeeded) {
        (false, false) => warn!(
            fix = "Check the collector, and that OTEL_EXPORTER_OTLP_ENDPOINT is its HTTP port",
            "exporting traces has stopped"
        ),
        (true, true) => info!("exporting traces has recovered"),
        _ => {}
    }
}

#[derive(Debug)]
struct Reporting(opentelemetry_otlp::SpanExporter);

impl SpanExporter for Reporting {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let result = self.0.export(batch).await;
        report_export(result.is_ok());
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}

thread_local! {
    static NEXT_TRACE: Cell<Option<TraceId>> = const { Cell::new(None) };
}

/// Relay gives a trace id but no span, so ours is the root of that trace. A made-up parent
/// would show as a missing span, and would overrule the sampler.
#[derive(Debug)]
struct RelayIds;

impl IdGenerator for RelayIds {
    fn new_trace_id(&self) -> TraceId {
        NEXT_TRACE
            .take()
            .unwrap_or_else(|| RandomIdGenerator::default().new_trace_id())
    }

    fn new_span_id(&self) -> SpanId {
        RandomIdGenerator::default().new_span_id()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Producer,
    Consumer,
    Client,
    Server,
    Internal,
}

/// What a span continues. A malformed one counts as `None`.
#[derive(Clone, Copy, Debug)]
pub enum Parent<'a> {
    None,
    /// Relay's `trace_id`: 32 hex digits.
    TraceId(&'a str),
    /// A W3C `traceparent` header.
    Traceparent(&'a str),
}

/// The fields of a `traceparent`. The span is zero where only the trace is known.
#[derive(Clone, Copy)]
struct Ids {
    trace: u128,
    span: u64,
    flags: u8,
}

impl Parent<'_> {
    fn ids(self) -> Option<Ids> {
        let hex = |text: &str, digits: usize| {
            let well_formed = text.len() == digits && text.bytes().all(|b| b.is_ascii_hexdigit());
            u128::from_str_radix(text, 16).ok().filter(|_| well_formed)
        };
        let ids = match self {
            Self::None => return None,
            // Sampled, or a bot that follows its parent's choice would record nothing.
            Self::TraceId(trace) => Ids {
                trace: hex(trace, 32)?,
                span: 0,
                flags: 1,
            },
            Self::Traceparent(header) => {
                let mut fields = header.trim().split('-');
                hex(fields.next()?, 2).filter(|&version| version != 0xff)?;
                Ids {
                    trace: hex(fields.next()?, 32)?,
                    span: hex(fields.next()?, 16)?
                        .try_into()
                        .ok()
                        .filter(|&span| span != 0)?,
                    flags: hex(fields.next()?, 2)?.try_into().ok()?,
                }
            }
        };
        (ids.trace != 0).then_some(ids)
    }
}

/// An attribute's value.
#[derive(Clone, Copy, Debug)]
pub enum Value<'a> {
    Text(&'a str),
    Number(i64),
}

impl<'a, T: AsRef<str> + ?Sized> From<&'a T> for Value<'a> {
    fn from(text: &'a T) -> Self {
        Self::Text(text.as_ref())
    }
}

impl From<i64> for Value<'_> {
    fn from(number: i64) -> Self {
        Self::Number(number)
    }
}

/// Ends when dropped. With tracing off it allocates nothing, and only hands its parent on.
pub struct Span {
    ids: Option<Ids>,
    recording: Option<Box<opentelemetry_sdk::trace::Span>>,
}

impl Span {
    /// The name is `name_parts` with spaces between: `["send", "relay.events"]`.
    pub fn start(kind: Kind, name_parts: &[&str], parent: Parent) -> Self {
        let ids = parent.ids();
        let Some((_, tracer)) = TRACING.get() else {
            return Self {
                ids,
                recording: None,
            };
        };
        let mut context = Context::new();
        match ids {
            Some(Ids { trace, span: 0, .. }) => NEXT_TRACE.set(Some(trace.into())),
            Some(Ids { trace, span, flags }) => {
                let (flags, state) = (TraceFlags::new(flags), TraceState::NONE);
                let remote = SpanContext::new(trace.into(), span.into(), flags, true, state);
                context = context.with_remote_span_context(remote);
            }
            None => {}
        }
        let kind = match kind {
            Kind::Producer => SpanKind::Producer,
            Kind::Consumer => SpanKind::Consumer,
            Kind::Client => SpanKind::Client,
            Kind::Server => SpanKind::Server,
            Kind::Internal => SpanKind::Internal,
        };
        let builder = tracer.span_builder(name_parts.join(" ")).with_kind(kind);
        let span = builder.start_with_context(tracer, &context);
        NEXT_TRACE.set(None);
        let own = span.span_context();
        Self {
            ids: Some(Ids {
                trace: u128::from_be_bytes(own.trace_id().to_bytes()),
                span: u64::from_be_bytes(own.span_id().to_bytes()),
                flags: own.trace_flags().to_u8(),
            }),
            recording: span.is_recording().then(|| Box::new(span)),
        }
    }

    pub fn set<'a>(&mut self, key: &'static str, value: impl Into<Value<'a>>) {
        if let Some(span) = &mut self.recording {
            span.set_attribute(match value.into() {
                Value::Text(text) => KeyValue::new(key, text.to_owned()),
                Value::Number(number) => KeyValue::new(key, number),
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

    /// The header that makes the next span a child of this one.
    pub fn traceparent(&self) -> Option<String> {
        let Ids { trace, span, flags } = self.ids?;
        // The header needs a span; one made from the trace is the same on every replay.
        let span = if span == 0 { trace as u64 | 1 } else { span };
        Some(format!("00-{trace:032x}-{span:016x}-{flags:02x}"))
    }
}
