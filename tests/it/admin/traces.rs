//! Spans, their export and the `traceparent` header.

use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use relay_bridge::internals::telemetry::logging::{self, LogFormat};
use relay_bridge::internals::telemetry::traces::{self, Parent, Span, SpanKind as Kind};

use super::in_own_process;
use crate::support::otlp::Collector;
use crate::support::ports::free_port;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";

fn round_trip() {
    relay_bridge::internals::util::tls::choose_provider();
    logging::init(LogFormat::Text, tracing::Level::INFO);
    if let Err(problem) = traces::init() {
        return eprintln!("{problem}");
    }
    let mut publish =
        Span::start(Kind::Producer, &["send", "relay.events"], Parent::TraceId(TRACE));
    publish.set("messaging.system", "kafka");
    publish.set("messaging.message.body.size", 12);
    let header = publish.traceparent().unwrap();
    eprintln!("{header}");
    drop(publish);
    Span::start(Kind::Consumer, &["process"], Parent::Traceparent(&header)).fail("not_found");
    drop(Span::start(Kind::Internal, &["apart"], Parent::None));
    traces::flush();
}

#[tokio::test]
async fn one_trace_runs_from_relays_id_through_the_header_and_is_flushed_at_exit() {
    let collector = Collector::start().await;
    let variables = [(ENDPOINT, &*collector.url), ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")];
    let header = in_own_process(&variables, round_trip).await;
    let [publish, process, apart] =
        ["send relay.events", "process", "apart"].map(|name| collector.span(name).unwrap());
    assert_eq!(header.trim(), format!("00-{TRACE}-{}-01", publish.span_id));
    assert_eq!((&*publish.trace_id, &*publish.parent_id), (TRACE, ""));
    assert_eq!((publish.kind, publish.failed), (SpanKind::Producer, false));
    assert_eq!(publish.attribute("service.name").unwrap(), "relay-bridge");
    assert_eq!(publish.attribute("messaging.message.body.size").unwrap(), "12");
    assert_eq!((&*process.trace_id, &process.parent_id), (TRACE, &publish.span_id));
    assert!(process.failed && process.attribute("error.type").unwrap() == "not_found");
    assert_ne!(apart.trace_id, TRACE);
}

#[tokio::test]
async fn the_standard_variables_switch_export_off_or_are_refused_by_name() {
    let collector = Collector::start().await;
    for (variable, says) in [
        (("OTEL_SDK_DISABLED", "TRUE"), TRACE),
        (("OTEL_TRACES_EXPORTER", "none"), TRACE),
        (("OTEL_TRACES_SAMPLER", "parentbased_always_off"), TRACE),
        (("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"), "http/protobuf"),
        (("OTEL_TRACES_EXPORTER", "zipkin"), "otlp or none"),
    ] {
        let stderr = in_own_process(&[(ENDPOINT, &collector.url), variable], round_trip).await;
        assert!(stderr.contains(says), "{variable:?}: {stderr}");
        assert!(collector.spans().is_empty(), "{variable:?}");
    }
}

#[tokio::test]
async fn a_collector_that_is_down_is_logged_without_its_address() {
    let url = format!("http://u:hunter2@127.0.0.1:{}", free_port());
    let stderr = in_own_process(&[(ENDPOINT, &url)], round_trip).await;
    assert!(
        stderr.contains("exporting traces has stopped") && !stderr.contains("hunter2"),
        "{stderr}"
    );
}

#[test]
fn with_tracing_off_a_valid_parent_is_still_handed_on() {
    let header = |parent: Parent| Span::start(Kind::Producer, &["send"], parent).traceparent();
    let derived = header(Parent::TraceId(&TRACE.to_uppercase())).unwrap();
    assert_eq!(derived, format!("00-{TRACE}-a3ce929d0e0e4737-01"));
    assert_eq!(header(Parent::Traceparent(&derived)), Some(derived.clone()));
    assert_eq!(header(Parent::None), None);
    for id in ["", "abc", &"0".repeat(32), &TRACE.replacen('4', "+", 1)] {
        assert_eq!(header(Parent::TraceId(id)), None, "{id}");
    }
    for text in [TRACE, &derived.replacen("00", "ff", 1), &format!("00-{TRACE}-{:016}-01", 0)] {
        assert_eq!(header(Parent::Traceparent(text)), None, "{text}");
    }
}
