//! Reconciliation: compares Relay's history with the stored message ids, and publishes exactly the
//! difference. It runs when a gap is reported or suspected, and on a schedule.

mod check;
mod compare;
mod delivery_wait;
mod gap_writer;
mod prefetch;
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
use super::coverage::{CheckStage, GapReason, OpenGap};
use super::feed::Feed;
use super::history_limits::HistoryThrottle;
use super::message_ids::chat_hash;
use crate::model::api::Transport;
use crate::relay::source::{Halted, SourceError};
use crate::relay::{Chat, RelayError, RetryDelays};
use crate::util::clock;

/// Keeps the agent's record far below the size limit of a state value.
const MOST_FAILING_CHATS: usize = 5000;

struct Reconciler<'a> {
    feed: &'a Feed,
    schedule: Schedule,
    staged: StagedEvents<'a>,
    staged_room: Vec<SemaphorePermit<'a>>,
    /// The chats that have to be read again, by id.
    unread: BTreeMap<String, Chat>,
    /// Once nothing is staged or unread, every message before this time is stored.
    verifies: Option<Timestamp>,
}

enum FinishedStep {
    Released,
    Checked(CheckKind, Instant, Result<Checked, RelayError>),
}

/// Checks one agent for as long as the broker session lasts.
pub async fn run(feed: &Feed) -> Halted {
    let Err(halted) = keep_checking(feed).await;
    halted
}

async fn keep_checking(feed: &Feed) -> Result<Infallible, Halted> {
    let by_webhook = feed.agent.transport == Transport::Webhook;
    let retry_window = by_webhook.then_some(feed.inbound.history_limits.retry_window);
    let schedule = Schedule::new(feed.cache().coverage(), retry_window, clock::now());
    // An earlier feed's list of unread chats is gone, so its gap is checked again.
    let open = feed.cache().coverage().open_gap.clone();
    open.into_iter().for_each(|open_gap| feed.add_gap(open_gap));
    let mut reconciler = Reconciler {
        feed,
        schedule,
        staged: StagedEvents::open(feed)?,
        staged_room: Vec::new(),
        unread: BTreeMap::new(),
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
async fn start_coverage(feed: &Feed) {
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
                feed.change().start_coverage(since);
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
            return Box::pin(self.release()).await.map(|()| FinishedStep::Released);
        }
        let due = loop {
            let has_open_gap = feed.cache().coverage().needs_check();
            let (at, due) = self.schedule.next(has_open_gap, !self.unread.is_empty());
            tokio::select! {
                biased;
                () = sleep_until(at) => break due,
                () = feed.signals.opened_gap.notified() => {}
            }
        };
        // While a chat is unread, a check of all the others frees no ids.
        let crowded = || {
            self.unread.is_empty() && feed.inbound.checkpointer.cache().holds_many_ids(&feed.source)
        };
        let (due, scope) = match due {
            CheckKind::Active if !crowded() => (due, CheckScope::Active),
            CheckKind::Active | CheckKind::All => (CheckKind::All, CheckScope::All),
            CheckKind::Unread => (due, CheckScope::Unread(self.unread.values().cloned().collect())),
        };
        let started = Instant::now();
        match Box::pin(check(feed, scope, self.schedule.retries_refusals())).await {
            Ok(checked) => Ok(FinishedStep::Checked(due, started, Ok(checked))),
            Err(SourceError::Relay(error)) => Ok(FinishedStep::Checked(due, started, Err(error))),
            Err(SourceError::Halted(halted)) => Err(halted),
        }
    }

    async fn finish(&mut self, step: FinishedStep) -> Result<(), Halted> {
        match step {
            FinishedStep::Released => {
                self.staged.clear().await?;
                self.staged_room.clear();
            }
            FinishedStep::Checked(due, started, Ok(checked)) => {
                self.schedule.finished(due, started);
                self.record(due, checked);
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

    fn record(&mut self, due: CheckKind, checked: Checked) {
        let mut agent = self.feed.change();
        let coverage = agent.coverage();
        match due {
            CheckKind::All => {
                coverage.advance_gap(CheckStage::Checking, CheckStage::Checked);
                self.verifies = Some(checked.until);
            }
            CheckKind::Unread => {
                if let Some(open_gap) =
                    coverage.open_gap.as_mut().filter(|open_gap| open_gap.is_known())
                    && !checked.unread.is_empty()
                {
                    let failing = checked.unread.iter().take(MOST_FAILING_CHATS);
                    open_gap.failing_chats = failing.map(|chat| chat_hash(&chat.id)).collect();
                }
            }
            CheckKind::Active => {}
        }
        if due != CheckKind::Unread {
            coverage.checked_until = Some(checked.until);
        }
        drop(agent);
        if due != CheckKind::Active {
            self.unread.clear();
        }
        self.read_again(checked.unread);
        match checked.error {
            Some(error) => self.note_failure(&error),
            None if (due != CheckKind::Active || self.unread.is_empty())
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
        self.unread.extend(chats.map(|chat| (chat.id.clone(), chat)));
    }

    fn note_failure(&mut self, error: &RelayError) {
        if self.schedule.failed() {
            let (agent, chats) = (&self.feed.recipient.agent, self.unread.len());
            warn!(agent, chats, cause = %error, "history cannot be read; the bridge keeps trying");
        }
    }

    /// Moves the coverage on, if nothing is left to read or publish.
    fn advance_coverage(&mut self) {
        let is_whole = self.unread.is_empty() && self.staged.pages() == 0;
        if let Some(until) = self.verifies.take_if(|_| is_whole) {
            let mut agent = self.feed.change();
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
            let prefetch = prefetch::prefetch(feed).await;
            self.staged.append(&prefetch.events).await?;
            self.staged_room.extend(prefetch.room);
            let until = prefetch.until.unwrap_or_else(clock::now);
            let unreadable = Vec::from_iter(prefetch.unreadable);
            GapWriter::new(feed, open_gap, until).announce(&unreadable).await?;
            if prefetch.until.is_some() {
                feed.cache().coverage().advance_gap(CheckStage::Checking, CheckStage::Checked);
                self.verifies = prefetch.until;
                self.unread.clear();
                self.read_again(prefetch.unread);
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
    async fn release(&self) -> Result<(), Halted> {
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
