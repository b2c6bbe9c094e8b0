//! Consuming commands and the inbox.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use lapin::Channel;
use tokio::sync::mpsc;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::provision::look_at;
use super::reader::{self, Reader};
use super::session::Session;
use super::wire;
use crate::broker::{Acknowledger, Delivery, DeliveryTag, Mark, Receipt, Result, Subscription};

struct Acks {
    session: Arc<Session>,
    channel: Channel,
    queue: String,
    single_active: bool,
    uncommitted: AtomicBool,
    _stop_reading: DropGuard,
}

/// The prefetch is the whole window from the start. A quorum queue puts returned messages behind
/// those returned earlier, so a consumer that took only some of them and died would reorder them.
pub async fn subscribe(
    session: &Arc<Session>,
    queue: &str,
    single_active: bool,
    window: usize,
) -> Result<Subscription> {
    let channel = session.consuming.connection.create_channel().await?;
    let prefetch = u16::try_from(window.max(1)).unwrap_or(u16::MAX);
    let mut reader = Reader::start(channel.clone(), queue, prefetch).await?;

    // Reading ahead, within the prefetch, notices a cancellation although nobody polls.
    let (sender, mut received) = mpsc::unbounded_channel();
    let unwanted = CancellationToken::new();
    let acks = Arc::new(Acks {
        session: Arc::clone(session),
        channel,
        queue: queue.to_owned(),
        single_active,
        uncommitted: AtomicBool::new(false),
        _stop_reading: unwanted.clone().drop_guard(),
    });
    session.spawn(async move {
        while let Some(delivery) = unwanted.run_until_cancelled(reader.next()).await {
            let delivery = delivery?;
            let delivery = Delivery {
                tag: DeliveryTag(delivery.delivery_tag),
                redelivered: delivery.redelivered,
                stored: wire::stored(delivery),
            };
            sender.send(Box::new(delivery)).ok();
        }
        Ok(())
    });

    let held = Arc::clone(&acks);
    let deliveries = session.ending.guard_stream(async_stream::stream! {
        while let Some(delivery) = received.recv().await {
            yield Ok(*delivery);
        }
        yield Err(held.session.ending.ended().await);
    });
    Ok(Subscription { deliveries, acks })
}

#[async_trait]
impl Acknowledger for Acks {
    fn ack(&self, tag: DeliveryTag, _receipt: Receipt) {
        reader::ack(&self.channel, tag.0);
        self.uncommitted.store(true, Ordering::Release);
    }

    async fn commit(&self) -> Result<Mark> {
        let flush = async {
            if !self.uncommitted.swap(false, Ordering::AcqRel) {
                return Ok(());
            }
            if self.single_active {
                return reader::flush_acks(&self.channel, &self.queue).await;
            }
            // A second consumer might be given a message, so a round trip has to do.
            look_at(&self.channel, &self.queue).await?;
            Ok(())
        };
        self.session.run(flush).await?;
        Ok(Mark::default())
    }
}
