//! When the bridge refuses to start, and how it stops.

use relay_bridge::internals::bridge::State;
use relay_bridge::internals::broker::Session;
use relay_bridge::internals::config::BrokerConfig;
use relay_bridge::sim::Generation::{Current, Cursor};
use relay_bridge::sim::{Effect, Fault, Route, WEBHOOK_SECRET};

use super::assert_stops;
use crate::contract::testbed::open;
use crate::inbound::testbed::InboundTestbed;
use crate::support::ports::free_port;
use crate::support::{BridgeSetup, Kind, on_every_broker};

async fn assert_exits_with(setup: &BridgeSetup, words: &str) {
    let mut bridge = setup.start();
    assert_eq!(bridge.wait_exit().await.code(), Some(1));
    assert!(bridge.log().contains(words), "{words}");
}

on_every_broker!(a_prefix_refuses_another_relay);

async fn a_prefix_refuses_another_relay(kind: Kind) {
    let bed = InboundTestbed::on(kind, Current).await;
    let config = BrokerConfig::from_url(&bed.broker.url, &bed.broker.prefix).unwrap();
    let session = Session::new(open(&config).await.unwrap());
    let mut lease = session.election().lease("earlier").await.unwrap();
    lease.acquire().await.unwrap();
    let state = State::load(&session).await.unwrap();
    state.claim("https://relay.example").await.unwrap();
    lease.release().await.unwrap();
    session.close().await;

    bed.say(1);
    assert_exits_with(&bed.setup, "serves the Relay at https://relay.example").await;
    assert_eq!(bed.agent.counts().delivered, 0);
}

#[tokio::test]
async fn if_no_agent_can_start_the_bridge_exits_with_the_cause() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let setup = || bed.setup.clone();
    assert_exits_with(&setup().env("RELAY_AGENT_TOKEN", "rly_live_wrong"), "401").await;
    assert_exits_with(&setup().set("relay.transport", "poll"), "no `poll` transport").await;
    bed.agent.add_webhook(bed.sim.url(), WEBHOOK_SECRET).unwrap();
    assert_exits_with(&setup(), "has a webhook").await;
}

#[tokio::test]
async fn sigterm_ends_a_bridge_whose_broker_never_came() {
    let bed = InboundTestbed::on_sqlite(Current).await;
    let stop = async |kind: Kind| {
        let mut bridge = bed.setup.clone().set("broker.url", kind.url([free_port()])).start();
        bridge.wait_not_ready("broker").await;
        assert_stops(&mut bridge).await;
    };
    tokio::join!(stop(Kind::Kafka), stop(Kind::Nats), stop(Kind::RabbitMq));
}

#[tokio::test]
async fn sigterm_hands_over_although_relay_hangs() {
    let bed = InboundTestbed::on_sqlite(Cursor).await;
    let mut bridge = bed.pulling().await;
    bed.say_and_wait(3).await;
    bed.sim.inject(Fault::new(Route::Any, Effect::Hang));
    assert_stops(&mut bridge).await;
    assert!(bed.saved("recent").is_some(), "no last checkpoint");
}
