//! The simulator's thread and its port, which can close and reopen.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use axum::Router;
use hyper::service::{Service, service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    runtime::{self, Handle},
    task::{JoinHandle, JoinSet},
};
use tokio_util::sync::CancellationToken;

use super::{api, control, world::World};

/// Per connection, as a content network allows.
const HTTP2_STREAMS: u32 = 100;

/// Marks a response that must not be sent: the connection is closed instead.
#[derive(Clone, Copy)]
pub struct Severed;

pub struct Server {
    address: SocketAddr,
    runtime: Handle,
    port: Mutex<Port>,
    stop: CancellationToken,
    thread: Option<std::thread::JoinHandle<()>>,
}

#[derive(Default)]
struct Port {
    /// Bound but not listening: connections are refused, and the port stays ours.
    reserved: Option<TcpSocket>,
    serving: Option<(CancellationToken, JoinHandle<()>)>,
}

impl Server {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = reserve(address)?;
        let address = socket.local_addr()?;
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let handle = runtime.handle().clone();
        let stop = CancellationToken::new();
        let stopped = stop.clone().cancelled_owned();
        let thread = std::thread::Builder::new()
            .name("relay-sim".into())
            .spawn(move || runtime.block_on(stopped))?;
        Ok(Self {
            address,
            runtime: handle,
            port: Mutex::new(Port {
                reserved: Some(socket),
                serving: None,
            }),
            stop,
            thread: Some(thread),
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn runtime(&self) -> Handle {
        self.runtime.clone()
    }

    pub fn open(&self, world: Arc<World>) -> io::Result<()> {
        let mut port = self.port.lock();
        if port.serving.is_some() {
            return Ok(());
        }
        let socket = port
            .reserved
            .take()
            .map_or_else(|| reserve(self.address), Ok)?;
        let _inside = self.runtime.enter();
        let listener = socket.listen(4096)?;
        let closing = CancellationToken::new();
        let task = self.runtime.spawn(accept(listener, world, closing.clone()));
        port.serving = Some((closing, task));
        Ok(())
    }

    pub async fn close(&self) -> io::Result<()> {
        let Some((closing, task)) = self.port.lock().serving.take() else {
            return Ok(());
        };
        closing.cancel();
        task.await?;
        self.port.lock().reserved = Some(reserve(self.address)?);
        Ok(())
    }
}

impl Drop for Server {
    /// Waits for the thread, so that the port is free for the next simulator.
    fn drop(&mut self) {
        self.stop.cancel();
        let _panic_was_printed = self.thread.take().map(std::thread::JoinHandle::join);
    }
}

fn reserve(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

async fn accept(listener: TcpListener, world: Arc<World>, closing: CancellationToken) {
    let router = control::routes()
        .fallback(api::answer)
        .with_state(world.clone());
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            () = closing.cancelled() => break,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => drop(connections.spawn(serve(stream, router.clone()))),
                // Out of file descriptors, most likely.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            },
        }
    }
    drop(listener);
    connections.shutdown().await;
    for agent in world.agents.read().iter() {
        agent.drop_sockets();
    }
}

async fn serve(stream: TcpStream, router: Router) {
    let _best_effort = stream.set_nodelay(true);
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |request| {
        let response = router.call(request);
        async move {
            let Ok(response) = response.await;
            match response.extensions().get::<Severed>() {
                Some(_) => Err(io::Error::from(io::ErrorKind::ConnectionAborted)),
                None => Ok(response),
            }
        }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http2().max_concurrent_streams(HTTP2_STREAMS);
    let connection = builder.serve_connection_with_upgrades(TokioIo::new(stream), service);
    let _clients_may_vanish = connection.await;
}
