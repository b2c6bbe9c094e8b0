//! Opening, preparing, inspecting and closing.

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use relay_bridge::broker::{self, BrokerError, Destination};
use relay_bridge::config::BrokerConfig;

use super::rig::*;
use crate::support::{Kind, on_every_broker, on_every_server, ports::free_port};

on_every_broker!(
    only_prepare_creates_and_only_when_allowed,
    several_may_prepare_at_once,
    closing_fails_every_open_call,
);
on_every_server!(a_broker_that_is_down_is_unavailable);

async fn only_prepare_creates_and_only_when_allowed(kind: Kind) {
    let rig = Rig::new(kind).await;
    let failed_checks = async |config| {
        let checks = broker::connect(config).await.unwrap().inspect().await;
        let checks = checks.unwrap();
        assert!(!checks.is_empty());
        Vec::from_iter(checks.into_iter().filter_map(|check| check.outcome.err()))
    };
    let mut forbidden = rig.config.clone();
    forbidden.create = false;

    assert_eq!(failed_checks(&rig.config).await, []);
    assert_ne!(failed_checks(&forbidden).await, []);
    let missing = setup_problem(open(&forbidden).await);
    assert!(!missing.fix.is_empty());
    assert!(!broker::requirements(&forbidden).is_empty());

    fill(&rig.session().await, Destination::Events, [1]).await;
    assert_eq!(failed_checks(&forbidden).await, []);
    fill(&open(&forbidden).await.unwrap(), Destination::Events, [2]).await;
}

async fn several_may_prepare_at_once(kind: Kind) {
    let rig = Rig::new(kind).await;
    let prepare = async |_| {
        let session = broker::connect(&rig.config).await?;
        assert_eq!(session.prepare().await?, [], "what it creates is sound");
        assert!(session.routes("message.received"));
        session
            .publish(Destination::Events, event(fastrand::u64(..)))
            .await
    };
    soon(try_join_all((0..4).map(prepare))).await.unwrap();
}

async fn closing_fails_every_open_call(kind: Kind) {
    let rig = Rig::new(kind).await;
    let _leader = rig.leader().await;
    let session = rig.session().await;
    let mut events = session.watch(Destination::Events).await.unwrap();
    let mut lease = session.lease("standby").await.unwrap();
    let close = async {
        assert!(waits(session.broken()).await, "broken while healthy");
        session.close().await;
    };
    let open_calls = async { tokio::join!(events.next(), lease.acquire(), close) };
    let (watched, acquired, ()) = soon(open_calls).await;
    assert!(!matches!(watched, Some(Ok(_))));
    assert!(acquired.is_err());

    let late = soon(session.publish(Destination::Events, event(1))).await;
    assert!(matches!(late, Err(BrokerError::Unavailable(_))), "{late:?}");
    assert!(soon(session.count_dead_letters()).await.is_err());
    soon(session.broken()).await;
    soon(session.close()).await;
}

async fn a_broker_that_is_down_is_unavailable(kind: Kind) {
    let config = BrokerConfig::from_url(&kind.url([free_port()]), "relay").unwrap();
    let outcome = soon(broker::connect(&config)).await.map(drop);
    assert!(
        matches!(outcome, Err(BrokerError::Unavailable(_))),
        "{outcome:?}"
    );
}
