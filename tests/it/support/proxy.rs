//! A TCP proxy between two loopback ports, in which a test can inject network faults.

use std::{io, time::Duration};

use bytes::BytesMut;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

/// After a hold, the close arrives this long after the bytes, because a server may drop unread
/// requests when it sees a close.
const CLOSE_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
struct NetworkFaults {
    cut: bool,
    /// Counts the cuts, so that no connection misses one that was healed at once.
    cuts: u64,
    silent: bool,
    /// When the last hold was healed, or began if it still lasts.
    held: Option<Instant>,
    request_delay: Duration,
    reply_delay: Duration,
    request_bytes: Option<usize>,
}

/// Dropping it closes its port and every connection.
pub struct Proxy {
    port: u16,
    faults: watch::Sender<NetworkFaults>,
    _accepting: AbortOnDropHandle<()>,
}

impl Proxy {
    /// Forwards a new port to `target`. For a broker, use [`super::Server::proxy`].
    pub async fn to(target: u16) -> Self {
        Self::on(0, target).await
    }

    pub(super) async fn on(port: u16, target: u16) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let (faults, watcher) = watch::channel(NetworkFaults::default());
        let accepting = tokio::spawn(accept(listener, target, watcher));
        Self { port, faults, _accepting: AbortOnDropHandle::new(accepting) }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Closes every connection, losing what was on its way, and each new one until healed.
    pub fn cut(&self) {
        self.faults.send_modify(|faults| {
            faults.cut = true;
            faults.cuts += 1;
        });
    }

    /// Forwards nothing, not even a close. As on a real network, healing delivers what was held up;
    /// to lose it, cut first.
    pub fn black_hole(&self) {
        self.faults.send_modify(|faults| faults.silent = true);
    }

    /// A black hole as a sidecar makes one: healing delivers all that the client sent, even if it
    /// has closed its socket since, and the server has time to act on it before it sees that close.
    pub fn hold(&self) {
        self.faults
            .send_modify(|faults| (faults.silent, faults.held) = (true, Some(Instant::now())));
    }

    /// Adds latency in each direction.
    pub fn delay(&self, delay: Duration) {
        self.faults
            .send_modify(|faults| (faults.request_delay, faults.reply_delay) = (delay, delay));
    }

    /// Delays only the server's replies, so that it acts at once and the client learns of it late.
    pub fn delay_replies(&self, delay: Duration) {
        self.faults.send_modify(|faults| faults.reply_delay = delay);
    }

    /// Forwards this many more bytes from each client, and drops all that follows.
    pub fn truncate_requests(&self, bytes: usize) {
        self.faults.send_modify(|faults| faults.request_bytes = Some(bytes));
    }

    /// Ends every fault.
    pub fn heal(&self) {
        self.faults.send_modify(|faults| {
            *faults = NetworkFaults {
                cuts: faults.cuts,
                held: faults.held.map(|at| if faults.silent { Instant::now() } else { at }),
                ..NetworkFaults::default()
            }
        });
    }
}

async fn accept(listener: TcpListener, target: u16, faults: watch::Receiver<NetworkFaults>) {
    let mut connections = JoinSet::new();
    loop {
        let (client, _) = listener.accept().await.unwrap();
        while connections.try_join_next().is_some() {}
        let NetworkFaults { cut, cuts, .. } = *faults.borrow();
        if cut {
            continue;
        }
        let mut faults = faults.clone();
        connections.spawn(async move {
            let connection = connect(client, target, faults.clone());
            tokio::select! {
                biased;
                _ = faults.wait_for(|faults| faults.cuts != cuts) => {}
                _ = connection => {}
            }
        });
    }
}

async fn connect(
    client: TcpStream,
    target: u16,
    faults: watch::Receiver<NetworkFaults>,
) -> io::Result<()> {
    wait_until_deliverable(&mut faults.clone(), Instant::now(), |_| Duration::ZERO).await;
    let server = TcpStream::connect(("127.0.0.1", target)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (from_client, to_client) = client.into_split();
    let (from_server, to_server) = server.into_split();
    tokio::try_join!(
        forward(
            from_client,
            to_server,
            faults.clone(),
            |faults| faults.request_delay,
            |faults| faults.request_bytes
        ),
        forward(from_server, to_client, faults, |faults| faults.reply_delay, |_| None),
    )
    .map(drop)
}

/// Reads ahead of writing, so that a delay is latency and not a limit on throughput.
async fn forward(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    mut faults: watch::Receiver<NetworkFaults>,
    delay: fn(&NetworkFaults) -> Duration,
    byte_limit: fn(&NetworkFaults) -> Option<usize>,
) -> io::Result<()> {
    let (sender, mut in_flight) = mpsc::channel(1024);
    let read = async move {
        let mut buffer = BytesMut::new();
        loop {
            buffer.reserve(16 * 1024);
            // An empty chunk carries the close, or the reset, through the same faults.
            let ended = !matches!(from.read_buf(&mut buffer).await, Ok(1..));
            if sender.send((Instant::now(), buffer.split())).await.is_err() || ended {
                return Ok(());
            }
        }
    };
    let write = async move {
        let mut since_limit = 0;
        while let Some((sent, mut chunk)) = in_flight.recv().await {
            if let Some(limit) = byte_limit(&faults.borrow()) {
                chunk.truncate(limit - since_limit);
                since_limit += chunk.len();
            }
            wait_until_deliverable(&mut faults, sent, delay).await;
            let just_held = faults.borrow().held.is_some_and(|at| at.elapsed() < CLOSE_DELAY);
            if just_held && chunk.is_empty() {
                sleep(CLOSE_DELAY).await;
            }
            // A reply to a client that is gone must not end the delivery of its requests.
            if let Err(error) = to.write_all(&chunk).await
                && faults.borrow().held.is_none()
            {
                return Err(error);
            }
        }
        to.shutdown().await.ok();
        Ok::<_, io::Error>(())
    };
    tokio::try_join!(read, write).map(drop)
}

/// Waits until the faults, which may change meanwhile, let through what was sent at `sent`.
async fn wait_until_deliverable(
    faults: &mut watch::Receiver<NetworkFaults>,
    sent: Instant,
    delay: fn(&NetworkFaults) -> Duration,
) {
    loop {
        let now = *faults.borrow_and_update();
        let arrival = sent + delay(&now);
        if !now.silent && arrival <= Instant::now() {
            return;
        }
        tokio::select! {
            Ok(()) = faults.changed() => {}
            () = sleep_until(arrival), if !now.silent => {}
            else => std::future::pending().await,
        }
    }
}

#[tokio::test]
async fn a_hold_delivers_all_that_a_closed_client_sent_although_the_server_answers() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = Proxy::to(listener.local_addr().unwrap().port()).await;
    let address = ("127.0.0.1", proxy.port());
    let mut client = TcpStream::connect(address).await.unwrap();
    let (mut server, _) = listener.accept().await.unwrap();
    proxy.hold();
    client.write_all(&[7; 100]).await.unwrap();
    drop(client);
    let early = tokio::time::timeout(Duration::from_millis(200), server.read_u8());
    assert!(early.await.is_err());

    proxy.heal();
    for _ in 0..100 {
        assert_eq!(server.read_u8().await.unwrap(), 7);
        server.write_u8(0).await.unwrap();
        sleep(Duration::from_millis(1)).await;
    }
    assert!(server.read_u8().await.is_err());
}
