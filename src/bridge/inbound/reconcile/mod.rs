//! Reconciliation: compares Relay's history with the stored message ids, and publishes exactly the
//! difference. It runs when a gap is reported or suspected, and on a schedule.

mod check;
mod compare;
mod delivery_wait;
mod gap_reader;
mod gap_writer;
mod schedule;
mod staged_events;

use std::collections::BTreeMap;
use std::convert::Infallible;

use jiff::Timestamp;
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use self::check::{CheckScope, Checked, check};
use self::delivery_wait::wait_for_delivery;
use self::gap_writer::GapWriter;
use self::schedule::{CheckKind, Schedule};
use self::staged_events::StagedEvents;
use super::agent_feed::AgentFeed;
use super::coverage::{CheckStage, GapReason, OpenGap};
use super::history_limits::HistoryThrottle;
use super::message_ids::chat_hash;
use crate::model::api::Transport;
use crate::relay::source::{Halted, SourceError};
use crate::relay::{Chat, RelayError, RetryDelays};
use crate::util::clock;

/// Keeps the agent's record far below the size limit of a state value.
const MAX_FAILING_CHATS: usize = 5000;

struct Reconciler<'a> {
    feed: &'a AgentFeed,
    schedule: Schedule,
    staged: StagedEvents<'a>,
    staged_room: Vec<SemaphorePermit<'a>>,
    /// The chats that have to be read again, by id.
    to_reread: BTreeMap<String, Chat>,
    /// The time that the coverage advances to, once nothing is staged or left to read again.
    verifies: Option<Timestamp>,
}

enum FinishedStep {
    StagedPublished,
    Checked(CheckKind, Instant, Result<Checked, RelayError>),
}

/// Checks one agent for as long as the broker session lasts.
pub async fn run(feed: &AgentFeed) -> Halted {
    let Err(halted) = keep_checking(feed).await;
    halted
}

async fn keep_checking(feed: &AgentFeed) -> Result<Infallible, Halted> {
    let by_webhook = feed.agent.transport == Transport::Webhook;
    let retry_window = by_webhook.then_some(feed.inbound.history_limits.retry_window);
    let schedule = Schedule::new(feed.cache().coverage(), retry_window, clock::now());
    // An earlier feed's list of chats to read again is gone, so its gap is checked again.
    let open = feed.cache().coverage().open_gap.clone();
    open.into_iter().for_each(|open_gap| feed.add_gap(open_gap));
    let mut reconciler = Reconciler {
        feed,
        schedule,
        staged: StagedEvents::open(feed)?,
        staged_room: Vec::new(),
        to_reread: BTreeMap::new(),
        verifies: None,
    };
    let first_start = async {
        Box::pin(start_coverage(feed)).await;
        std::future::pending().await
    };
    // The large futures are boxed, since thousands of idle agents each have this one.
    let work = async {
        loop {
            tokio::select! {
                biased;
                () = feed.signals.reported_gap.notified() => Box::pin(reconciler.stage()).await?,
                step = reconciler.step() => Box::pin(reconciler.finish(step?)).await?,
            }
        }
    };
    tokio::select! {
        biased;
        never = first_start => never,
        halted = work => halted,
    }
}

/// At a first start, sets the time from which messages are checked. With webhooks that is the start
/// of the feed. Otherwise it is the first message, or the first time that no event was waiting.
async fn start_coverage(feed: &AgentFeed) {
    let mut began = feed.began;
    if feed.agent.transport != Transport::Webhook {
        let mut caught_up = feed.signals.caught_up_at.subscribe();
        caught_up.wait_for(Option::is_some).await.ok();
        began = Instant::now();
    }
    let throttle = HistoryThrottle::paced(
        &feed.inbound.history_limits,
        &feed.recipient.metrics.history_requests,
    );
    let mut retries = RetryDelays::default();
    while feed.cache().coverage().since.is_none() {
        match Box::pin(feed.agent.history().throttled(&throttle).now()).await {
            Ok(now) => {
                let since = || now.checked_sub(began.elapsed()).ok();
                feed.cache_for_update().start_coverage(since);
                // At once: after a crash, the next leader would start later.
                feed.inbound.checkpointer.saved().await.ok();
                return;
            }
            Err(error) => sleep(retries.after(&error)).await,
        }
    }
}

impl Reconciler<'_> {
    /// Waits for the next piece of work, and does it. A new gap may cut it short at any point.
    async fn step(&self) -> Result<FinishedStep, Halted> {
        let feed = self.feed;
        if self.staged.pages() > 0 {
            return Box::pin(self.publish_staged()).await.map(|()| FinishedStep::StagedPublished);
        }
        let kind = loop {
            let gap_needs_check = feed.cache().coverage().needs_check();
            let (at, kind) = self.schedule.next(gap_needs_check, !self.to_reread.is_empty());
            tokio::select! {
                biased;
                () = sleep_until(at) => break kind,
                () = feed.signals.opened_gap.notified() => {}
            }
        };
        // While a chat has to be read again, a check of all the others frees no ids.
        let crowded = || {
            self.to_reread.is_empty()
                && feed.inbound.checkpointer.cache().holds_many_ids(&feed.agent_source)
        };
        let (kind, scope) = match kind {
            CheckKind::Active if !crowded() => (kind, CheckScope::Active),
            CheckKind::Active | CheckKind::All => (CheckKind::All, CheckScope::All),
            CheckKind::Reread => {
                (kind, CheckScope::Reread(self.to_reread.values().cloned().collect()))
            }
        };
        let started = Instant::now();
        match Box::pin(check(feed, scope, self.schedule.retries_refusals())).await {
            Ok(checked) => Ok(FinishedStep::Checked(kind, started, Ok(checked))),
            Err(SourceError::Relay(error)) => Ok(FinishedStep::Checked(kind, started, Err(error))),
            Err(SourceError::Halted(halted)) => Err(halted),
        }
    }

    async fn finish(&mut self, step: FinishedStep) -> Result<(), Halted> {
        match step {
            FinishedStep::StagedPublished => {
                self.staged.clear().await?;
                self.staged_room.clear();
            }
            FinishedStep::Checked(kind, started, Ok(checked)) => {
                self.schedule.finished(kind, started);
                self.record(kind, checked);
            }
            FinishedStep::Checked(.., Err(error)) => {
                self.feed.signals.stop_awaiting();
                self.note_failure(&error);
                self.schedule.pause();
            }
        }
        self.advance_coverage();
        Ok(())
    }

    fn record(&mut self, kind: CheckKind, checked: Checked) {
        let mut agent = self.feed.cache_for_update();
        let coverage = agent.coverage();
        match kind {
            CheckKind::All => {
                coverage.advance_gap(CheckStage::Checking, CheckStage::Checked);
                self.verifies = Some(checked.until);
            }
            CheckKind::Reread => {
                if let Some(open_gap) =
                    coverage.open_gap.as_mut().filter(|open_gap| open_gap.is_known())
                    && !checked.to_reread.is_empty()
                {
                    let failing = checked.to_reread.iter().take(MAX_FAILING_CHATS);
                    open_gap.failing_chats = failing.map(|chat| chat_hash(&chat.id)).collect();
                }
            }
            CheckKind::Active => {}
        }
        if kind != CheckKind::Reread {
            coverage.checked_until = Some(checked.until);
        }
        drop(agent);
        if kind != CheckKind::Active {
            self.to_reread.clear();
        }
        self.read_again(checked.to_reread);
        match checked.error {
            Some(error) => self.note_failure(&error),
            None if (kind != CheckKind::Active || self.to_reread.is_empty())
                && self.schedule.recovered() =>
            {
                info!(agent = self.feed.recipient.agent, "history can be read again");
            }
            None => {}
        }
    }

    fn read_again(&mut self, chats: Vec<Chat>) {
        // A message may come after the list was made, and before the chat is read.
        let unlisted = |chat: Chat| Chat { last_message_at: None, ..chat };
        let chats = chats.into_iter().map(unlisted);
        self.to_reread.extend(chats.map(|chat| (chat.id.clone(), chat)));
    }

    fn note_failure(&mut self, error: &RelayError) {
        if self.schedule.failed() {
            let (agent, chats) = (&self.feed.recipient.agent, self.to_reread.len());
            warn!(agent, chats, cause = %error, "history cannot be read; the bridge keeps trying");
        }
    }

    /// Moves the coverage on, if nothing is left to read or publish.
    fn advance_coverage(&mut self) {
        let is_whole = self.to_reread.is_empty() && self.staged.pages() == 0;
        if let Some(until) = self.verifies.take_if(|_| is_whole) {
            let mut agent = self.feed.cache_for_update();
            let coverage = agent.coverage();
            let announced = coverage.open_gap.as_ref().is_some_and(OpenGap::is_known);
            coverage.verified(until);
            if announced && coverage.open_gap.is_none() {
                info!(agent = self.feed.recipient.agent, "the gap is filled");
            }
        }
    }

    /// Reads history for a gap that Relay has reported, stages it in the broker, publishes the gap
    /// event, and then lets the source go on.
    async fn stage(&mut self) -> Result<(), Halted> {
        let feed = self.feed;
        let waiting = std::mem::take(&mut *feed.signals.staging.lock());
        let open_gap = feed.cache().coverage().open_gap.clone();
        if let Some(open_gap) = open_gap.filter(|open_gap| !open_gap.announced) {
            feed.cache().coverage().advance_gap(CheckStage::Pending, CheckStage::Checking);
            let prefetch = gap_reader::prefetch(feed).await;
            self.staged.append(&prefetch.events).await?;
            self.staged_room.extend(prefetch.room);
            let until = prefetch.until.unwrap_or_else(clock::now);
            let unreadable = Vec::from_iter(prefetch.unreadable);
            GapWriter::new(feed, open_gap, until).announce(&unreadable).await?;
            if prefetch.until.is_some() {
                feed.cache().coverage().advance_gap(CheckStage::Checking, CheckStage::Checked);
                self.verifies = prefetch.until;
                self.to_reread.clear();
                self.read_again(prefetch.to_reread);
            }
        }
        feed.inbound.checkpointer.saved().await?;
        for source in waiting {
            source.send(()).ok();
        }
        if self.staged.pages() == 0 {
            feed.signals.stop_awaiting();
        }
        self.advance_coverage();
        Ok(())
    }

    /// Publishes the staged events whose messages Relay has not delivered after all.
    async fn publish_staged(&self) -> Result<(), Halted> {
        let (feed, mut newest) = (self.feed, Timestamp::MIN);
        for number in 0..self.staged.pages() {
            let times = self.staged.page(number)?.into_iter().flat_map(|it| it.time());
            newest = times.fold(newest, Timestamp::max);
            tokio::task::yield_now().await;
        }
        wait_for_delivery(feed, newest, false).await?;
        let stored = feed.cache().ids.snapshot(newest);
        let open_gap = feed.cache().coverage().open_gap.clone();
        let open_gap = open_gap.unwrap_or_else(|| OpenGap::suspected(GapReason::FullSync));
        let gap = GapWriter::new(feed, open_gap, newest);
        if gap.is_a_gap() {
            gap.announce(&[]).await?;
        }
        for number in 0..self.staged.pages() {
            let mut events = self.staged.page(number)?;
            events.retain(|event| !event.message_id.as_ref().is_some_and(|id| stored.contains(id)));
            let bodies: Vec<_> = events.into_iter().map(|event| event.body).collect();
            gap.backfill(&bodies).await?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}
