//! A fault that did not happen would let every test of it pass, so the faults are tested too.

use std::{process::Command, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::timeout,
};

use super::{
    Kind, Proxy, TEST_TIMEOUT, TestBroker, eventually, on_every_broker, ports::Ports,
    process::Process,
};

/// Long enough for a byte to cross a healthy link.
const TRANSIT_TIME: Duration = Duration::from_millis(200);

async fn proxied_connection() -> (Proxy, TcpListener, TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = Proxy::to(listener.local_addr().unwrap().port()).await;
    let client = TcpStream::connect(("127.0.0.1", proxy.port())).await.unwrap();
    let (server, _) = listener.accept().await.unwrap();
    (proxy, listener, client, server)
}

#[tokio::test]
async fn a_black_hole_holds_bytes_and_the_close_until_healed() {
    let (proxy, _listener, mut client, mut server) = proxied_connection().await;
    proxy.black_hole();
    client.write_u8(7).await.unwrap();
    drop(client);
    assert!(timeout(TRANSIT_TIME, server.read_u8()).await.is_err());

    proxy.heal();
    let mut received = Vec::new();
    server.read_to_end(&mut received).await.unwrap();
    assert_eq!(received, [7]);
}

#[tokio::test]
async fn delayed_replies_let_requests_through() {
    let (proxy, _listener, mut client, mut server) = proxied_connection().await;
    proxy.delay_replies(Duration::from_secs(3600));
    client.write_u8(1).await.unwrap();
    assert_eq!(server.read_u8().await.unwrap(), 1);
    server.write_u8(2).await.unwrap();
    assert!(timeout(TRANSIT_TIME, client.read_u8()).await.is_err());

    proxy.heal();
    assert_eq!(client.read_u8().await.unwrap(), 2);
}

#[tokio::test]
async fn a_cut_closes_both_ends_even_when_healed_at_once() {
    let (proxy, listener, mut client, mut server) = proxied_connection().await;
    proxy.cut();
    proxy.heal();
    assert!(client.read_u8().await.is_err());
    assert!(server.read_u8().await.is_err());

    let mut client = TcpStream::connect(("127.0.0.1", proxy.port())).await.unwrap();
    client.write_u8(3).await.unwrap();
    assert_eq!(listener.accept().await.unwrap().0.read_u8().await.unwrap(), 3);
}

#[test]
fn reserved_ports_are_not_given_out_twice() {
    let reserved: Vec<_> = (0..150).map(|_| Ports::reserve()).collect();
    let distinct: std::collections::HashSet<_> =
        reserved.iter().map(|ports| ports.get(0)).collect();
    assert_eq!(distinct.len(), reserved.len());
}

#[tokio::test]
async fn a_dropped_process_takes_its_children_along() {
    let folder = tempfile::tempdir().unwrap();
    let held = std::fs::File::create(folder.path().join("held")).unwrap();
    let mut command = Command::new("sh");
    command.current_dir(&folder).args(["-c", "flock held sh -c 'echo holding; sleep 600' & wait"]);
    let process = Process::spawn(&command, &folder.path().join("log"));
    eventually("the child", TEST_TIMEOUT, async || process.log().contains("holding")).await;
    assert!(held.try_lock().is_err());

    drop(process);
    eventually("the child to end", TEST_TIMEOUT, async || held.try_lock()).await;
}

on_every_broker!(tests_on_a_shared_broker_have_their_own_prefix);

async fn tests_on_a_shared_broker_have_their_own_prefix(kind: Kind) {
    let (one, other) = (TestBroker::shared(kind).await, TestBroker::shared(kind).await);
    assert_ne!(one.prefix, other.prefix);
    assert_eq!(one.url == other.url, kind != Kind::Sqlite);
}
