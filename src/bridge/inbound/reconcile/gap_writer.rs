//! Publishing a gap: the `bridge.gap` event, then the missed messages.

use bytes::Bytes;
use jiff::Timestamp;
use serde_json::json;
use tokio::sync::OnceCell;
use tracing::warn;

use crate::bridge::inbound::agent_feed::AgentFeed;
use crate::bridge::inbound::coverage::OpenGap;
use crate::bridge::inbound::message_ids::chat_hash;
use crate::model::event::{GAP, OwnEvent};
use crate::relay::source::{Halted, Sink, offer_all};
use crate::util::digest;

const BATCH: usize = 100;
/// Keeps the event far below any broker's size limit.
const MAX_NAMED_CHATS: usize = 5000;

pub struct GapWriter<'a> {
    feed: &'a AgentFeed,
    open_gap: OpenGap,
    from: Option<Timestamp>,
    until: Timestamp,
    announced: OnceCell<()>,
}

impl<'a> GapWriter<'a> {
    pub fn new(feed: &'a AgentFeed, open_gap: OpenGap, until: Timestamp) -> Self {
        Self {
            from: feed.cache().coverage().since,
            announced: OnceCell::new_with(open_gap.announced.then_some(())),
            feed,
            open_gap,
            until,
        }
    }

    /// Whether the bot has been told of the gap, or must be.
    pub fn is_a_gap(&self) -> bool {
        self.open_gap.certain || self.announced.initialized()
    }

    /// Publishes the gap event, unless it is stored already.
    pub async fn announce(&self, unreadable: &[String]) -> Result<(), Halted> {
        let announce = || async {
            // Saved first, so that the event has the same id after a crash.
            self.feed.inbound.checkpointer.saved().await?;
            self.publish(unreadable).await?;
            let (agent, reason) = (&self.feed.recipient.agent, self.open_gap.reason);
            let (cause, fix) = (reason.cause(), reason.fix());
            warn!(agent, cause, fix, "events were missed; backfilling messages from history");
            self.feed.recipient.metrics.gaps.inc();
            let mut agent = self.feed.cache_for_update();
            let open = agent.coverage().open_gap.as_mut();
            if let Some(open) = open.filter(|open| open.name == self.open_gap.name) {
                open.announced = true;
            }
            Ok(())
        };
        self.announced.get_or_try_init(announce).await.copied()
    }

    /// Names the chats in the gap event, or in a further one if that is stored already.
    pub async fn name_unreadable(&self, unreadable: &[String]) -> Result<(), Halted> {
        match self.announced.initialized() {
            true if unreadable.is_empty() => Ok(()),
            true => self.publish(unreadable).await,
            false => self.announce(unreadable).await,
        }
    }

    async fn publish(&self, unreadable: &[String]) -> Result<(), Halted> {
        let mut unreadable: Vec<&str> = unreadable.iter().map(String::as_str).collect();
        unreadable.sort_unstable();
        unreadable.truncate(MAX_NAMED_CHATS);
        let agent_id = self.feed.agent.id.as_str();
        let parts = [&[agent_id, &self.open_gap.name], &unreadable[..]].concat();
        let event = OwnEvent {
            event_id: format!("gap-{}", digest::hex(&parts)),
            event_type: GAP,
            agent_id,
            created_at: self.until,
            data: json!({
                "reason": self.open_gap.reason,
                "from": self.from,
                "until": self.until,
                "unreadable_chats": unreadable,
            }),
        };
        self.feed.offer(event.into_body()).await.map(drop)
    }

    /// Publishes a chat's backfill events after the gap event, which may be an earlier gap's.
    pub async fn fill(&self, chat: &str, events: &[Bytes]) -> Result<(), Halted> {
        let is_failing = |open_gap: &OpenGap| open_gap.failing_chats.contains(&chat_hash(chat));
        let told = self.feed.cache().coverage().open_gap.as_ref().is_some_and(is_failing);
        if !events.is_empty() && !told {
            self.announce(&[]).await?;
        }
        self.backfill(events).await
    }

    /// Publishes backfill events in their order.
    pub async fn backfill(&self, events: &[Bytes]) -> Result<(), Halted> {
        let feed = self.feed;
        for batch in events.chunks(BATCH) {
            if feed.cache().migrated {
                feed.inbound.checkpointer.load_ids().await?;
            }
            let bytes = batch.iter().map(Bytes::len).sum();
            let _room = feed.capacity().reserve(batch.len(), bytes).await;
            offer_all(feed, batch.to_vec()).await?;
            feed.recipient.metrics.messages_backfilled.inc_by(batch.len() as u64);
        }
        Ok(())
    }
}
