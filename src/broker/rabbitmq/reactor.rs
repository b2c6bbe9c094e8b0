//! lapin takes only the stream type that its runtime names. This is tokio, naming a [`Sieve`].

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use async_rs::traits::Reactor;
use async_rs::util::RuntimeParts;
use async_rs::{Runtime, Tokio};
use futures_io::{AsyncRead, AsyncWrite};
use futures_util::Stream;

use super::sieve::Sieve;

#[derive(Clone, Debug)]
pub struct Sifting(Tokio);

pub fn runtime() -> Runtime<RuntimeParts<Tokio, Sifting>> {
    Runtime::new(RuntimeParts::new(
        Tokio::current(),
        Sifting(Tokio::current()),
    ))
}

/// lapin is handed its stream, and opens none.
fn no_stream() -> io::Result<Sieve> {
    Err(io::ErrorKind::Unsupported.into())
}

impl Reactor for Sifting {
    type TcpStream = Sieve;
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
    ) -> impl Future<Output = io::Result<Sieve>> + Send + 'static {
        std::future::ready(no_stream())
    }
}
