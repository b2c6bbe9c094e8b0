//! Looking at dead letters, by holding them all unacknowledged and then giving them back.
//!
//! All, because a quorum queue puts returned messages behind those returned earlier: taking only
//! the first few would rotate the queue.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use lapin::types::FieldTable;
use lapin::{Channel, Consumer};
use tokio::time::{sleep, timeout};

use super::failure::{RESOURCE_LOCKED, has_code};
use super::link::Link;
use super::provision::look_at;
use super::session::Session;
use super::topology::{Topology, name};
use super::watch::declare_temporary;
use super::{reader, wire};
use crate::broker::{BrokerError, Browser, DeliveryTag, Result, Stored};

const WAIT_FOR_TURN: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(250);
const WAIT_FOR_LETTER: Duration = Duration::from_secs(60);

pub struct DeadLetters {
    /// Dropped first: the end of the connection gives everything back at once, and frees the lock.
    _link: Arc<Link>,
    session: Arc<Session>,
    channel: Channel,
    /// One consumer holds 65,535 messages at most. With each, how many it has yet to deliver.
    shares: Vec<(Consumer, u16)>,
}

impl DeadLetters {
    pub async fn open(session: &Arc<Session>, topology: &Topology) -> Result<Self> {
        let queue = &session.config.names.dead_letters;
        let link = session.side_link("dead letters").await?;
        let lock = format!("{}browsing", topology.temporary);
        let locked = timeout(WAIT_FOR_TURN, take_lock(&link, &lock)).await;
        locked.map_err(|_| in_use(queue))??;
        let (channel, scout, mut left) = count_when_alone(&link, queue).await?;
        let mut shares = Vec::from_iter(scout.map(|scout| (scout, 1)));
        while left > 0 {
            let share = u16::try_from(left).unwrap_or(u16::MAX);
            let consumer = reader::consume(&channel, queue, share, FieldTable::default());
            shares.push((consumer.await?, share));
            left -= u32::from(share);
        }
        Ok(Self {
            _link: link,
            session: Arc::clone(session),
            channel,
            shares,
        })
    }
}

/// The lock lasts as long as the connection.
async fn take_lock(link: &Link, lock: &str) -> Result<()> {
    loop {
        let channel = link.connection.create_channel().await?;
        match declare_temporary(&channel, name(lock)?, FieldTable::default()).await {
            Ok(_) => return Ok(()),
            Err(error) if has_code(&error, RESOURCE_LOCKED) => sleep(LOOK_EVERY).await,
            Err(error) => return Err(error.into()),
        }
    }
}

/// Waits to be the queue's only reader, and counts its messages.
///
/// A quorum queue that is busy, as with taking back a predecessor's messages, is reported with no
/// messages and no consumers. So a zero is tested with a scout, a consumer of one message: a report
/// that counts the scout is true. The scout is returned if it holds the oldest message.
async fn count_when_alone(link: &Link, queue: &str) -> Result<(Channel, Option<Consumer>, u32)> {
    let mut channel = link.connection.create_channel().await?;
    let (mut scout, mut nearly_empty, mut waited) = (None, false, Duration::ZERO);
    while waited < WAIT_FOR_TURN {
        let found = look_at(&channel, queue).await?;
        if found.consumer_count() != u32::from(scout.is_some()) {
            sleep(LOOK_EVERY).await;
            waited += LOOK_EVERY;
        } else if found.message_count() > 0 || nearly_empty {
            return Ok((channel, scout, found.message_count()));
        } else if scout.is_none() {
            scout = Some(reader::consume(&channel, queue, 1, FieldTable::default()).await?);
        } else {
            // The scout may hold the only message. Give it back, and count again.
            channel.close(200, "OK".into()).await?;
            channel = link.connection.create_channel().await?;
            (scout, nearly_empty) = (None, true);
        }
    }
    Err(in_use(queue))
}

fn in_use(queue: &str) -> BrokerError {
    BrokerError::setup(
        format!("Another program is reading `{queue}`, and holds messages that would be missed"),
        "Try again when it has finished.",
    )
}

#[async_trait]
impl Browser for DeadLetters {
    async fn next(&mut self) -> Result<Option<(DeliveryTag, Stored)>> {
        let Some((consumer, left)) = self.shares.iter_mut().find(|(_, left)| *left > 0) else {
            return Ok(None);
        };
        let delivery = timeout(WAIT_FOR_LETTER, self.session.run(reader::next(consumer))).await;
        let delivery = delivery.map_err(|_| {
            BrokerError::unavailable("dead letters went missing while being read")
        })??;
        *left -= 1;
        let tag = DeliveryTag(delivery.delivery_tag);
        Ok(Some((tag, wire::stored(delivery))))
    }

    async fn remove(&mut self, tags: &[DeliveryTag]) -> Result<()> {
        for tag in tags {
            reader::ack(&self.channel, tag.0);
        }
        // A letter that is newer than the browser may be taken here, and goes back with the rest.
        let queue = &self.session.config.names.dead_letters;
        let flush = reader::flush_acks(&self.channel, queue);
        self.session.run(flush).await.map(drop)
    }
}
