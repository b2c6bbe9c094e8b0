//! Opening, preparing, inspecting and closing.

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use relay_bridge::internals::broker::{self, BrokerError, Prepared};
use relay_bridge::internals::config::BrokerConfig;
use relay_bridge::internals::util::Problem;

use super::on_every_adapter;
use super::testbed::*;
use crate::support::{Kind, on_every_server, ports::free_port};

on_every_adapter!(
    only_prepare_creates_and_only_when_allowed,
    several_may_prepare_at_once,
    closing_fails_every_open_call,
);
on_every_server!(a_broker_that_is_down_is_unavailable);

async fn failed_checks(bed: &ContractTestbed) -> Vec<Problem> {
    let connection = bed.connect().await.unwrap();
    let checks = connection.inspect(&bed.all_destinations()).await.unwrap();
    assert!(!checks.is_empty());
    Vec::from_iter(checks.into_iter().filter_map(|check| check.outcome.err()))
}

async fn only_prepare_creates_and_only_when_allowed(adapter: Adapter) {
    let mut bed = ContractTestbed::new(adapter).await;
    let events = &bed.config.destinations.events.clone();
    assert_eq!(failed_checks(&bed).await, []);

    bed.config.create = false;
    assert_ne!(failed_checks(&bed).await, []);
    let missing = setup_problem(bed.try_session().await);
    assert!(!missing.fix.is_empty());
    if let Adapter::Real(_) = adapter {
        let requirements = broker::requirements(&bed.config, &bed.all_destinations());
        assert!(!requirements.unwrap().is_empty());
    }

    bed.config.create = true;
    fill(&bed.session().await, events, [1]).await;

    bed.config.create = false;
    assert_eq!(failed_checks(&bed).await, []);
    fill(&bed.session().await, events, [2]).await;
}

async fn several_may_prepare_at_once(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let events = &bed.config.destinations.events;
    let prepare = async |_| {
        let connection = bed.connect().await?;
        let Prepared { broker, warnings } = connection.prepare(&bed.all_destinations()).await?;
        assert_eq!(warnings, [], "what it creates is sound");
        assert!(broker.routes(events, "message.received"));
        broker.publish(events, event(fastrand::u64(..))).await
    };
    soon(try_join_all((0..4).map(prepare))).await.unwrap();
}

async fn closing_fails_every_open_call(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let names = &bed.config.destinations;
    let _leader = bed.leader().await;
    let session = bed.session().await;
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
    assert!(soon(session.count_dead_letters(&names.dead_letters)).await.is_err());
    soon(session.failed()).await;
    soon(session.close()).await;
}

async fn a_broker_that_is_down_is_unavailable(kind: Kind) {
    let config = BrokerConfig::from_url(&kind.url([free_port()]), "relay").unwrap();
    let outcome = soon(broker::connect(&config)).await.map(drop);
    assert!(matches!(outcome, Err(BrokerError::Unavailable(_))), "{outcome:?}");
}
