//! The contract's three ways to read (consume, browse, by position), over [`Store::rows`].

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::Sqlite;
use super::store::{FOLLOW, Rows, Store};
use super::writer::Change;
use crate::broker::{
    Acknowledger, Browser, Delivery, DeliveryTag, Destination, Detail, Log, Mark, Messages, Moment,
    Receipt, Result, Stored, Subscription,
};

pub fn subscribe(store: &Arc<Store>, destination: Destination) -> Subscription {
    let rows = store.rows(destination, 0..FOLLOW, Detail::Whole);
    let deliveries = rows.map_ok(|(tag, stored)| Delivery {
        stored,
        tag,
        redelivered: true,
    });
    Subscription {
        deliveries: deliveries.boxed(),
        acks: Arc::new(Acks {
            store: store.clone(),
            destination,
            finished: Mutex::default(),
        }),
    }
}

struct Acks {
    store: Arc<Store>,
    destination: Destination,
    finished: Mutex<Vec<DeliveryTag>>,
}

#[async_trait]
impl Acknowledger for Acks {
    fn ack(&self, tag: DeliveryTag, _: Receipt) {
        self.finished.lock().push(tag);
    }

    async fn commit(&self) -> Result<Mark> {
        let finished = std::mem::take(&mut *self.finished.lock());
        let removal = Change::Remove(self.destination, finished);
        self.store.write(removal).await?;
        let oldest = self.store.position(self.destination, Moment::Start);
        oldest.await.map(Mark::single)
    }
}

pub struct DeadLetters {
    store: Arc<Store>,
    rows: Rows,
}

impl DeadLetters {
    pub async fn new(store: &Arc<Store>) -> Result<Self> {
        let end = store
            .position(Destination::DeadLetters, Moment::End)
            .await?;
        Ok(Self {
            store: store.clone(),
            rows: store.rows(Destination::DeadLetters, 0..end, Detail::Whole),
        })
    }
}

#[async_trait]
impl Browser for DeadLetters {
    async fn next(&mut self) -> Result<Option<(DeliveryTag, Stored)>> {
        self.rows.try_next().await
    }

    async fn remove(&mut self, tags: &[DeliveryTag]) -> Result<()> {
        let removal = Change::Remove(Destination::DeadLetters, tags.to_vec());
        self.store.write(removal).await
    }
}

#[async_trait]
impl Log for Sqlite {
    async fn mark(&self, destination: Destination, moment: Moment) -> Result<Mark> {
        let position = self.store()?.position(destination, moment);
        position.await.map(Mark::single)
    }

    async fn read(
        &self,
        destination: Destination,
        from: &Mark,
        until: &Mark,
        detail: Detail,
    ) -> Result<Messages> {
        let range = from.offset(0)..until.offset(0).min(FOLLOW - 1);
        Ok(messages(self.store()?.rows(destination, range, detail)))
    }
}

pub fn messages(rows: Rows) -> Messages {
    rows.map_ok(|(_, stored)| stored).boxed()
}
