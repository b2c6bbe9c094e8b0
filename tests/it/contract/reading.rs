//! Looking at events and results without taking them: watching, and reading by position.

use futures_util::TryStreamExt;
use jiff::{SignedDuration, Timestamp};
use relay_bridge::broker::Destination::{Events, Results};
use relay_bridge::broker::{Detail, Log, Mark, Message, Moment, Stored};

use super::rig::*;
use crate::support::{Kind, PATIENCE, eventually, on_every_broker};

on_every_broker!(
    every_watcher_gets_what_is_published_later,
    a_log_is_read_between_marks,
    a_log_is_read_across_conversations_and_pages,
);

async fn every_watcher_gets_what_is_published_later(kind: Kind) {
    let rig = Rig::new(kind).await;
    let (writer, reader) = (rig.session().await, rig.session().await);
    for destination in [Events, Results] {
        fill(&writer, destination, 0..3).await;
        let mut own = writer.watch(destination).await.unwrap();
        let mut other = reader.watch(destination).await.unwrap();
        fill(&writer, destination, 3..6).await;
        assert_eq!(numbers(&take(&mut own, 3).await), [3, 4, 5]);
        assert_eq!(numbers(&take(&mut other, 3).await), [3, 4, 5]);
    }
}

async fn events(log: &dyn Log, from: &Mark, until: &Mark, detail: Detail) -> Vec<Stored> {
    let messages = log.read(Events, from, until, detail).await.unwrap();
    soon(messages.try_collect()).await.unwrap()
}

async fn a_log_is_read_between_marks(kind: Kind) {
    let rig = Rig::new(kind).await;
    let session = rig.session().await;
    assert_eq!(session.log().is_none(), kind == Kind::RabbitMq);
    let Some(log) = session.log() else { return };
    let mark = async |moment| soon(log.mark(Events, moment)).await.unwrap();
    let between = async |from, until| numbers(&events(log, from, until, Detail::Whole).await);

    let (empty_start, empty_end) = (mark(Moment::Start).await, mark(Moment::End).await);
    assert!(between(&empty_start, &empty_end).await.is_empty());

    fill(&session, Events, 0..3).await;
    let middle = mark(Moment::End).await;
    // Brokers round their times, some to the millisecond.
    let later = Timestamp::now() + SignedDuration::from_millis(10);
    eventually("the clock", PATIENCE, async || Timestamp::now() > later).await;
    fill(&session, Results, [99]).await;
    fill(&session, Events, 3..6).await;
    let (start, end) = (mark(Moment::Start).await, mark(Moment::End).await);
    fill(&session, Events, [6]).await;

    assert_eq!(between(&start, &middle).await, [0, 1, 2]);
    assert_eq!(between(&middle, &end).await, [3, 4, 5]);
    assert_eq!(between(&empty_end, &end).await, [0, 1, 2, 3, 4, 5]);
    assert!(between(&end, &middle).await.is_empty());

    let nowhere = Mark::default();
    let beyond = Mark(end.0.iter().map(|(part, at)| (*part, at + 1000)).collect());
    assert_eq!(between(&nowhere, &beyond).await, Vec::from_iter(0..7));

    let fourth = &events(log, &middle, &end, Detail::Whole).await[0];
    let then = mark(Moment::At(fourth.time.unwrap())).await;
    assert_eq!(between(&then, &end).await, [3, 4, 5]);
    let long_ago = mark(Moment::At(Timestamp::UNIX_EPOCH)).await;
    assert_eq!(between(&long_ago, &middle).await, [0, 1, 2]);
    let tomorrow = mark(Moment::At(later + SignedDuration::from_hours(24))).await;
    assert_eq!(tomorrow, mark(Moment::End).await);

    let results_end = log.mark(Results, Moment::End).await.unwrap();
    let results = log.read(Results, &nowhere, &results_end, Detail::Whole);
    let results: Vec<_> = soon(results.await.unwrap().try_collect()).await.unwrap();
    assert_eq!(numbers(&results), [99]);
}

async fn a_log_is_read_across_conversations_and_pages(kind: Kind) {
    const COUNT: u32 = 5000;
    let rig = Rig::new(kind).await;
    let session = rig.session().await;
    assert_eq!(session.log().is_none(), kind == Kind::RabbitMq);
    let Some(log) = session.log() else { return };
    for start in (0..COUNT).step_by(250) {
        let batch = (start..start + 250).map(|n| {
            let order_key = Some(format!("conversation-{}", n % 250));
            let message = Message {
                order_key,
                body: vec![b' '; 700].into(),
                ..event(n)
            };
            session.publish(Events, message)
        });
        (soon(futures_util::future::try_join_all(batch)).await).unwrap();
    }

    let end = log.mark(Events, Moment::End).await.unwrap();
    for detail in [Detail::Headers, Detail::Whole] {
        let found = events(log, &Mark::default(), &end, detail).await;
        let mut last = std::collections::HashMap::new();
        let mut ids = Vec::new();
        for stored in found {
            let position = stored.position.unwrap();
            assert!(last.insert(position.partition, position.offset) < Some(position.offset));
            assert!(detail == Detail::Headers || stored.message.body.len() == 700);
            ids.push(
                stored
                    .message
                    .attributes
                    .unwrap()
                    .id
                    .parse::<u32>()
                    .unwrap(),
            );
        }
        ids.sort_unstable();
        assert_eq!(ids, Vec::from_iter(0..COUNT));
    }
}
