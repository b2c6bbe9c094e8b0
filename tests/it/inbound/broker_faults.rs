//! One private server of each kind, broken in one way after another.

use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions};
use rdkafka::client::DefaultClientContext;
use relay_bridge::sim::Generation::Current;

use super::testbed::{InboundTestbed, options};
use crate::support::{Bridge, Kind, Options, Server, TestBroker, on_every_server};

on_every_server!(nothing_is_acknowledged_that_the_broker_does_not_hold);

async fn nothing_is_acknowledged_that_the_broker_does_not_hold(kind: Kind) {
    let mut server = Server::stopped(kind, Options::default());
    let bed = InboundTestbed::new(options(Current), server.broker());

    println!("the bridge starts before the broker");
    bed.say(5);
    let mut bridge = bed.setup.start();
    bridge.wait_not_ready("broker").await;
    server.restart().await;
    bed.acknowledged().await;

    println!("the broker is frozen");
    server.freeze();
    withheld(&bed, &bridge).await;
    server.thaw();
    bed.acknowledged().await;

    println!("the broker stops, and the bridge is killed");
    server.stop().await;
    withheld(&bed, &bridge).await;
    bridge.kill();
    bridge.restart();
    server.restart().await;
    bed.assert_exact_but_for(20).await;

    tokio::join!(the_link_fails(&server), the_destination_is_deleted(&server));

    println!("SIGTERM finds the broker frozen");
    bridge.wait_role("leader").await;
    server.freeze();
    bed.say(3);
    crate::leadership::assert_stops(&mut bridge).await;
}

/// Ten events get no acknowledgement, from now until the bridge has given the session up.
async fn withheld(bed: &InboundTestbed, bridge: &Bridge) {
    bed.say(10);
    bridge.wait_not_ready("broker").await;
    assert_eq!(bed.agent.counts().pending(), 10);
}

async fn the_link_fails(server: &Server) {
    let (proxy, url) = server.proxy().await;
    let bed = InboundTestbed::new(options(Current), server.broker());
    let bridge = bed.setup.clone().set("broker.url", url).lead().await;
    bed.say_and_wait(5).await;

    println!("acknowledgements come after the timeout");
    proxy.delay_replies(Duration::from_secs(60));
    withheld(&bed, &bridge).await;
    proxy.heal();
    bed.acknowledged().await;

    println!("the link is a black hole");
    bridge.wait_role("leader").await;
    proxy.black_hole();
    withheld(&bed, &bridge).await;
    proxy.heal();
    bed.assert_exact_but_for(20).await;
}

async fn the_destination_is_deleted(server: &Server) {
    let bed = InboundTestbed::new(options(Current), server.broker());
    let _bridge = bed.pulling().await;
    bed.say_and_wait(5).await;
    println!("the events' destination is deleted");
    delete_events(&bed.broker).await;
    let said = bed.say_and_wait(10).await;
    let stored = bed.stored().await;
    for event in said {
        assert!(stored.iter().any(|record| record.body == event.body));
    }
}

async fn delete_events(broker: &TestBroker) {
    let name = format!("{}.events", broker.prefix);
    match broker.kind {
        Kind::Kafka => {
            let admin: AdminClient<DefaultClientContext> = rdkafka::ClientConfig::new()
                .set("bootstrap.servers", broker.url.trim_start_matches("kafka://"))
                .create()
                .unwrap();
            let options = AdminOptions::new().operation_timeout(Some(Duration::from_secs(30)));
            admin.delete_topics(&[&name], &options).await.unwrap().remove(0).unwrap();
        }
        Kind::Nats => {
            let streams =
                async_nats::jetstream::new(async_nats::connect(&broker.url).await.unwrap());
            streams.delete_stream(name.to_uppercase().replace(['.', '-'], "_")).await.unwrap();
        }
        Kind::RabbitMq => {
            let connection =
                lapin::Connection::connect(&broker.url, Default::default()).await.unwrap();
            let channel = connection.create_channel().await.unwrap();
            channel.queue_delete(name.as_str().into(), Default::default()).await.unwrap();
        }
        Kind::Sqlite => unreachable!("it has no server"),
    }
}
