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
        let turn = timeout(WAIT_FOR_TURN, take_turn(&link, &lock, queue)).await;
        let (channel, mut left) = turn.map_err(|_| {
            BrokerError::setup(
                format!(
                    "Another program is reading `{queue}`, and holds messages that would be missed"
                ),
                "Try again when it has finished.",
            )
        })??;
        let mut shares = Vec::new();
        while left > 0 {
            let share = u16::try_from(left).unwrap_or(u16::MAX);
            shares.push((reader::consume(&channel, queue, share).await?, share));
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

/// Waits to be the queue's only reader, and returns its length.
async fn take_turn(link: &Link, lock: &str, queue: &str) -> Result<(Channel, u32)> {
    loop {
        let channel = link.connection.create_channel().await?;
        match declare_temporary(&channel, name(lock)?, FieldTable::default()).await {
            Ok(_) => {
                let found = look_at(&channel, queue).await?;
                if found.consumer_count() == 0 {
                    return Ok((channel, found.message_count()));
                }
            }
            Err(error) if has_code(&error, RESOURCE_LOCKED) => {}
            Err(error) => return Err(error.into()),
        }
        sleep(LOOK_EVERY).await;
    }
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
        Ok(Some((
            DeliveryTag(delivery.delivery_tag),
            wire::stored(delivery),
        )))
    }

    async fn remove(&mut self, tags: &[DeliveryTag]) -> Result<()> {
        for tag in tags {
            reader::ack(&self.channel, tag.0);
        }
        // A letter that is newer than the browser may be taken here, and goes back with the rest.
        let queue = &self.session.config.names.dead_letters;
        self.session
            .run(reader::flush_acks(&self.channel, queue))
            .await
    }
}
