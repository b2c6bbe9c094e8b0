//! The one routine for every kind of gap: say so in the stream, then store what was missed.

use std::collections::HashSet;
use std::fmt::Display;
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
/// Far below any retention, and far above any delay or difference between clocks.
const NOTHING_EXPIRES_WITHIN: Duration = Duration::from_secs(3600);

/// Saved as it goes, so that a successor goes on where this leader died, also on a broker that
/// cannot be read back.
#[derive(Serialize, Deserialize)]
struct Recovery {
    /// Tells a gap that Relay reports again from a new one.
    name: String,
    from: Option<Timestamp>,
    until: Timestamp,
    /// The id of the gap event, once that is stored.
    announced: Option<String>,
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
    /// It is a gap only if history shows a missed message.
    suspected: bool,
}

impl Scope {
    fn certain(reason: &'static str, boundary: impl Display) -> Self {
        Self {
            reason,
            name: format!("{reason}:{boundary}"),
            until: None,
            except: None,
            suspected: false,
        }
    }

    fn begin(&self, from: Option<Timestamp>) -> Recovery {
        Recovery {
            name: self.name.clone(),
            from,
            until: self.until.unwrap_or_else(Timestamp::now),
            announced: None,
            reached: None,
        }
    }
}

impl From<Gap> for Scope {
    fn from(gap: Gap) -> Self {
        match gap {
            Gap::FullSync { through } => Self::certain("full_sync", through),
            Gap::CursorExpired { cursor } => Self::certain("cursor_expired", cursor),
            Gap::Silence { until } => Self {
                until: Some(until),
                suspected: true,
                ..Self::certain("webhook_silence", "")
            },
            Gap::Hole { after, next } => {
                let next = next.and_then(|next| Event::parse(next).ok());
                let long_ago = || Timestamp::now().checked_sub(NOTHING_EXPIRES_WITHIN).ok();
                Self {
                    until: next.as_ref().and_then(Event::time).or_else(long_ago),
                    suspected: next.is_none(),
                    except: next.and_then(|next| next.message_id),
                    ..Self::certain("sequence_hole", after)
                }
            }
        }
    }
}

pub async fn fill(feed: &Feed, gap: Gap) -> Result<(), SourceError> {
    let is_silence = matches!(gap, Gap::Silence { .. });
    let (scope, ledger) = (Scope::from(gap), &feed.intake.ledger);
    let (watermark, stored) = {
        let mut memory = ledger.memory();
        let recent = memory.agent(&feed.source);
        (recent.watermark, recent.messages())
    };
    let saved = feed.intake.term.state.get(&key(feed));
    // A silence has no boundary to tell it by, but a finished one has moved the watermark.
    let same =
        |saved: &Recovery| saved.name == scope.name && !(is_silence && saved.from != watermark);
    let resumed = saved.map_err(Halted::from)?.filter(same);
    let recovery = resumed.unwrap_or_else(|| scope.begin(watermark));

    let end = Some(recovery.until);
    let mut covered = recover(feed, &scope, recovery, &stored).await?;
    if scope.until > end {
        // The gap has grown since its recovery broke off.
        covered = recover(feed, &scope, scope.begin(end), &stored).await?;
    }
    if let Some(covered) = covered {
        ledger.memory().change(&feed.source).cover(covered);
    }
    Ok(ledger.saved().await?)
}

/// Returns the time before which every message is now stored.
async fn recover(
    feed: &Feed,
    scope: &Scope,
    mut recovery: Recovery,
    stored: &HashSet<Fingerprint>,
) -> Result<Option<Timestamp>, SourceError> {
    let ledger = &feed.intake.ledger;
    let since = recovery.from.unwrap_or(Timestamp::UNIX_EPOCH);
    let until = scope.until.map(|_| recovery.until);
    let missed = |message: &HistoryMessage| {
        let fingerprint = Fingerprint::of_message(&message.id);
        until.is_none_or(|until| message.created_at < until)
            && scope.except.as_ref() != Some(&message.id)
            && !stored.contains(&fingerprint)
            && !ledger
                .memory()
                .came_after_silence(&feed.source, fingerprint)
    };
    let survey = history::survey(&feed.agent, since, &missed).await?;

    if !scope.suspected || !survey.chats.is_empty() {
        ledger.recall().await.map_err(Halted::from)?;
        let id = event_id(feed, &recovery, &survey);
        if recovery.announced.as_ref() != Some(&id) {
            // Saved first, so that the gap event has one id whatever happens next.
            save(feed, &recovery).await?;
            announce(feed, &id, scope.reason, &recovery, &survey).await?;
            recovery.announced = Some(id);
            save(feed, &recovery).await?;
        }
        let messages = backfill(feed, &survey, &missed, &mut recovery).await?;
        info!(agent = feed.route.agent, messages, "the gap is filled");
    }
    let just_past = |at: Timestamp| at.checked_add(Duration::from_millis(1)).ok();
    Ok(until.or(survey.newest.and_then(just_past)))
}

fn key(feed: &Feed) -> String {
    agent_key("recovery", &feed.source)
}

async fn save(feed: &Feed, recovery: &Recovery) -> Result<(), Halted> {
    Ok(feed.intake.term.state.put(&key(feed), recovery).await?)
}

/// A chat that turns unreadable half way makes a further gap event, which names it.
fn event_id(feed: &Feed, recovery: &Recovery, survey: &Survey) -> String {
    let from = recovery.from.map(|from| from.to_string());
    let gap = [&feed.agent.id, &recovery.name, &from.unwrap_or_default()];
    let parts = gap.into_iter().chain(&survey.unreadable);
    let parts: Vec<&str> = parts.map(String::as_str).collect();
    format!("gap-{}", digest::hex(&parts))
}

async fn announce(
    feed: &Feed,
    id: &str,
    reason: &str,
    recovery: &Recovery,
    survey: &Survey,
) -> Result<(), Halted> {
    let (from, until) = (recovery.from, recovery.until);
    let (agent, unreadable) = (&feed.route.agent, survey.unreadable.len());
    warn!(agent, reason, ?from, %until, unreadable, "Relay has dropped events; reading its history");
    let event = OwnEvent {
        event_id: id.to_owned(),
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
            save(feed, recovery).await?;
            count += batch.len();
        }
    }
    Ok(count)
}
