//! Accepts webhook connections. The port faces the internet, so at the limit it drops the oldest
//! connection that has carried no valid signature, and nobody can crowd Relay out.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::handler::Webhooks;

pub const MAX_CONNECTIONS: usize = 1024;
pub const MAX_HEADER_BYTES: usize = 16 * 1024;
/// Also how long an idle connection stays open.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);

/// Set once a connection has carried a valid signature.
type Trusted = AtomicBool;

/// Serves until `stop`, then answers the deliveries in flight and returns.
pub async fn serve(listener: TcpListener, webhooks: Webhooks, stop: CancellationToken) {
    let webhooks = Arc::new(webhooks);
    let mut tasks = JoinSet::new();
    // Task ids grow, so the first entry is the oldest connection.
    let mut open: BTreeMap<Id, (AbortHandle, Arc<Trusted>)> = BTreeMap::new();
    loop {
        let accepted = tokio::select! {
            biased;
            () = stop.cancelled() => break,
            Some(ended) = tasks.join_next_with_id() => {
                open.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
                continue;
            }
            accepted = listener.accept() => accepted,
        };
        let Ok((stream, _)) = accepted else {
            // Out of file descriptors, most likely.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        if open.len() >= MAX_CONNECTIONS {
            webhooks.connections_dropped.inc();
            let mut untrusted =
                open.extract_if(.., |_, (_, trusted)| !trusted.load(Ordering::Relaxed));
            let Some((_, (oldest, _))) = untrusted.next() else {
                continue;
            };
            oldest.abort();
        }
        let trusted = Arc::new(Trusted::new(false));
        let task = tasks.spawn(serve_connection(
            stream,
            webhooks.clone(),
            trusted.clone(),
            stop.child_token(),
        ));
        open.insert(task.id(), (task, trusted));
    }
    drop(listener);
    while tasks.join_next().await.is_some() {}
}

async fn serve_connection(
    stream: TcpStream,
    webhooks: Arc<Webhooks>,
    trusted: Arc<Trusted>,
    stop: CancellationToken,
) {
    stream.set_nodelay(true).ok();
    let (webhooks, trusted) = (&webhooks, &trusted);
    let service = service_fn(move |request| async move {
        Ok::<_, Infallible>(webhooks.respond(request, trusted).await)
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        // Watching for a hang-up during a request would take a second read buffer.
        .half_close(true)
        .writev(false)
        .max_buf_size(MAX_HEADER_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    let mut connection = pin!(connection);
    match stop.run_until_cancelled(connection.as_mut()).await {
        Some(Err(error)) if error.is_timeout() && !trusted.load(Ordering::Relaxed) => {
            webhooks.connections_dropped.inc();
        }
        None if trusted.load(Ordering::Relaxed) => {
            connection.as_mut().graceful_shutdown();
            connection.await.ok();
        }
        // Shutdown does not wait for an untrusted connection. If it was Relay's, Relay will retry.
        Some(_) | None => {}
    }
}
