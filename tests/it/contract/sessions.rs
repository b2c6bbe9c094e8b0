//! Opening, preparing, inspecting and closing.

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use relay_bridge::broker::{self, BrokerError, Prepared};
use relay_bridge::config::BrokerConfig;
use relay_bridge::util::problem::Problem;

use super::on_every_adapter;
use super::rig::*;
use crate::support::{Kind, on_every_server, ports::free_port};

on_every_adapter!(
    only_prepare_creates_and_only_when_allowed,
    several_may_prepare_at_once,
    closing_fails_every_open_call,
);
on_every_server!(a_broker_that_is_down_is_unavailable);

async fn failed_checks(rig: &Rig) -> Vec<Problem> {
    let connection = rig.connect().await.unwrap();
    let checks = connection.inspect(&rig.all_destinations()).await.unwrap();
    assert!(!checks.is_empty());
    Vec::from_iter(checks.into_iter().filter_map(|check| check.outcome.err()))
}

async fn only_prepare_creates_and_only_when_allowed(adapter: Adapter) {
    let mut rig = Rig::new(adapter).await;
    let events = &rig.config.destinations.events.clone();
    assert_eq!(failed_checks(&rig).await, []);

    rig.config.create = false;
    assert_ne!(failed_checks(&rig).await, []);
    let missing = setup_problem(rig.try_session().await);
    assert!(!missing.fix.is_empty());
    if let Adapter::Real(_) = adapter {
        let requirements = broker::requirements(&rig.config, &rig.all_destinations());
        assert!(!requirements.unwrap().is_empty());
    }

    rig.config.create = true;
    fill(&rig.session().await, events, [1]).await;

    rig.config.create = false;
    assert_eq!(failed_checks(&rig).await, []);
    fill(&rig.session().await, events, [2]).await;
}

async fn several_may_prepare_at_once(adapter: Adapter) {
    let rig = Rig::new(adapter).await;
    let events = &rig.config.destinations.events;
    let prepare = async |_| {
        let connection = rig.connect().await?;
        let Prepared { broker, warnings } = connection.prepare(&rig.all_destinations()).await?;
        assert_eq!(warnings, [], "what it creates is sound");
        assert!(broker.routes(events, "message.received"));
        broker.publish(events, event(fastrand::u64(..))).await
    };
    soon(try_join_all((0..4).map(prepare))).await.unwrap();
}

async fn closing_fails_every_open_call(adapter: Adapter) {
    let rig = Rig::new(adapter).await;
    let names = &rig.config.destinations;
    let _leader = rig.leader().await;
    let session = rig.session().await;
    let mut events = session.watch(&names.events).await.unwrap();
    let mut lease = session.lease("standby").await.unwrap();
    let close = async {
        assert!(waits(session.failed()).await, "failed while healthy");
        session.close().await;
    };
    let open_calls = async { tokio::join!(events.next(), lease.acquire(), close) };
    let (watched, acquired, ()) = soon(open_calls).await;
    assert!(!matches!(watched, Some(Ok(_))));
    assert!(acquired.is_err());

    let late = soon(session.publish(&names.events, event(1))).await;
    assert!(matches!(late, Err(BrokerError::Unavailable(_))), "{late:?}");
    assert!(
        soon(session.count_dead_letters(&names.dead_letters))
            .await
            .is_err()
    );
    soon(session.failed()).await;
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
