//! Looking at events and results without taking them: watching, and reading by position.

use futures_util::TryStreamExt;
use jiff::{SignedDuration, Timestamp};
use relay_bridge::internals::broker::{Detail, Log, Offsets, SeekPosition, Stored};
use relay_bridge::internals::model::{Destination, Message};

use super::on_every_adapter;
use super::testbed::*;
use crate::support::{TEST_TIMEOUT, eventually};

on_every_adapter!(
    every_watcher_gets_what_is_published_later,
    a_log_is_read_between_offsets,
    a_log_is_read_across_conversations_and_pages,
);

async fn every_watcher_gets_what_is_published_later(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let names = &bed.config.destinations;
    let (writer, reader) = (bed.session().await, bed.session().await);
    for destination in [&names.events, &names.results] {
        fill(&writer, destination, 0..3).await;
        let mut own = writer.watch(destination).await.unwrap();
        let mut other = reader.watch(destination).await.unwrap();
        fill(&writer, destination, 3..6).await;
        assert_eq!(numbers(&take(&mut own, 3).await), [3, 4, 5]);
        assert_eq!(numbers(&take(&mut other, 3).await), [3, 4, 5]);
    }
}

async fn read(
    log: &dyn Log,
    destination: &Destination,
    from: &Offsets,
    until: &Offsets,
    detail: Detail,
) -> Vec<Stored> {
    let messages = log.read(destination, from, until, detail).await.unwrap();
    soon(messages.try_collect()).await.unwrap()
}

async fn a_log_is_read_between_offsets(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let names = &bed.config.destinations;
    let session = bed.session().await;
    assert_eq!(session.log().is_some(), adapter.has_log());
    let Some(log) = session.log() else { return };
    let offsets = async |position| soon(log.offsets(&names.events, position)).await.unwrap();
    let between =
        async |from, until| numbers(&read(log, &names.events, from, until, Detail::Whole).await);

    let (empty_start, empty_end) =
        (offsets(SeekPosition::Start).await, offsets(SeekPosition::End).await);
    assert!(between(&empty_start, &empty_end).await.is_empty());

    fill(&session, &names.events, 0..3).await;
    let middle = offsets(SeekPosition::End).await;
    // Brokers round their times, some to the millisecond.
    let later = Timestamp::now() + SignedDuration::from_millis(10);
    eventually("the clock", TEST_TIMEOUT, async || Timestamp::now() > later).await;
    fill(&session, &names.results, [99]).await;
    fill(&session, &names.events, 3..6).await;
    let (start, end) = (offsets(SeekPosition::Start).await, offsets(SeekPosition::End).await);
    fill(&session, &names.events, [6]).await;

    assert_eq!(between(&start, &middle).await, [0, 1, 2]);
    assert_eq!(between(&middle, &end).await, [3, 4, 5]);
    assert_eq!(between(&empty_end, &end).await, [0, 1, 2, 3, 4, 5]);
    assert!(between(&end, &middle).await.is_empty());

    let nowhere = Offsets::default();
    let beyond = Offsets(end.0.iter().map(|(part, at)| (*part, at + 1000)).collect());
    assert_eq!(between(&nowhere, &beyond).await, Vec::from_iter(0..7));

    let fourth = &read(log, &names.events, &middle, &end, Detail::Whole).await[0];
    let then = offsets(SeekPosition::At(fourth.time.unwrap())).await;
    assert_eq!(between(&then, &end).await, [3, 4, 5]);
    let long_ago = offsets(SeekPosition::At(Timestamp::UNIX_EPOCH)).await;
    assert_eq!(between(&long_ago, &middle).await, [0, 1, 2]);
    let tomorrow = offsets(SeekPosition::At(later + SignedDuration::from_hours(24))).await;
    assert_eq!(tomorrow, offsets(SeekPosition::End).await);

    let results_end = log.offsets(&names.results, SeekPosition::End).await.unwrap();
    let results = read(log, &names.results, &nowhere, &results_end, Detail::Whole).await;
    assert_eq!(numbers(&results), [99]);
}

async fn a_log_is_read_across_conversations_and_pages(adapter: Adapter) {
    const COUNT: u32 = 5000;
    let bed = ContractTestbed::new(adapter).await;
    let names = &bed.config.destinations;
    let session = bed.session().await;
    assert_eq!(session.log().is_some(), adapter.has_log());
    let Some(log) = session.log() else { return };
    for start in (0..COUNT).step_by(250) {
        let batch = (start..start + 250).map(|n| {
            let order_key = Some(format!("conversation-{}", n % 250));
            let message = Message { order_key, body: vec![b' '; 700].into(), ..event(n) };
            session.publish(&names.events, message)
        });
        (soon(futures_util::future::try_join_all(batch)).await).unwrap();
    }

    let end = log.offsets(&names.events, SeekPosition::End).await.unwrap();
    for detail in [Detail::Headers, Detail::Whole] {
        let found = read(log, &names.events, &Offsets::default(), &end, detail).await;
        let mut last = std::collections::HashMap::new();
        let mut ids = Vec::new();
        for stored in found {
            let position = stored.position.unwrap();
            assert!(last.insert(position.partition, position.offset) < Some(position.offset));
            assert!(detail == Detail::Headers || stored.message.body.len() == 700);
            ids.push(stored.message.attributes.unwrap().id.parse::<u32>().unwrap());
        }
        ids.sort_unstable();
        assert_eq!(ids, Vec::from_iter(0..COUNT));
    }
}
