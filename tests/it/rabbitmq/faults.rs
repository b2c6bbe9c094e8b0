//! Servers that restart, die, fall silent, run out of room, or time a consumer out.

use std::collections::HashSet;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use relay_bridge::internals::broker::{BrokerError, LEASE_DURATION, LONGEST_WRITE};
use relay_bridge::internals::model::Message;

use super::client::*;
use crate::contract::testbed::*;
use crate::support::{Cluster, Kind, Options, Server, TEST_TIMEOUT, TestBroker, eventually};

#[track_caller]
fn outage(error: BrokerError) -> String {
    assert!(matches!(error, BrokerError::Unavailable(_)), "{error:?}");
    error.to_string()
}

fn padded(number: u32, size: usize) -> Message {
    Message { body: vec![b' '; size].into(), ..message(number) }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn nothing_confirmed_is_lost_when_connections_close_or_the_server_restarts_or_dies() {
    let mut server = Server::start(Kind::RabbitMq).await;
    let bed = ContractTestbed::on(server.broker());
    let names = bed.config.destinations.clone();
    fill(&bed.session().await, &names.commands, 0..3).await;
    for restarts in [false, true] {
        let (session, _lease) = bed.leader().await;
        session.save_state("cursor", "7".into()).await.unwrap();
        let mut commands = session.consume(&names.commands, 10).await.unwrap();
        assert_eq!(delivered(&mut commands, 3).await, [0, 1, 2]);
        match restarts {
            true => server.restart().await,
            false => drop(server.rabbitmqctl(&["close_all_connections", "test"]).await),
        }
        outage(soon(session.failed()).await);
        assert!(soon(commands.deliveries.next()).await.unwrap().is_err());
    }

    let (session, _lease) = bed.leader().await;
    let publish = |n| {
        let pending = session.publish(&names.inbox, padded(n, 100_000));
        async move { pending.await.map(|_| n.to_string()) }
    };
    let mut open: FuturesUnordered<_> = (0..20).map(publish).collect();
    let mut confirmed = HashSet::from([next(&mut open).await]);
    open.extend((20..400).map(publish));
    server.kill();
    while let Some(outcome) = soon(open.next()).await {
        confirmed.extend(outcome.map_err(outage));
    }
    session.close().await;

    server.restart().await;
    let (session, _lease) = bed.leader().await;
    assert_eq!(session.load_state().await.unwrap().values["cursor"], "7");
    let mut commands = session.consume(&names.commands, 10).await.unwrap();
    assert_eq!(delivered(&mut commands, 3).await, [0, 1, 2]);
    let mut inbox = session.consume(&names.inbox, 1000).await.unwrap();
    while !confirmed.is_empty() {
        confirmed.remove(&next(&mut inbox.deliveries).await.stored.message.id.unwrap());
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn silence_an_alarm_and_the_servers_limits_each_end_the_session() {
    let options = Options::default()
        .config("max_message_size = 65536")
        .config("consumer_timeout = 2000")
        .file("advanced.config", "[{rabbit, [{channel_tick_interval, 200}]}].");
    let server = Server::start_with(Kind::RabbitMq, options).await;
    an_oversize_message_is_refused_the_second_time(&server).await;
    an_alarm_fails_the_open_publish(&server).await;
    the_consumer_timeout_loses_no_command(&server).await;
    a_silent_link_is_noticed_at_both_ends(&server).await;
}

async fn an_oversize_message_is_refused_the_second_time(server: &Server) {
    let bed = ContractTestbed::on(server.broker());
    let names = bed.config.destinations.clone();
    let session = bed.session().await;
    let around = [message(0), padded(1, 3_000_000), message(2)];
    let [_, large, _] = around.map(|message| session.publish(&names.inbox, message));
    outage(soon(large).await.unwrap_err());
    session.close().await;

    let session = bed.session().await;
    assert_eq!(session.size_limit(&names.inbox).unwrap(), 65536);
    let again = session.publish(&names.inbox, padded(1, 3_000_000)).await;
    assert!(matches!(again, Err(BrokerError::Refused(_))), "{again:?}");
    session.publish(&names.inbox, padded(3, 65536)).await.unwrap();
}

async fn an_alarm_fails_the_open_publish(server: &Server) {
    let bed = ContractTestbed::on(server.broker());
    let names = bed.config.destinations.clone();
    let session = bed.session().await;
    server.rabbitmqctl(&["set_vm_memory_high_watermark", "0.00001"]).await;
    let blocked = async || session.publish(&names.events, event(1)).await.err();
    let cause = outage(eventually("the alarm", TEST_TIMEOUT, blocked).await);
    assert!(cause.contains("memory"), "{cause}");
    soon(session.close()).await;

    server.rabbitmqctl(&["set_vm_memory_high_watermark", "0.6"]).await;
    let stored = async || open(&bed.config).await?.publish(&names.events, event(2)).await;
    eventually("the alarm to clear", TEST_TIMEOUT, stored).await;
}

async fn the_consumer_timeout_loses_no_command(server: &Server) {
    let bed = ContractTestbed::on(server.broker());
    let names = bed.config.destinations.clone();
    // The bridge's own queues override the server's timeout.
    let quorum = [("x-queue-type", text("quorum"))];
    declare(&connect(&server.url()).await, names.commands.name(), &quorum).await;
    let unaffected = bed.leader().await;
    fill(&unaffected.0, &names.inbox, [9]).await;
    let mut inbox = unaffected.0.consume(&names.inbox, 10).await.unwrap();
    assert_eq!(delivered(&mut inbox, 1).await, [9]);

    fill(&unaffected.0, &names.commands, 0..3).await;
    for _ in 0..2 {
        let session = bed.session().await;
        let mut commands = session.consume(&names.commands, 10).await.unwrap();
        assert_eq!(delivered(&mut commands, 3).await, [0, 1, 2]);
        let cause = outage(soon(session.failed()).await);
        assert!(cause.contains("timed out"), "{cause}");
        session.close().await;
    }
    step_down(unaffected).await;
}

async fn a_silent_link_is_noticed_at_both_ends(server: &Server) {
    let (proxy, url) = server.proxy().await;
    let mut bed = ContractTestbed::on(TestBroker::at(Kind::RabbitMq, url));
    let names = bed.config.destinations.clone();
    let (session, mut lease) = bed.leader().await;
    proxy.black_hole();
    let unconfirmed = session.publish(&names.events, event(1));

    // The silent address comes first, and is passed over.
    bed.config.servers.push(format!("127.0.0.1:{}", server.port()));
    let (renewed, _successor) = tokio::join!(soon(lease.renew()), bed.leader());
    outage(renewed.unwrap_err());
    outage(soon(unconfirmed).await.unwrap_err());
    soon(session.close()).await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn the_lease_the_state_and_the_commands_outlast_the_leaders_node() {
    let mut cluster = Cluster::start(Kind::RabbitMq).await;
    let mut bed = ContractTestbed::on(TestBroker::at(Kind::RabbitMq, cluster.url()));
    let names = bed.config.destinations.clone();
    let all = bed.config.servers.clone();
    let (leader, mut lease) = bed.leader().await;
    leader.save_state("cursor", "7".into()).await.unwrap();
    fill(&leader, &names.commands, 0..20).await;
    let mut commands = leader.consume(&names.commands, 100).await.unwrap();
    take(&mut commands.deliveries, 20).await;

    bed.config.servers = all[1..].to_vec();
    let standby = bed.session().await;
    let mut next_lease = standby.lease("standby").await.unwrap();
    let mut acquired = next_lease.acquire();
    assert!(waits(&mut acquired).await, "two leaders");
    lease.renew().await.unwrap();

    cluster.nodes[0].kill();
    assert_eq!(soon(acquired).await.unwrap(), LEASE_DURATION + LONGEST_WRITE);
    assert!(soon(lease.renew()).await.is_err());
    assert_eq!(standby.load_state().await.unwrap().values["cursor"], "7");
    bed.config.servers = all;
    fill(&bed.session().await, &names.commands, [20]).await;
    let mut commands = standby.consume(&names.commands, 100).await.unwrap();
    assert_eq!(delivered(&mut commands, 21).await, Vec::from_iter(0..21));

    // The old node's return must not bring its consumers back.
    cluster.nodes[0].restart().await;
    cluster.wait_all_joined().await;
    soon(next_lease.renew()).await.unwrap();
    fill(&bed.session().await, &names.commands, [21]).await;
    assert_eq!(delivered(&mut commands, 1).await, [21]);
}
