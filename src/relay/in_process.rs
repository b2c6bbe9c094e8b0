//! HTTP over in-memory streams, so that a test can run the bridge under a paused clock.

use std::io;
use std::sync::Arc;

use http::{HeaderValue, header};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use reqwest::{Body, Request, Response};
use tokio::io::DuplexStream;
use tokio::time::timeout;

use super::call::{TIMEOUT, USER_AGENT};
use super::error::RelayError;

/// Opens a stream to a server in this process.
#[derive(Clone)]
pub struct Dialer(pub Arc<dyn Fn() -> io::Result<DuplexStream> + Send + Sync>);

impl Dialer {
    /// Sends the request over a new HTTP/1.1 connection.
    pub async fn send(&self, request: Request) -> Result<Response, RelayError> {
        let stream = (self.0)().map_err(|error| RelayError::Unreachable(error.to_string()))?;
        let handshake = http1::handshake(TokioIo::new(stream)).await;
        let (mut sender, connection) = handshake.map_err(RelayError::connection)?;
        // The timeout covers the head and the body. An upgraded stream has left the connection.
        let limit = request.timeout().copied().unwrap_or(TIMEOUT);
        tokio::spawn(timeout(limit, connection.with_upgrades()));

        let mut request = http::Request::<Body>::try_from(request)?;
        let user_agent = HeaderValue::from_static(USER_AGENT);
        request.headers_mut().insert(header::USER_AGENT, user_agent);
        let response = sender.send_request(request).await;
        let response = response.map_err(RelayError::connection)?;
        Ok(response.map(Body::wrap).into())
    }
}
