//! The one routine for every kind of gap: say so in the stream, then store what was missed.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::{info, warn};

use super::feed::Feed;
use super::history::{self, Survey};
use super::seen::Fingerprint;
use crate::digest;
use crate::event::{Event, GAP, OwnEvent};
use crate::relay::HistoryMessage;
use crate::source::{Gap, Halted, Sink, SourceError, offer_all};
use crate::state::agent_key;

const BATCH: usize = 100;

/// Saved as it goes, so that a successor goes on where this leader died, also on a broker that
/// cannot be read back.
#[derive(Serialize, Deserialize)]
struct Recovery {
    /// Tells a gap that Relay reports again from a new one.
    name: String,
    from: Option<Timestamp>,
    until: Timestamp,
    announced: bool,
    /// The chat and the message that were stored last.
    reached: Option<(String, String)>,
}

/// A [`Gap`] in the terms of the routine.
struct Scope {
    reason: &'static str,
    name: String,
    /// Later messages are still to be delivered. Only Relay's word for a gap comes without it.
    until: Option<Timestamp>,
    /// The message of the event just after the gap, which is a moment older than that event.
    except: Option<String>,
}

impl From<Gap> for Scope {
    fn from(gap: Gap) -> Self {
        let (reason, boundary, until, except) = match gap {
            Gap::FullSync { through } => ("full_sync", through.to_string(), None, None),
            Gap::CursorExpired { cursor } => ("cursor_expired", cursor, None, None),
            Gap::Silence { until } => ("webhook_silence", String::new(), Some(until), None),
            Gap::Hole { after, next } => {
                let next = Event::parse(next).ok();
                let until = next
                    .as_ref()
                    .and_then(Event::time)
                    .unwrap_or_else(Timestamp::now);
                (
                    "sequence_hole",
                    after,
                    Some(until),
                    next.and_then(|next| next.message_id),
                )
            }
        };
        Self {
            reason,
            name: format!("{reason}:{boundary}"),
            until,
            except,
        }
    }
}

pub async fn fill(feed: &Feed, gap: Gap) -> Result<(), SourceError> {
    let is_silence = matches!(gap, Gap::Silence { .. });
    let (scope, ledger, state) = (
        Scope::from(gap),
        &feed.intake.ledger,
        &feed.intake.term.state,
    );
    let key = agent_key("recovery", &feed.source);
    let (watermark, stored) = {
        let mut memory = ledger.memory();
        let recent = memory.agent(&feed.source);
        (recent.watermark, recent.messages())
    };
    let saved: Option<Recovery> = state.get(&key).map_err(Halted::from)?;
    // A silence has no boundary to tell it by, but a finished one has moved the watermark.
    let same =
        |saved: &Recovery| saved.name == scope.name && !(is_silence && saved.from != watermark);
    let mut recovery = saved.filter(same).unwrap_or_else(|| Recovery {
        name: scope.name.clone(),
        from: watermark,
        until: scope.until.unwrap_or_else(Timestamp::now),
        announced: false,
        reached: None,
    });

    let since = recovery.from.unwrap_or(Timestamp::UNIX_EPOCH);
    let until = scope.until.map(|_| recovery.until);
    let missed = |message: &HistoryMessage| {
        until.is_none_or(|until| message.created_at < until)
            && scope.except.as_ref() != Some(&message.id)
            && !stored.contains(&Fingerprint::of(&feed.source, &message.id))
    };
    let survey = history::survey(&feed.agent, since, &missed).await?;

    // A suspected gap that took no message is no gap.
    if until.is_none() || !survey.chats.is_empty() {
        ledger.recall().await.map_err(Halted::from)?;
        if !recovery.announced {
            // Saved first, so that the gap event has one id whatever happens next.
            state.put(&key, &recovery).await.map_err(Halted::from)?;
            announce(feed, scope.reason, &recovery, &survey).await?;
            recovery.announced = true;
            state.put(&key, &recovery).await.map_err(Halted::from)?;
        }
        let messages = backfill(feed, &survey, &missed, &key, &mut recovery).await?;
        info!(agent = feed.route.agent, messages, "the gap is filled");
    }

    let past_newest = survey
        .newest
        .and_then(|at| at.checked_add(Duration::from_millis(1)).ok());
    if let Some(covered) = until.or(past_newest) {
        ledger.memory().change(&feed.source).cover(covered);
    }
    Ok(ledger.checkpoint().await.map_err(Halted::from)?)
}

async fn announce(
    feed: &Feed,
    reason: &str,
    recovery: &Recovery,
    survey: &Survey,
) -> Result<(), Halted> {
    let (from, until) = (recovery.from, recovery.until);
    let (agent, unreadable) = (&feed.route.agent, survey.unreadable.len());
    warn!(agent, reason, ?from, %until, unreadable, "Relay has dropped events; reading its history");
    let start = from.map(|from| from.to_string()).unwrap_or_default();
    let event = OwnEvent {
        event_id: format!(
            "gap-{}",
            digest::hex(&[&feed.agent.id, &recovery.name, &start])
        ),
        event_type: GAP,
        agent_id: &feed.agent.id,
        created_at: until,
        data: json!({
            "reason": reason,
            "from": from,
            "until": until,
            "unreadable_chats": survey.unreadable,
        }),
    };
    feed.offer(event.into_body()).await?;
    feed.route.metrics.gaps.inc();
    Ok(())
}

/// Holds one chat's missed messages at a time, because history is read newest first.
async fn backfill(
    feed: &Feed,
    survey: &Survey,
    missed: &(impl Fn(&HistoryMessage) -> bool + Sync),
    key: &str,
    recovery: &mut Recovery,
) -> Result<usize, SourceError> {
    let since = recovery.from.unwrap_or(Timestamp::UNIX_EPOCH);
    let (last_chat, last_message) = recovery.reached.clone().unwrap_or_default();
    let mut count = 0;
    for chat in survey.chats.iter().filter(|chat| **chat >= last_chat) {
        let mut messages = feed.agent.received(chat, since, usize::MAX, missed).await?;
        if let Some(done) = messages
            .iter()
            .position(|message| message.id == last_message)
        {
            messages.drain(..=done);
        }
        for batch in messages.chunks(BATCH) {
            let events = batch
                .iter()
                .map(|message| history::backfilled(&feed.agent, chat, message));
            offer_all(feed, events.collect()).await?;
            recovery.reached = batch.last().map(|last| (chat.clone(), last.id.clone()));
            feed.intake
                .term
                .state
                .put(key, &recovery)
                .await
                .map_err(Halted::from)?;
            count += batch.len();
        }
    }
    Ok(count)
}
