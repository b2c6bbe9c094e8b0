//! The simulator's TCP port, which can close and reopen, and the thread that serves it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{self, Handle};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::server::HttpServer;

pub struct Port {
    pub address: SocketAddr,
    pub runtime: Handle,
    /// Bound but not listening: connections are refused, and no other program can take the port.
    reserved: Mutex<Option<TcpSocket>>,
    accept_task: Mutex<Option<JoinHandle<()>>>,
    stop: CancellationToken,
    thread: Option<std::thread::JoinHandle<()>>,
}

impl Port {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = reserve(address)?;
        let address = socket.local_addr()?;
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let stop = CancellationToken::new();
        let stopped = stop.clone().cancelled_owned();
        let thread = std::thread::Builder::new()
            .name("relay-sim".into())
            .spawn(move || runtime.block_on(stopped))?;
        Ok(Self {
            address,
            runtime: handle,
            reserved: Mutex::new(Some(socket)),
            accept_task: Mutex::default(),
            stop,
            thread: Some(thread),
        })
    }

    pub fn open(&self, server: Arc<HttpServer>) -> io::Result<()> {
        let mut accept_task = self.accept_task.lock();
        if accept_task.is_none() {
            let reserved = self.reserved.lock().take();
            let socket = reserved.map_or_else(|| reserve(self.address), Ok)?;
            let _inside = self.runtime.enter();
            *accept_task = Some(self.runtime.spawn(accept(socket.listen(4096)?, server)));
        }
        Ok(())
    }

    pub async fn close(&self) -> io::Result<()> {
        let Some(accept_task) = self.accept_task.lock().take() else {
            return Ok(());
        };
        accept_task.abort();
        let _cancelled = accept_task.await;
        *self.reserved.lock() = Some(reserve(self.address)?);
        Ok(())
    }
}

impl Drop for Port {
    /// Waits for the thread, so that the port is free for the next simulator.
    fn drop(&mut self) {
        self.stop.cancel();
        let _panic_was_printed = self.thread.take().map(std::thread::JoinHandle::join);
    }
}

fn reserve(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

async fn accept(listener: TcpListener, server: Arc<HttpServer>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let _best_effort = stream.set_nodelay(true);
                let _refused_in_an_outage = server.accept(stream);
            }
            // Out of file descriptors, most likely.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}
