//! Browsing, counting and removing dead letters.

use relay_bridge::internals::broker::{Browser, DeliveryTag};
use relay_bridge::internals::model::Destination;

use super::on_every_adapter;
use super::testbed::*;
use crate::support::{TEST_TIMEOUT, eventually};

on_every_adapter!(looking_removes_nothing_and_keeps_the_order, removed_letters_stay_removed,);

async fn walk(browser: &mut dyn Browser) -> (Vec<DeliveryTag>, Vec<u32>) {
    let mut found = (Vec::new(), Vec::new());
    while let Some((tag, stored)) = soon(browser.next()).await.unwrap() {
        found.extend([(tag, number(&stored))]);
    }
    found
}

async fn listed(session: &Session, letters: &Destination) -> Vec<u32> {
    let mut browser = session.browse_dead_letters(letters).await.unwrap();
    walk(&mut *browser).await.1
}

async fn counts(session: &Session, letters: &Destination, expected: u64) {
    let count = async || session.count_dead_letters(letters).await.unwrap() == expected;
    eventually(&format!("{expected} dead letters"), TEST_TIMEOUT, count).await;
}

async fn looking_removes_nothing_and_keeps_the_order(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let letters = &bed.config.destinations.dead_letters;
    let session = bed.session().await;
    assert!(listed(&session, letters).await.is_empty());
    fill(&session, letters, 0..5).await;
    counts(&session, letters, 5).await;

    let mut half_way = session.browse_dead_letters(letters).await.unwrap();
    for expected in 0..2 {
        let (_, stored) = soon(half_way.next()).await.unwrap().unwrap();
        assert_eq!(number(&stored), expected);
    }
    drop(half_way);
    counts(&session, letters, 5).await;

    let mut browser = session.browse_dead_letters(letters).await.unwrap();
    fill(&session, letters, [5]).await;
    assert_eq!(walk(&mut *browser).await.1, [0, 1, 2, 3, 4]);
    drop(browser);
    counts(&session, letters, 6).await;
    assert_eq!(listed(&session, letters).await, [0, 1, 2, 3, 4, 5]);
}

async fn removed_letters_stay_removed(adapter: Adapter) {
    let bed = ContractTestbed::new(adapter).await;
    let letters = &bed.config.destinations.dead_letters;
    let session = bed.session().await;
    fill(&session, letters, 0..6).await;
    let mut browser = session.browse_dead_letters(letters).await.unwrap();
    let (first, _) = soon(browser.next()).await.unwrap().unwrap();
    browser.remove(&[first]).await.unwrap();
    let (tags, rest) = walk(&mut *browser).await;
    assert_eq!(rest, [1, 2, 3, 4, 5]);
    browser.remove(&[tags[4], tags[1]]).await.unwrap();
    drop(browser);
    session.close().await;

    let session = bed.session().await;
    counts(&session, letters, 3).await;
    assert_eq!(listed(&session, letters).await, [1, 3, 4]);
}
