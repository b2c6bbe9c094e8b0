//! An OTLP collector that keeps the spans it gets.

use std::sync::Arc;

use axum::{Router, body::Bytes, routing::post};
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{KeyValue, any_value::Value},
    trace::v1::{Span, span::SpanKind, status::StatusCode},
};
use parking_lot::Mutex;
use prost::Message;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

/// Serves on the test's runtime until dropped, so wait for a process with `tools::unblocked`.
pub struct Collector {
    /// For `OTEL_EXPORTER_OTLP_ENDPOINT`.
    pub url: String,
    spans: Arc<Mutex<Vec<ReceivedSpan>>>,
    _server: AbortOnDropHandle<()>,
}

/// Ids are in hex. A root's `parent_id` is empty.
#[derive(Clone, Debug)]
pub struct ReceivedSpan {
    pub name: String,
    pub kind: SpanKind,
    pub trace_id: String,
    pub span_id: String,
    pub parent_id: String,
    pub failed: bool,
    attributes: Vec<KeyValue>,
}

impl Collector {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let spans = Arc::<Mutex<Vec<ReceivedSpan>>>::default();
        let kept = spans.clone();
        let export = async move |body: Bytes| {
            for batch in ExportTraceServiceRequest::decode(body).unwrap().resource_spans {
                let resource = batch.resource.unwrap_or_default().attributes;
                let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
                kept.lock().extend(spans.map(|span| ReceivedSpan::new(span, &resource)));
            }
        };
        let routes = Router::new().route("/v1/traces", post(export));
        let server = tokio::spawn(async { axum::serve(listener, routes).await.unwrap() });
        Self { url, spans, _server: AbortOnDropHandle::new(server) }
    }

    pub fn spans(&self) -> Vec<ReceivedSpan> {
        self.spans.lock().clone()
    }

    /// The first span with this name.
    pub fn span(&self, name: &str) -> Option<ReceivedSpan> {
        self.spans().into_iter().find(|span| span.name == name)
    }
}

impl ReceivedSpan {
    fn new(span: Span, resource: &[KeyValue]) -> Self {
        let hex = |id: &[u8]| id.iter().map(|byte| format!("{byte:02x}")).collect();
        Self {
            kind: span.kind(),
            trace_id: hex(&span.trace_id),
            span_id: hex(&span.span_id),
            parent_id: hex(&span.parent_span_id),
            failed: span.status.is_some_and(|status| status.code() == StatusCode::Error),
            attributes: [&span.attributes, resource].concat(),
            name: span.name,
        }
    }

    /// An attribute of the span or of its resource, as text.
    pub fn attribute(&self, key: &str) -> Option<String> {
        let attribute = self.attributes.iter().find(|attribute| attribute.key == key)?;
        Some(match attribute.value.clone()?.value? {
            Value::StringValue(text) => text,
            Value::IntValue(number) => number.to_string(),
            other => format!("{other:?}"),
        })
    }
}
