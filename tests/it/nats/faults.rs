//! Whatever might have cost a message ends the session, and the next one makes up for it.

use std::collections::BTreeSet;

use futures_util::{StreamExt, TryStreamExt};
use relay_bridge::internals::broker::{BrokerError, Detail, Offsets, SeekPosition};
use relay_bridge::internals::model::{Destination, Message};
use relay_bridge::sim::{Generation, Options, Sim};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::{client, stream_name};
use crate::contract::testbed::*;
use crate::support::servers::Signal;
use crate::support::{BridgeSetup, Cluster, Kind, Server, TEST_TIMEOUT, TestBroker, eventually};

async fn stored_events(
    session: &Session,
    events: &Destination,
) -> relay_bridge::internals::broker::Result<Vec<u32>> {
    let log = session.log().unwrap();
    let end = log.offsets(events, SeekPosition::End).await?;
    let events = log.read(events, &Offsets::default(), &end, Detail::Whole).await?;
    events.map_ok(|stored| number(&stored)).try_collect().await
}

async fn connections(server: &Server, expected: u64) {
    let count = async || server.nats_report("/connz").await.unwrap()["num_connections"] == expected;
    eventually(&format!("{expected} connections"), TEST_TIMEOUT, count).await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn an_idle_session_ends_with_its_server() {
    for (signal, cause) in [
        (Signal::SIGKILL, "connection to NATS was lost"),
        (Signal::SIGUSR2, "shutting down"),
        (Signal::SIGSTOP, "connection to NATS was lost"),
    ] {
        let server = Server::start(Kind::Nats).await;
        let session = ContractTestbed::on(server.broker()).session().await;
        server.signal(signal);
        let error = soon(session.failed()).await;
        assert!(error.to_string().contains(cause), "{signal}: {error}");
    }
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn nothing_is_sent_over_a_second_connection() {
    let server = Server::start(Kind::Nats).await;
    let (proxy, url) = server.proxy().await;
    let bed = ContractTestbed::on(TestBroker::at(Kind::Nats, url));
    let names = bed.config.destinations.clone();
    let session = bed.session().await;
    fill(&session, &names.events, [0]).await;

    let ever_connected = async || {
        let report = server.nats_report("/varz").await.unwrap();
        report["total_connections"].as_u64().unwrap()
    };
    let before = ever_connected().await;
    proxy.black_hole();
    let large = |n| Message { body: format!("{n:0>500}").repeat(1000).into(), ..event(n) };
    let mut pending: Vec<_> = (1..100).map(|n| session.publish(&names.events, large(n))).collect();
    assert!(waits(&mut pending[0]).await);
    proxy.cut();
    proxy.heal();
    for publish in pending {
        assert!(matches!(soon(publish).await, Err(BrokerError::Unavailable(_))));
    }

    assert_eq!(stored_events(&bed.session().await, &names.events).await.unwrap(), [0]);
    connections(&server, 0).await;
    // The new session, and its question about the backlog's permissions.
    assert_eq!(ever_connected().await, before + 2);
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn closing_hangs_up_and_sends_nothing_that_is_queued() {
    let server = Server::start(Kind::Nats).await;
    let bed = ContractTestbed::on(server.broker());
    let names = bed.config.destinations.clone();
    let session = bed.session().await;
    let queued = session.publish(&names.events, event(1));
    session.close().await;
    assert!(queued.await.is_err());
    connections(&server, 0).await;
    assert!(stored_events(&bed.session().await, &names.events).await.unwrap().is_empty());
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_deleted_stream_ends_an_idle_session_and_is_made_again() {
    let bed = ContractTestbed::new(Kind::Nats).await;
    let names = bed.config.destinations.clone();
    let session = bed.session().await;
    let name = stream_name(&bed, "EVENTS");
    client(&bed).await.delete_stream(&name).await.unwrap();
    let error = soon(session.failed()).await.to_string();
    assert!(error.contains(&format!("{name} was deleted")), "{error}");
    assert!(session.publish(&names.events, event(1)).await.is_err());
    fill(&bed.session().await, &names.events, [1]).await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_deleted_consumer_ends_the_session() {
    let bed = ContractTestbed::new(Kind::Nats).await;
    let names = bed.config.destinations.clone();
    let (session, _lease) = bed.leader().await;
    let mut commands = session.consume(&names.commands, 10).await.unwrap();
    fill(&session, &names.commands, [1]).await;
    assert_eq!(delivered(&mut commands, 1).await, [1]);

    let stream = stream_name(&bed, "OUTBOUND");
    let consumer = format!("relay-bridge-{stream}");
    client(&bed).await.delete_consumer_from_stream(consumer, stream).await.unwrap();
    assert!(soon(commands.deliveries.next()).await.unwrap().is_err());
    soon(session.failed()).await;
    let mut commands = bed.session().await.consume(&names.commands, 10).await.unwrap();
    assert_eq!(delivered(&mut commands, 1).await, [1]);
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_command_that_went_elsewhere_is_noticed() {
    // By the next command, or on an idle queue by the heartbeat.
    for count in [2, 1] {
        let bed = ContractTestbed::new(Kind::Nats).await;
        let names = bed.config.destinations.clone();
        let (session, _lease) = bed.leader().await;
        let mut commands = session.consume(&names.commands, 10).await.unwrap();
        fill(&session, &names.commands, 0..count).await;
        let stream = stream_name(&bed, "OUTBOUND");
        let pull = format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.relay-bridge-{stream}");
        let other = client(&bed).await.client();
        let request = async_nats::Request::new().inbox(other.new_inbox());
        assert_eq!(other.send_request(pull, request).await.unwrap().payload, "0");

        assert!(soon(commands.deliveries.next()).await.unwrap().is_err());
        soon(session.failed()).await;
        let mut commands = bed.session().await.consume(&names.commands, 10).await.unwrap();
        assert_eq!(delivered(&mut commands, 1).await, [0]);
    }
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_command_with_unreadable_headers_holds_up_no_other() {
    let bed = ContractTestbed::new(Kind::Nats).await;
    let names = bed.config.destinations.clone();
    let mut session = bed.session().await;
    fill(&session, &names.commands, 0..200).await;
    let mut sender = TcpStream::connect(&bed.config.servers[0]).await.unwrap();
    let mut script = b"CONNECT {\"headers\":true,\"verbose\":false}\r\n".to_vec();
    let lines = [&b"My Trace: 1"[..], b"Folded: a\r\n b", b"Name: Zo\xeb", b"Plain: 1"];
    for (body, line) in (200..).zip(lines) {
        let headers = [b"NATS/1.0\r\n", line, b"\r\n\r\n"].concat();
        let (subject, size) = (&bed.config.destinations.commands, headers.len());
        script.extend(format!("HPUB {subject} {size} {}\r\n", size + 3).bytes());
        script.extend(headers.into_iter().chain(format!("{body}\r\n").bytes()));
    }
    sender.write_all(&script).await.unwrap();
    let end =
        async || session.log().unwrap().offsets(&names.commands, SeekPosition::End).await.unwrap();
    eventually("the commands", TEST_TIMEOUT, async || end().await == Offsets::single(205)).await;

    for _each_unreadable in 0..2 {
        let mut commands = session.consume(&names.commands, 1000).await.unwrap();
        while soon(commands.deliveries.next()).await.unwrap().is_ok() {}
        session = bed.session().await;
    }
    let mut commands = session.consume(&names.commands, 1000).await.unwrap();
    let expected = Vec::from_iter((0..200).chain([201, 203, 200, 202]));
    assert_eq!(delivered(&mut commands, 204).await, expected);
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_session_opens_on_whichever_server_answers() {
    let (frozen, working) = tokio::join!(Server::start(Kind::Nats), Server::start(Kind::Nats));
    let stopped = Server::stopped(Kind::Nats, Default::default());
    frozen.freeze();
    let url = Kind::Nats.url([&frozen, &stopped, &working].map(Server::port));
    let bed = ContractTestbed::on(TestBroker::at(Kind::Nats, url));
    let names = bed.config.destinations.clone();
    for n in 0..5 {
        fill(&bed.session().await, &names.events, [n]).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn every_confirmed_event_outlives_the_streams_leader_once() {
    const COUNT: u32 = 3000;
    let mut cluster = Cluster::start(Kind::Nats).await;
    let bed = ContractTestbed::on(TestBroker::at(Kind::Nats, cluster.url()));
    let names = bed.config.destinations.clone();
    let reopen =
        async || eventually("a session", TEST_TIMEOUT, async || open(&bed.config).await).await;
    let mut session = reopen().await;
    let stream = client(&bed).await.get_stream(stream_name(&bed, "EVENTS")).await.unwrap();
    let info = stream.cached_info();
    assert_eq!(info.config.num_replicas, 3);
    let mut leader = info.cluster.as_ref().unwrap().leader.clone();

    let mut unconfirmed = BTreeSet::from_iter(0..COUNT);
    while !unconfirmed.is_empty() {
        let window = unconfirmed.iter().take(100);
        let window: Vec<_> =
            window.map(|n| (*n, session.publish(&names.events, event(n)))).collect();
        if let Some(name) = leader.take_if(|_| unconfirmed.len() < 2000) {
            let is_leader = |node: &&mut Server| name.ends_with(&node.port().to_string());
            cluster.nodes.iter_mut().find(is_leader).unwrap().kill();
        }
        for (n, publish) in window {
            match tokio::time::timeout(relay_bridge::internals::broker::LONGEST_WRITE, publish)
                .await
            {
                Ok(Ok(_)) => drop(unconfirmed.remove(&n)),
                Ok(Err(BrokerError::Unavailable(_))) | Err(_) => {
                    session.close().await;
                    session = reopen().await;
                    break;
                }
                Ok(Err(error)) => panic!("{error}"),
            }
        }
    }
    let read = async || stored_events(&reopen().await, &names.events).await;
    let mut stored = eventually("the events", TEST_TIMEOUT, read).await;
    stored.sort_unstable();
    assert!(stored == Vec::from_iter(0..COUNT), "{} stored", stored.len());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs NATS"]
async fn a_replicated_queue_is_read_in_many_batches() {
    let cluster = Cluster::start(Kind::Nats).await;
    // The first batch ends on its count, the later ones on their size.
    let sizes = Vec::from_iter(std::iter::repeat_n(1, 5000).chain([300_000; 20]));
    // A new cluster may still be electing leaders. A failed write is in doubt, so each attempt has
    // a prefix of its own.
    let (bed, session) = eventually("a full queue", TEST_TIMEOUT, async || {
        let bed = ContractTestbed::on(TestBroker::at(Kind::Nats, cluster.url()));
        let (session, commands) = (open(&bed.config).await?, &bed.config.destinations.commands);
        let writes = sizes.iter().map(|size| {
            let message = Message { body: vec![b' '; *size].into(), ..Message::default() };
            session.publish(commands, message)
        });
        let writes = futures_util::stream::iter(writes).buffered(100);
        soon(writes.try_collect::<Vec<_>>()).await?;
        Ok::<_, BrokerError>((bed, session))
    })
    .await;

    let mut commands = session.consume(&bed.config.destinations.commands, 10_000).await.unwrap();
    let deliveries = take(&mut commands.deliveries, sizes.len()).await;
    let bodies = deliveries.iter().map(|delivery| &delivery.stored.message.body);
    assert!(bodies.map(|body| body.len()).eq(sizes));
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_failed_dead_letter_count_does_not_depose_the_leader() {
    let server = Server::start(Kind::Nats).await;
    let sim = Sim::start(Options::quiet(Generation::Current)).unwrap();
    let setup = BridgeSetup::new(&sim, &server.broker()).set("broker.prefix", "relay");
    let bridge = setup.lead().await;
    let counted = async || bridge.status().await["dead_letters"] == 0;
    eventually("a count", TEST_TIMEOUT, counted).await;

    let config = server.dir().join("nats.conf");
    let unanswered = r#"mappings { "$JS.API.STREAM.INFO.RELAY_DEAD_LETTERS": nowhere }"#;
    let before = std::fs::read_to_string(&config).unwrap();
    std::fs::write(&config, format!("{before}\n{unanswered}\n")).unwrap();
    server.signal(Signal::SIGHUP);
    eventually("the count to fail", TEST_TIMEOUT, async || {
        bridge.log().contains("RELAY_DEAD_LETTERS")
    })
    .await;
    let status = bridge.status().await;
    assert_eq!(status["role"], "leader");
    assert!(status["ready"] == true && status["dead_letters"].is_null());
}
