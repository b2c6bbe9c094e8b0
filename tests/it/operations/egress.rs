//! Connections to Relay: through a proxy, under a private CA, and never to another origin.

use std::net::SocketAddr;

use axum::response::Redirect;
use axum::routing::get;
use axum::{Json, Router};
use relay_bridge::sim::{Generation, Options};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::command::run;
use crate::support::ports::free_port;
use crate::support::{
    Certificates, Kind, TEST_TIMEOUT, TestBroker, Testbed, TlsTerminator, eventually,
};

/// Answers `CONNECT` to `authority`, and is itself the TLS front of `relay`. Returns its URL.
async fn proxy(authority: &str, certificates: &Certificates, relay: SocketAddr) -> String {
    let front = TlsTerminator::new(certificates, relay);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let expected = format!("CONNECT {authority} ");
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(tunnel(client, expected.clone(), front.clone()));
        }
    });
    url
}

async fn tunnel(
    mut client: TcpStream,
    expected: String,
    front: TlsTerminator,
) -> anyhow::Result<()> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(client.read_u8().await?.into());
    }
    anyhow::ensure!(head.starts_with(&expected) && !head.contains("Bearer"));
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    Ok(front.serve(client).await?)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn requests_and_the_socket_go_through_the_proxy_under_a_private_authority() {
    let (bed, certificates) = (Testbed::on_sqlite().await, Certificates::generate());
    // Nothing listens there, so only the proxy leads to Relay.
    let authority = format!("localhost:{}", free_port());
    let proxy = proxy(&authority, &certificates, bed.sim.address()).await;
    let distrusting = bed
        .setup
        .clone()
        .env("RELAY_API_URL", format!("https://{authority}"))
        .env("HTTPS_PROXY", proxy)
        .env("NO_PROXY", "other.example");
    (run(&distrusting, "check").await.exits(1))
        .has_line(&["FAIL", "certificate"])
        .has_line(&["fix:", "relay.ca_file"]);

    let setup = distrusting.set("relay.ca_file", certificates.ca.display());
    let direct = setup.clone().env("NO_PROXY", "localhost");
    (run(&direct, "check").await.exits(1)).has_line(&["FAIL", "refused"]);
    assert!(bed.sim.requests().is_empty());

    let _bridge = setup.lead().await;
    bed.round_trip(&bed.sim.agent()).await;
    assert_eq!(bed.sim.agent().counts().sockets, 1);
}

#[tokio::test]
async fn no_redirect_is_followed_by_a_request_or_by_the_socket() {
    let bed = Testbed::on_sqlite().await;
    let elsewhere = bed.sim.url().to_owned();
    let none = async || Json(json!({"subscriptions": []}));
    let redirecting = Router::new()
        .route("/v1/me", get(async || Json(json!({"id": "agent"}))))
        .route("/v1/webhook-subscriptions", get(none))
        .fallback(async move |uri: http::Uri| Redirect::temporary(&format!("{elsewhere}{uri}")));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async { axum::serve(listener, redirecting).await });

    let setup = bed.setup.env("RELAY_API_URL", url);
    (run(&setup, "check --api cursor").await.exits(1)).has_line(&["FAIL", "307"]);
    setup.start().wait_not_ready("307").await;
    assert!(bed.sim.requests().is_empty());
}

/// The simulator allows 100 requests at once on one HTTP/2 connection.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn over_http2_the_polls_of_many_agents_hold_up_nobody() {
    let broker = TestBroker::shared(Kind::Sqlite).await;
    let bed = Testbed::new(Options::quiet(Generation::Cursor), broker).with_agents(130);
    let certificates = Certificates::generate();
    let setup = bed.setup.clone().over_https(&certificates, bed.sim.address());
    let _bridge = setup.await.lead().await;
    let agents = bed.sim.agents();
    eventually("every agent's poll at once", TEST_TIMEOUT, async || {
        agents.iter().all(|agent| agent.counts().pollers == 1)
    })
    .await;
    bed.round_trip(&agents[0]).await;
}
