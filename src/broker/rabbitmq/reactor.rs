//! A tokio runtime for lapin whose stream type is [`FrameSanitizer`]: lapin takes no other stream
//! than the one that its runtime names.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use async_rs::traits::Reactor;
use async_rs::util::RuntimeParts;
use async_rs::{Runtime, Tokio};
use futures_io::{AsyncRead, AsyncWrite};
use futures_util::Stream;

use super::frame_sanitizer::FrameSanitizer;

#[derive(Clone, Debug)]
pub struct SanitizingReactor(Tokio);

pub fn runtime() -> Runtime<RuntimeParts<Tokio, SanitizingReactor>> {
    let reactor = SanitizingReactor(Tokio::current());
    Runtime::new(RuntimeParts::new(Tokio::current(), reactor))
}

/// lapin is handed its stream, and opens none.
fn no_stream() -> io::Result<FrameSanitizer> {
    Err(io::ErrorKind::Unsupported.into())
}

impl Reactor for SanitizingReactor {
    type TcpStream = FrameSanitizer;
    type Sleep = tokio::time::Sleep;

    fn register<H>(
        &self,
        _: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        no_stream()
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn tcp_connect_addr(
        &self,
        _: SocketAddr,
    ) -> impl Future<Output = io::Result<FrameSanitizer>> + Send + 'static {
        std::future::ready(no_stream())
    }
}
