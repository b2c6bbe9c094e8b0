//! Relay's history is the check on the stream. Whenever there is doubt, and on a schedule, it is
//! compared with the stored message ids, and exactly the difference is published.

mod budget;
mod check;
mod compare;
mod gap;
mod held;
mod schedule;
mod signals;
mod survey;

use std::collections::BTreeMap;
use std::convert::Infallible;

use jiff::Timestamp;
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use self::budget::Budget;
pub use self::budget::Shared;
use self::check::{Checked, Scope, check};
use self::gap::GapWriter;
use self::held::Held;
use self::schedule::{Due, Schedule};
pub use self::signals::Signals;
use self::signals::wait_for_delivery;
use super::coverage::{Doubt, Reason, Stage};
use super::feed::Feed;
use super::message_ids::chat_hash;
use crate::config::Transport;
use crate::relay::{Chat, RelayError, Retries};
use crate::source::{Halted, SourceError};

/// Keeps the agent's record far below the size limit of a state value.
const MOST_FAILING_CHATS: usize = 5000;

struct Reconciler<'a> {
    feed: &'a Feed,
    schedule: Schedule,
    held: Held<'a>,
    held_room: Vec<SemaphorePermit<'a>>,
    /// The chats that have to be read again, by id.
    unread: BTreeMap<String, Chat>,
    /// Once nothing is held or unread, every message before this time is stored.
    verifies: Option<Timestamp>,
}

/// A piece of work that has run to its end.
enum Step {
    Released,
    Checked(Due, Instant, Result<Checked, RelayError>),
}

/// Checks one agent for as long as the broker session lasts.
pub async fn run(feed: &Feed) -> Halted {
    let Err(halted) = keep_checking(feed).await;
    halted
}

async fn keep_checking(feed: &Feed) -> Result<Infallible, Halted> {
    let by_webhook = feed.agent.transport == Transport::Webhook;
    let retry_window = by_webhook.then_some(feed.intake.history.retry_window);
    let schedule = Schedule::new(feed.memory().coverage(), retry_window, Timestamp::now());
    // What an earlier feed had left to read has gone with it.
    let open = feed.memory().coverage().doubt.clone();
    open.into_iter().for_each(|doubt| feed.raise(doubt));
    let mut reconciler = Reconciler {
        feed,
        schedule,
        held: Held::open(feed)?,
        held_room: Vec::new(),
        unread: BTreeMap::new(),
        verifies: None,
    };
    let first_start = async {
        start_coverage(feed).await;
        std::future::pending().await
    };
    // The large futures are boxed, since thousands of idle agents each have this one.
    let work = async {
        loop {
            tokio::select! {
                biased;
                () = feed.signals.gap.notified() => Box::pin(reconciler.hold()).await?,
                step = reconciler.step() => Box::pin(reconciler.finish(step?)).await?,
            }
        }
    };
    tokio::select! {
        never = first_start => never,
        halted = work => halted,
    }
}

/// At a first start the bot is owed what comes from now on: with webhooks from the start of the
/// feed, and otherwise from the first message or else from when no event was waiting.
async fn start_coverage(feed: &Feed) {
    let mut began = feed.began;
    if feed.agent.transport != Transport::Webhook {
        let mut caught_up = feed.signals.caught_up_at.subscribe();
        caught_up.wait_for(Option::is_some).await.ok();
        began = Instant::now();
    }
    let budget = Budget::paced(&feed.intake.history, &feed.route.metrics.history_requests);
    let mut retries = Retries::default();
    while feed.memory().coverage().since.is_none() {
        match Box::pin(feed.agent.history().throttled(&budget).now()).await {
            Ok(now) => {
                let since = || now.checked_sub(began.elapsed()).ok();
                feed.change().start_coverage(since);
                // At once: after a crash, the next leader would start later.
                feed.intake.ledger.saved().await.ok();
                return;
            }
            Err(error) => sleep(retries.after(&error)).await,
        }
    }
}

impl Reconciler<'_> {
    /// Waits for the next piece of work, and does it. A new gap may cut it short at any point.
    async fn step(&self) -> Result<Step, Halted> {
        let feed = self.feed;
        if self.held.pages() > 0 {
            return Box::pin(self.release()).await.map(|()| Step::Released);
        }
        let due = loop {
            let in_doubt = feed.memory().coverage().needs_check();
            let (at, due) = self.schedule.next(in_doubt, !self.unread.is_empty());
            tokio::select! {
                biased;
                () = sleep_until(at) => break due,
                () = feed.signals.doubt.notified() => {}
            }
        };
        // While a chat is unread, a check of all the others frees no ids.
        let crowded =
            || self.unread.is_empty() && feed.intake.ledger.memory().holds_many_ids(&feed.source);
        let (due, scope) = match due {
            Due::Active if !crowded() => (due, Scope::Active),
            Due::Active | Due::All => (Due::All, Scope::All),
            Due::Unread => (due, Scope::Unread(self.unread.values().cloned().collect())),
        };
        let started = Instant::now();
        match Box::pin(check(feed, scope, self.schedule.retries_refusals())).await {
            Ok(checked) => Ok(Step::Checked(due, started, Ok(checked))),
            Err(SourceError::Relay(error)) => Ok(Step::Checked(due, started, Err(error))),
            Err(SourceError::Halted(halted)) => Err(halted),
        }
    }

    async fn finish(&mut self, step: Step) -> Result<(), Halted> {
        match step {
            Step::Released => {
                self.held.clear().await?;
                self.held_room.clear();
            }
            Step::Checked(due, started, Ok(checked)) => {
                self.schedule.finished(due, started);
                self.record(due, checked);
            }
            Step::Checked(.., Err(error)) => {
                self.feed.signals.stop_awaiting();
                self.note_failure(&error);
                self.schedule.pause();
            }
        }
        self.conclude();
        Ok(())
    }

    fn record(&mut self, due: Due, checked: Checked) {
        let mut agent = self.feed.change();
        let coverage = agent.coverage();
        match due {
            Due::All => {
                coverage.advance_doubt(Stage::Checking, Stage::Checked);
                self.verifies = Some(checked.until);
            }
            Due::Unread => {
                if let Some(doubt) = coverage.doubt.as_mut().filter(|doubt| doubt.is_known())
                    && !checked.unread.is_empty()
                {
                    let failing = checked.unread.iter().take(MOST_FAILING_CHATS);
                    doubt.failing_chats = failing.map(|chat| chat_hash(&chat.id)).collect();
                }
            }
            Due::Active => {}
        }
        if due != Due::Unread {
            coverage.checked_until = Some(checked.until);
        }
        drop(agent);
        if due != Due::Active {
            self.unread.clear();
        }
        self.read_again(checked.unread);
        match checked.error {
            Some(error) => self.note_failure(&error),
            None if (due != Due::Active || self.unread.is_empty()) && self.schedule.recovered() => {
                info!(agent = self.feed.route.agent, "history can be read again");
            }
            None => {}
        }
    }

    fn read_again(&mut self, chats: Vec<Chat>) {
        // A message may come after the list was made, and before the chat is read.
        let unlisted = |chat: Chat| Chat {
            last_message_at: None,
            ..chat
        };
        let chats = chats.into_iter().map(unlisted);
        self.unread
            .extend(chats.map(|chat| (chat.id.clone(), chat)));
    }

    fn note_failure(&mut self, error: &RelayError) {
        if self.schedule.failed() {
            let (agent, chats) = (&self.feed.route.agent, self.unread.len());
            warn!(agent, chats, cause = %error, "history cannot be read; the bridge keeps trying");
        }
    }

    /// Moves the coverage on, if nothing is left to read or publish.
    fn conclude(&mut self) {
        let is_whole = self.unread.is_empty() && self.held.pages() == 0;
        if let Some(until) = self.verifies.take_if(|_| is_whole) {
            let mut agent = self.feed.change();
            let coverage = agent.coverage();
            let announced = coverage.doubt.as_ref().is_some_and(Doubt::is_known);
            coverage.verified(until);
            if announced && coverage.doubt.is_none() {
                info!(agent = self.feed.route.agent, "the gap is filled");
            }
        }
    }

    /// Reads history for a gap that Relay has reported, holds it in the broker, publishes the gap
    /// event, and then lets the source go on.
    async fn hold(&mut self) -> Result<(), Halted> {
        let feed = self.feed;
        let waiting = std::mem::take(&mut *feed.signals.holding.lock());
        let doubt = feed.memory().coverage().doubt.clone();
        if let Some(doubt) = doubt.filter(|doubt| !doubt.announced) {
            (feed.memory().coverage()).advance_doubt(Stage::Raised, Stage::Checking);
            let survey = survey::survey(feed).await;
            self.held.append(&survey.events).await?;
            self.held_room.extend(survey.room);
            let until = survey.until.unwrap_or_else(Timestamp::now);
            let unreadable = Vec::from_iter(survey.unreadable);
            GapWriter::new(feed, doubt, until)
                .announce(&unreadable)
                .await?;
            if survey.until.is_some() {
                (feed.memory().coverage()).advance_doubt(Stage::Checking, Stage::Checked);
                self.verifies = survey.until;
                self.unread.clear();
                self.read_again(survey.unread);
            }
        }
        feed.intake.ledger.saved().await?;
        for source in waiting {
            source.send(()).ok();
        }
        if self.held.pages() == 0 {
            feed.signals.stop_awaiting();
        }
        self.conclude();
        Ok(())
    }

    /// Publishes the held events whose messages Relay has not delivered after all.
    async fn release(&self) -> Result<(), Halted> {
        let (feed, mut newest) = (self.feed, Timestamp::MIN);
        for number in 0..self.held.pages() {
            let times = self.held.page(number)?.into_iter().flat_map(|it| it.time());
            newest = times.fold(newest, Timestamp::max);
            tokio::task::yield_now().await;
        }
        wait_for_delivery(feed, newest, false).await?;
        let stored = feed.memory().ids.snapshot(newest);
        let doubt = feed.memory().coverage().doubt.clone();
        let doubt = doubt.unwrap_or_else(|| Doubt::suspected(Reason::FullSync));
        let gap = GapWriter::new(feed, doubt, newest);
        if gap.is_a_gap() {
            gap.announce(&[]).await?;
        }
        for number in 0..self.held.pages() {
            let mut events = self.held.page(number)?;
            events.retain(|event| {
                !event
                    .message_id
                    .as_ref()
                    .is_some_and(|id| stored.contains(id))
            });
            let bodies: Vec<_> = events.into_iter().map(|event| event.body).collect();
            gap.backfill(&bodies).await?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}
