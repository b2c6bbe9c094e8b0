//! The admin port. It is read-only, and shows no secret and no message body.

use std::sync::Arc;
use std::time::Duration;

use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::serve::Listener;
use axum::{Json, Router};
use http::StatusCode;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::report::StatusReport;
use super::{page, prometheus};
use crate::telemetry::health::Health;
use crate::telemetry::logging::OneLine;
use crate::telemetry::metrics::Metrics;

const MAX_CONNECTIONS: usize = 256;
const MAX_HEADER_BYTES: usize = 32 << 10;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
/// Frees the permit of a client that never reads its response.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);

/// Serves until the future is dropped.
pub async fn serve(mut listener: TcpListener, health: Health, metrics: Metrics) {
    let service = TowerToHyperService::new(routes(health, metrics));
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES)
        .keep_alive(false);
    loop {
        let (stream, _) = Listener::accept(&mut listener).await;
        let Ok(permit) = permits.clone().try_acquire_owned() else {
            continue;
        };
        let connection = http.serve_connection(TokioIo::new(stream), service.clone());
        tokio::spawn(async move {
            tokio::time::timeout(CONNECTION_TIMEOUT, connection).await.ok();
            drop(permit);
        });
    }
}

fn routes(health: Health, metrics: Metrics) -> Router {
    let registry = Arc::new(prometheus::registry(health.clone(), metrics.clone()));
    let for_readiness = health.clone();
    let headers = async |response: Response| {
        ([(CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], response)
    };
    Router::new()
        .route("/", get(async || page::response()))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(async move || readiness(&for_readiness)))
        .route("/status", get(async move || Json(StatusReport::new(&health, &metrics))))
        .route("/metrics", get(async move || scrape(&registry)))
        .fallback((StatusCode::NOT_FOUND, "try /, /healthz, /readyz, /status or /metrics\n"))
        .layer(axum::middleware::map_response(headers))
}

fn readiness(health: &Health) -> (StatusCode, String) {
    let reasons = health.status().reasons_not_ready();
    if reasons.is_empty() {
        return (StatusCode::OK, "ready\n".to_owned());
    }
    let lines = reasons.iter().map(|reason| format!("{}\n", OneLine(reason)));
    (StatusCode::SERVICE_UNAVAILABLE, lines.collect())
}

fn scrape(registry: &Registry) -> Response {
    const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let mut text = String::new();
    match encode(&mut text, registry) {
        Ok(()) => ([(CONTENT_TYPE, OPEN_METRICS)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
