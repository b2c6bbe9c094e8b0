//! Exports spans over OTLP, as the standard `OTEL_*` variables say.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::{SpanId, TraceId, TracerProvider};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{
    IdGenerator, RandomIdGenerator, SdkTracer, SdkTracerProvider, SpanData, SpanExporter,
};
use tracing::{info, warn};

use crate::util::problem::Problem;

const NAME: &str = env!("CARGO_PKG_NAME");
const FLUSH_TIMEOUT: Duration = Duration::from_millis(900);

static TRACING: OnceLock<(SdkTracerProvider, SdkTracer)> = OnceLock::new();

/// Starts exporting if the `OTEL_*` variables ask for it.
pub fn init() -> Result<(), Problem> {
    if !is_enabled()? {
        return Ok(());
    }
    // The library's message may quote the endpoint, and with it credentials.
    let exporter =
        opentelemetry_otlp::SpanExporter::builder().with_http().build().map_err(|_| {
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
        .with_id_generator(RelayIdGenerator)
        .with_batch_exporter(LoggingExporter(exporter))
        .build();
    let tracer = provider.tracer(NAME);
    TRACING.set((provider, tracer)).ok();
    Ok(())
}

/// `None` while tracing is off.
pub(super) fn tracer() -> Option<&'static SdkTracer> {
    TRACING.get().map(|(_, tracer)| tracer)
}

/// Sends the spans that are left, for at most a second.
pub fn flush() {
    // The exporter's retries can outlast that time, and would then fail without a log line.
    if let Some((provider, _)) = TRACING.get()
        && provider.shutdown_with_timeout(FLUSH_TIMEOUT).is_err()
    {
        log_export_result(false);
    }
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?.trim().to_lowercase();
    (!value.is_empty()).then_some(value)
}

fn is_enabled() -> Result<bool, Problem> {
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
fn log_export_result(succeeded: bool) {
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
struct LoggingExporter(opentelemetry_otlp::SpanExporter);

impl SpanExporter for LoggingExporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let result = self.0.export(batch).await;
        log_export_result(result.is_ok());
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}

thread_local! {
    static NEXT_TRACE_ID: Cell<Option<TraceId>> = const { Cell::new(None) };
}

/// Gives the trace id `id` to the root span that `start` makes.
///
/// Relay gives a trace id but no span, so the bridge's span is the root of that trace. A made-up
/// parent would show as a missing span, and would overrule the sampler.
pub(super) fn with_trace_id<T>(id: TraceId, start: impl FnOnce() -> T) -> T {
    NEXT_TRACE_ID.set(Some(id));
    let span = start();
    NEXT_TRACE_ID.set(None);
    span
}

#[derive(Debug)]
struct RelayIdGenerator;

impl IdGenerator for RelayIdGenerator {
    fn new_trace_id(&self) -> TraceId {
        NEXT_TRACE_ID.take().unwrap_or_else(|| RandomIdGenerator::default().new_trace_id())
    }

    fn new_span_id(&self) -> SpanId {
        RandomIdGenerator::default().new_span_id()
    }
}
