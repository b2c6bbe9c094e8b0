//! Receives events by long poll, on the `cursor` and `after` API versions.
//!
//! A page is stored whole, then its position is saved, and only then does the next poll name it.
//! On `cursor` that poll is the acknowledgement.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::call::Call;
use super::client::AgentClient;
use super::error::{ErrorResponse, RelayError};
use super::response::RelayResponse;
use super::source::{Gap, Halted, Resume, Sink, SourceError, offer_all};
use crate::util::digest;
use crate::util::json::Loose;
use crate::util::problem::Problem;

const PAGE_SIZE: usize = 100;
/// How long Relay is asked to keep an idle poll open.
const HOLD: Duration = Duration::from_secs(25);
const SHORT_POLLS_PER_SECOND: usize = 50;
/// Keeps a Relay that does not hold empty polls from being asked in a tight loop.
const EMPTY_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A Relay that hangs must not delay a handover. The next leader's first poll acknowledges too.
const LAST_POLL_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PollStyle {
    Cursor,
    After,
}

#[derive(Deserialize)]
struct EventPage<'a> {
    #[serde(borrow)]
    events: Vec<&'a RawValue>,
    next_cursor: Loose<'a>,
    #[serde(default)]
    latest: Loose<'a>,
}

struct Poller<'a> {
    client: &'a AgentClient,
    style: PollStyle,
    sink: &'a dyn Sink,
    position: String,
    /// Held while a page of a backlog is fetched and stored. Released early before a long wait.
    permit: Option<SemaphorePermit<'a>>,
}

/// Polls until `stop`, or until a poll fails.
pub async fn run(
    client: &AgentClient,
    style: PollStyle,
    sink: &dyn Sink,
    stop: &CancellationToken,
) -> Result<(), SourceError> {
    let position = sink.position()?.unwrap_or_else(|| "0".to_owned());
    let mut poller = Poller { client, style, sink, position, permit: None };
    let (capacity, awaits_catch_up) = (sink.capacity(), sink.awaits_catch_up());
    // The long polls of all agents may return at once, so each asks only for its share.
    let idle_limit = capacity.share().min(PAGE_SIZE);
    // A history check waits for an empty page, so polls are short meanwhile. All agents may be
    // checking at once, so they share one rate.
    let short_hold =
        Duration::from_secs(capacity.agents().div_ceil(SHORT_POLLS_PER_SECOND) as u64).min(HOLD);
    // The first poll is not held, so that an idle agent is seen to work at once.
    let (mut hold, mut limit) = (Duration::ZERO, idle_limit);
    let mut unacknowledged = false;
    loop {
        let (started, poll) = (Instant::now(), poller.poll(hold, limit));
        let response = async {
            if hold.is_zero() {
                poller.permit = capacity.request_permit(limit).await;
            }
            sink.still_leads()?;
            Ok::<_, Halted>(match limit > idle_limit {
                true => Box::pin(client.call_large(&poll)).await,
                false => client.call(&poll).await,
            })
        };
        let Some(response) = stop.run_until_cancelled(response).await.transpose()? else {
            break;
        };
        // Boxed, so that the future of an idle poll stays small.
        let (moved, events) = match response {
            Ok(response) => Box::pin(poller.store(&response, hold.is_zero())).await?,
            Err(RelayError::Refused(refusal)) => {
                Box::pin(poller.recover(refusal)).await?;
                (true, 0)
            }
            Err(error) => return Err(error.into()),
        };
        poller.permit = None;
        if !moved && !hold.is_zero() {
            sleep_until(started + EMPTY_POLL_INTERVAL).await;
        }
        let has_backlog = events >= limit || (moved && hold.is_zero());
        (hold, limit) = if has_backlog {
            (Duration::ZERO, PAGE_SIZE)
        } else if *awaits_catch_up.borrow() {
            (short_hold, idle_limit)
        } else {
            (HOLD, idle_limit)
        };
        unacknowledged = moved;
    }
    if unacknowledged && style == PollStyle::Cursor {
        // This poll only acknowledges. What it returns is left for the next leader.
        let last = poller.poll(Duration::ZERO, 1);
        timeout(LAST_POLL_TIMEOUT, client.call(&last)).await.ok();
    }
    Ok(())
}

impl Poller<'_> {
    fn poll(&self, hold: Duration, limit: usize) -> Call {
        let parameter = match self.style {
            PollStyle::Cursor => "cursor",
            PollStyle::After => "after",
        };
        Call {
            hold,
            ..Call::get(&["v1", "events"])
                .query(parameter, &*self.position)
                .query("timeout", &*hold.as_secs().to_string())
                .query("limit", &*limit.to_string())
        }
    }

    async fn move_to(&mut self, position: String) -> Result<(), SourceError> {
        self.sink.save_position(&position).await?;
        self.position = position;
        Ok(())
    }

    fn connected(&self) {
        let resume = match self.style {
            PollStyle::Cursor => Resume::Unknown,
            PollStyle::After => Resume::OwnPosition,
        };
        self.sink.connected(PAGE_SIZE, resume);
    }

    /// Stores a page. Returns whether the position has moved, and how many events the page held.
    async fn store(
        &mut self,
        response: &RelayResponse,
        catching_up: bool,
    ) -> Result<(bool, usize), SourceError> {
        let page: EventPage = response.json()?;
        let no_cursor = || RelayError::Protocol("a page has no `next_cursor`".into());
        let next = page.next_cursor.scalar().ok_or_else(no_cursor)?;
        self.connected();
        let latest = page.latest.read();
        if page.events.is_empty() && self.is_beyond(latest) {
            // Nothing says where the log was cut back to, or whether it has grown again since.
            return self.rewind(0).await.map(|()| (true, 0));
        }
        let slice = |event: &&RawValue| response.body.slice_ref(event.get().as_bytes());
        let events: Vec<Bytes> = page.events.iter().map(slice).collect();
        let saved = self.sink.position()?.is_some();
        let latest_at_start = latest.filter(|_| catching_up);
        if let Some(gap) = self.missing_before(events.first(), latest_at_start, saved) {
            self.report(gap).await?;
        }
        let count = events.len();
        if count > 0 {
            let _reservation = self.sink.capacity().reserve(count, response.body.len()).await;
            offer_all(self.sink, events).await?;
        }
        if count == 0 || latest.is_some() && latest == next.parse().ok() {
            self.sink.caught_up();
        }
        let moved = next != self.position;
        if moved || !saved && latest == Some(0) {
            self.move_to(next).await?;
        }
        Ok((moved, count))
    }

    fn is_beyond(&self, end: Option<u64>) -> bool {
        self.position.parse().ok().zip(end).is_some_and(|(position, end): (u64, _)| position > end)
    }

    async fn report(&mut self, gap: Gap) -> Result<(), Halted> {
        self.permit = None;
        self.sink.report(gap).await
    }

    /// The sequences missing before this page, since `after` drops old events silently. With no
    /// `saved` position, they may be from before the bridge first started.
    fn missing_before(
        &self,
        first: Option<&Bytes>,
        latest: Option<u64>,
        saved: bool,
    ) -> Option<Gap> {
        #[derive(Deserialize)]
        struct Sequenced {
            sequence: u64,
        }

        let after: u64 = self.position.parse().ok()?;
        let through = match first {
            _ if self.style != PollStyle::After => return None,
            Some(first) => {
                let Sequenced { sequence } = serde_json::from_slice(first).ok()?;
                sequence.saturating_sub(1)
            }
            None => latest?,
        };
        (through > after).then_some(Gap::Missing {
            after,
            through,
            certain: saved && first.is_some(),
        })
    }

    /// Moves back to `position`, because Relay has lost the end of its log.
    async fn rewind(&mut self, position: u64) -> Result<(), SourceError> {
        tracing::warn!(from = self.position, to = position, "the poll was ahead of Relay's log");
        self.permit = None;
        self.sink.expect_old_events().await?;
        self.move_to(position.to_string()).await
    }

    /// Moves off a cursor that Relay will never accept again. Any other refusal is an error.
    async fn recover(&mut self, refusal: Box<ErrorResponse>) -> Result<(), SourceError> {
        let detail = |name: &str| refusal.details.get(name)?.as_u64();
        let highest = detail("highest_delivered_cursor");
        let end = highest.or_else(|| detail("latest_sequence"));
        let error = match (refusal.status, refusal.code.as_str(), highest, end) {
            (StatusCode::CONFLICT, "terminated_by_other_consumer", ..) => RelayError::OtherConsumer,
            (StatusCode::CONFLICT, "conflict", ..) => RelayError::webhook_in_the_way(),
            // Only ever move back: a step forward would acknowledge events that nobody has stored.
            (StatusCode::UNPROCESSABLE_ENTITY, _, _, Some(end)) if self.is_beyond(Some(end)) => {
                return self.rewind(end).await;
            }
            (StatusCode::GONE, _, Some(expired), _) => {
                return self.reconcile(expired, detail("resume_cursor")).await;
            }
            (StatusCode::GONE, ..) => RelayError::Setup(Problem::new(
                "Relay says that the cursor has expired, but not where to resume",
                "Ask Relay's support to reset the agent's cursor.",
            )),
            _ => RelayError::Refused(refusal),
        };
        Err(error.into())
    }

    /// Reports the gap behind an expired cursor, then asks Relay where to resume.
    async fn reconcile(&mut self, expired: u64, offered: Option<u64>) -> Result<(), SourceError> {
        #[derive(Deserialize)]
        struct Reconciled {
            resume_cursor: u64,
        }

        // The same cursor can expire twice, each time with more events behind it.
        let cursor = format!("{expired}-{}", offered.unwrap_or_default());
        let key = format!("reconcile-{}", digest::hex(&[&cursor]));
        self.connected();
        self.report(Gap::CursorExpired { cursor }).await?;
        let body = json!({"expired_cursor": expired, "history_reconciled": true});
        let call = Call::post(&["v1", "events", "reconcile"], &body).keyed(key);
        let resume = match (self.client.call(&call).await, offered) {
            (Ok(response), _) => response.json::<Reconciled>()?.resume_cursor,
            // No gap is left: an earlier leader reconciled, and died before saving the position.
            (Err(error), Some(offered))
                if error.status() == Some(StatusCode::CONFLICT) && offered <= expired =>
            {
                offered
            }
            (Err(error), _) => return Err(error.into()),
        };
        if resume.to_string() == self.position {
            return Err(RelayError::Protocol("it resumes at the expired cursor".into()).into());
        }
        self.move_to(resume.to_string()).await
    }
}
