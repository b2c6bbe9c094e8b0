//! When the bridge refuses to start, and how it stops.

use relay_bridge::bridge::state::State;
use relay_bridge::broker::Session;
use relay_bridge::config::BrokerConfig;
use relay_bridge::sim::Generation::{Current, Cursor};
use relay_bridge::sim::{Effect, Fault, Route, WEBHOOK_SECRET};

use super::assert_stops;
use crate::contract::rig::open;
use crate::inbound::stage::Stage;
use crate::support::ports::free_port;
use crate::support::{Kind, Setup, on_every_broker};

async fn assert_exits_with(setup: &Setup, words: &str) {
    let mut bridge = setup.start();
    assert_eq!(bridge.wait_exit().await.code(), Some(1));
    assert!(bridge.log().contains(words), "{words}");
}

on_every_broker!(a_prefix_refuses_another_relay);

async fn a_prefix_refuses_another_relay(kind: Kind) {
    let stage = Stage::on(kind, Current).await;
    let config = BrokerConfig::from_url(&stage.broker.url, &stage.broker.prefix).unwrap();
    let session = Session::new(open(&config).await.unwrap());
    let mut lease = session.election().lease("earlier").await.unwrap();
    lease.acquire().await.unwrap();
    let state = State::load(&session).await.unwrap();
    state.claim("https://relay.example").await.unwrap();
    lease.release().await.unwrap();
    session.close().await;

    stage.say(1);
    assert_exits_with(&stage.setup, "serves the Relay at https://relay.example").await;
    assert_eq!(stage.agent.counts().delivered, 0);
}

#[tokio::test]
async fn if_no_agent_can_start_the_bridge_exits_with_the_cause() {
    let stage = Stage::on_sqlite(Current).await;
    let setup = || stage.setup.clone();
    assert_exits_with(&setup().env("RELAY_AGENT_TOKEN", "rly_live_wrong"), "401").await;
    assert_exits_with(
        &setup().set("relay.transport", "poll"),
        "no `poll` transport",
    )
    .await;
    stage
        .agent
        .add_webhook(stage.sim.url(), WEBHOOK_SECRET)
        .unwrap();
    assert_exits_with(&setup(), "has a webhook").await;
}

#[tokio::test]
async fn sigterm_ends_a_bridge_whose_broker_never_came() {
    let stage = Stage::on_sqlite(Current).await;
    let stop = async |kind: Kind| {
        let mut bridge = stage
            .setup
            .clone()
            .set("broker.url", kind.url([free_port()]))
            .start();
        bridge.wait_not_ready("broker").await;
        assert_stops(&mut bridge).await;
    };
    tokio::join!(stop(Kind::Kafka), stop(Kind::Nats), stop(Kind::RabbitMq));
}

#[tokio::test]
async fn sigterm_hands_over_although_relay_hangs() {
    let stage = Stage::on_sqlite(Cursor).await;
    let mut bridge = stage.pulling().await;
    stage.say_and_wait(3).await;
    stage.sim.inject(Fault::new(Route::Any, Effect::Hang));
    assert_stops(&mut bridge).await;
    assert!(stage.saved("recent").is_some(), "no last checkpoint");
}
