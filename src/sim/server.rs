//! Serves HTTP connections, whether they come from the port or from this process.

use std::io;
use std::sync::Arc;

use axum::Router;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;

use super::api::dispatch::{self, CloseConnection};
use super::api::response::with_date;
use super::backend::SimBackend;
use super::control;
use super::ids::Millis;

/// The limit per connection that content networks set.
const HTTP2_STREAMS: u32 = 100;

pub struct HttpServer {
    backend: Arc<SimBackend>,
    router: Router,
    connections: Mutex<JoinSet<()>>,
}

impl HttpServer {
    pub fn new(backend: Arc<SimBackend>) -> Self {
        let routes = control::routes().fallback(dispatch::handle);
        Self { router: routes.with_state(backend.clone()), backend, connections: Mutex::default() }
    }

    /// Serves the connection in a task of its own, or refuses it during an outage.
    pub fn accept(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> io::Result<()> {
        let mut connections = self.connections.lock();
        if !self.backend.shared.is_up() {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        while connections.try_join_next().is_some() {}
        connections.spawn_on(serve(stream, self.router.clone()), &self.backend.runtime);
        Ok(())
    }

    /// Starts an outage. Every connection is cut, and the returned set waits for that.
    pub fn go_down(&self) -> JoinSet<()> {
        let mut connections = self.connections.lock();
        self.backend.set_available(false);
        connections.abort_all();
        std::mem::take(&mut connections)
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, router: Router) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |request| {
        let response = router.call(request);
        async move {
            let Ok(response) = response.await;
            match response.extensions().get::<CloseConnection>() {
                Some(_) => Err(io::Error::from(io::ErrorKind::ConnectionAborted)),
                // hyper's own `Date` would come from the system clock.
                None => Ok(with_date(response, Millis::now())),
            }
        }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http2().max_concurrent_streams(HTTP2_STREAMS);
    let connection = builder.serve_connection_with_upgrades(TokioIo::new(stream), service);
    let _clients_may_vanish = connection.await;
}
