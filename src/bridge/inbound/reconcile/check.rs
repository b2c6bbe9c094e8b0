//! One pass over an agent's chats, which publishes exactly the messages that are not stored.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use tracing::warn;

use super::compare::{CompareFrom, Comparison};
use super::delivery_wait::wait_for_delivery;
use super::gap_writer::GapWriter;
use crate::bridge::inbound::agent_feed::AgentFeed;
use crate::bridge::inbound::coverage::{CLOCK_MARGIN, CheckStage, GapReason, OpenGap};
use crate::bridge::inbound::history_limits::HistoryThrottle;
use crate::model::api::Transport;
use crate::relay::source::{Halted, SourceError};
use crate::relay::{Chat, ErrorKind, History, RelayError};
use crate::util::elapsed::elapsed;

const CHATS_AT_ONCE: usize = 4;
/// A chat counts as active for this long after its last message.
const ACTIVE_FOR: Duration = Duration::from_secs(2 * 3600);

pub enum CheckScope {
    All,
    /// The chats that have been active since the last check, or shortly before it.
    Active,
    /// The chats that an earlier pass has left.
    Reread(Vec<Chat>),
}

pub struct Checked {
    pub until: Timestamp,
    /// The chats that have to be read again, and the last failure among them.
    pub to_reread: Vec<Chat>,
    pub error: Option<RelayError>,
}

enum ChatOutcome {
    Done,
    HasMore,
    Failed(RelayError),
}

/// If Relay refuses every chat, the cause may be temporary. With `retries_refusals` they are then
/// read again.
pub async fn check(
    feed: &AgentFeed,
    scope: CheckScope,
    retries_refusals: bool,
) -> Result<Checked, SourceError> {
    let limits = &feed.inbound.history_limits;
    let throttle = HistoryThrottle::paced(limits, &feed.recipient.metrics.history_requests);
    let history = feed.agent.history().throttled(&throttle);
    let (is_all, is_active) =
        (matches!(scope, CheckScope::All), matches!(scope, CheckScope::Active));
    if is_all {
        feed.cache().coverage().advance_gap(CheckStage::Pending, CheckStage::Checking);
    }
    let now = relay_time(feed, history).await?;
    let open_gap = feed.cache().coverage().open_gap.clone();
    // A routine check is no part of a gap whose only trouble is a chat that keeps failing.
    let open_gap = open_gap
        .filter(|it| it.stage != CheckStage::Checked || matches!(scope, CheckScope::Reread(_)));
    let (delay, reason) = match (feed.agent.transport, &open_gap) {
        (Transport::Webhook, _) => (limits.retry_window, GapReason::WebhookSilence),
        (_, Some(_)) => (Duration::ZERO, GapReason::OtherConsumer),
        (_, None) => (CLOCK_MARGIN, GapReason::OtherConsumer),
    };
    let until = now.checked_sub(delay).unwrap_or(now);
    let is_suspicion =
        open_gap.as_ref().is_some_and(|it| !it.certain && it.stage != CheckStage::Checked);
    wait_for_delivery(feed, until, is_suspicion).await?;

    let _turn = limits.checks.acquire().await;
    let start = start_of(feed, now);
    let checked_until = feed.cache().coverage().checked_until.filter(|_| is_active);
    let active_since = checked_until.unwrap_or(until).checked_sub(ACTIVE_FOR).unwrap_or(until);
    let stored = feed.cache().ids.snapshot(active_since);
    let mut chats = match scope {
        _ if matches!(start, CompareFrom::At(since) if since >= until) => Vec::new(),
        CheckScope::Reread(chats) => chats,
        CheckScope::All | CheckScope::Active => history.chats().await?,
    };
    let is_idle = |chat: &Chat| chat.updated_at < Some(active_since) && !stored.is_active(&chat.id);
    chats.retain(|chat| !(is_active && is_idle(chat)));
    chats.sort_by_cached_key(|chat| (is_idle(chat), std::cmp::Reverse(chat.updated_at)));

    let comparison = &Comparison {
        feed,
        history,
        stored,
        start,
        until: Some(until),
        checked_until: checked_until.and_then(|time| time.checked_sub(CLOCK_MARGIN).ok()),
    };
    let is_first_pass = is_all || is_active;
    let gap = GapWriter::new(feed, open_gap.unwrap_or_else(|| OpenGap::suspected(reason)), until);
    let fills = stream::iter(chats).map(|chat| fill(comparison, &gap, chat));
    let mut fills = fills.buffer_unordered(CHATS_AT_ONCE);
    let (mut to_reread, mut unreadable, mut refused) = (Vec::new(), Vec::new(), Vec::new());
    let (mut last_error, mut any_read) = (None, false);
    while let Some((chat, outcome)) = fills.try_next().await? {
        match outcome {
            ChatOutcome::Done => any_read = true,
            ChatOutcome::HasMore => to_reread.push(chat),
            ChatOutcome::Failed(error) => {
                unreadable.push(chat.id.clone());
                match error.kind() {
                    ErrorKind::Permanent => refused.push(chat),
                    _ => to_reread.push(chat),
                }
                last_error = Some(error);
            }
        }
    }
    if is_first_pass && gap.is_a_gap() {
        gap.name_unreadable(&unreadable).await?;
    }
    if retries_refusals && !any_read {
        to_reread.append(&mut refused);
    } else if let Some(first) = refused.first() {
        let (agent, chats, first) = (&feed.recipient.agent, refused.len(), &first.id);
        warn!(
            agent,
            chats, first, "Relay will not show the history of some chats; they go unchecked"
        );
    }
    let last_error = last_error.filter(|_| !to_reread.is_empty());
    Ok(Checked { until, to_reread, error: last_error })
}

async fn fill(
    comparison: &Comparison<'_>,
    gap: &GapWriter<'_>,
    chat: Chat,
) -> Result<(Chat, ChatOutcome), Halted> {
    let mut missing = match comparison.missing(&chat).await {
        Ok(missing) => missing,
        Err(error) => return Ok((chat, ChatOutcome::Failed(error))),
    };
    gap.fill(&chat.id, missing.events.make_contiguous()).await?;
    let outcome = match missing.has_more {
        true => ChatOutcome::HasMore,
        false => ChatOutcome::Done,
    };
    Ok((chat, outcome))
}

/// A time on Relay's clock that is later than every message so far, by a second at most.
pub async fn relay_time(feed: &AgentFeed, history: History<'_>) -> Result<Timestamp, RelayError> {
    let now = history.now().await?;
    let now = now.checked_add(Duration::from_secs(1)).unwrap_or(now);
    let mut agent = feed.cache_for_update();
    let coverage = agent.coverage();
    // Such a time came from a wrong clock, and would hide every message until then.
    let is_ahead = |time: &mut Timestamp| elapsed(now, *time) > CLOCK_MARGIN;
    coverage.checked_until.take_if(is_ahead);
    coverage.since.take_if(is_ahead);
    if let Some(open_gap) = &mut coverage.open_gap {
        open_gap.noticed_at.get_or_insert(now);
    }
    Ok(now)
}

pub fn start_of(feed: &AgentFeed, now: Timestamp) -> CompareFrom {
    let mut agent = feed.cache();
    let coverage = agent.coverage();
    let noticed_at = coverage.open_gap.as_ref().and_then(|open_gap| open_gap.noticed_at);
    let first_start = CompareFrom::LastReplyBefore(noticed_at.unwrap_or(now));
    coverage.since.map_or(first_start, CompareFrom::At)
}
