//! The long poll of the `cursor` and `after` generations.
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

use super::client::{Answer, Call, Client};
use super::{Refusal, RelayError};
use crate::digest;
use crate::json::Loose;
use crate::problem::Problem;
use crate::source::{Gap, Halted, Resume, Sink, SourceError, offer_all};

const PAGE: usize = 100;
const HOLD: Duration = Duration::from_secs(25);
const SHORT_POLLS_PER_SECOND: usize = 50;
/// Keeps a Relay that does not hold empty polls from being asked in a tight loop.
const BETWEEN_EMPTY_POLLS: Duration = Duration::from_millis(250);
/// A Relay that hangs must not hold up the handover: the successor's first poll acknowledges too.
const LAST_POLL_WITHIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Cursor,
    After,
}

#[derive(Deserialize)]
struct Page<'a> {
    #[serde(borrow)]
    events: Vec<&'a RawValue>,
    next_cursor: Loose<'a>,
    #[serde(default)]
    latest: Loose<'a>,
}

struct Poller<'a> {
    client: &'a Client,
    style: Style,
    sink: &'a dyn Sink,
    position: String,
    /// Held from a poll for a backlog until its page is stored, or there is a long wait.
    turn: Option<SemaphorePermit<'a>>,
}

pub async fn run(
    client: &Client,
    style: Style,
    sink: &dyn Sink,
    stop: &CancellationToken,
) -> Result<(), SourceError> {
    let position = sink.position()?.unwrap_or_else(|| "0".to_owned());
    let mut poller = Poller {
        client,
        style,
        sink,
        position,
        turn: None,
    };
    let (capacity, awaits_catch_up) = (sink.capacity(), sink.awaits_catch_up());
    // Held polls may all answer at once, so with many agents each asks for little.
    let short_page = capacity.share().min(PAGE);
    // While a history check waits for an empty page. All agents may, so they share a rate.
    let short_hold =
        Duration::from_secs(capacity.agents().div_ceil(SHORT_POLLS_PER_SECOND) as u64).min(HOLD);
    // The first poll is not held, so that an idle agent is seen to work at once.
    let (mut hold, mut limit) = (Duration::ZERO, short_page);
    let mut unacknowledged = false;
    loop {
        let (started, poll) = (Instant::now(), poller.poll(hold, limit));
        let answer = async {
            if hold.is_zero() {
                poller.turn = capacity.request_turn(limit).await;
            }
            sink.still_leads()?;
            Ok::<_, Halted>(match limit > short_page {
                true => Box::pin(client.call_for_much(&poll)).await,
                false => client.call(&poll).await,
            })
        };
        let Some(answer) = stop.run_until_cancelled(answer).await.transpose()? else {
            break;
        };
        let (moved, events) = match answer {
            Ok(answer) => Box::pin(poller.store(&answer, hold.is_zero())).await?,
            Err(RelayError::Refused(refusal)) => Box::pin(poller.recover(refusal))
                .await
                .map(|()| (true, 0))?,
            Err(error) => return Err(error.into()),
        };
        poller.turn = None;
        if !moved && !hold.is_zero() {
            sleep_until(started + BETWEEN_EMPTY_POLLS).await;
        }
        (hold, limit) = match () {
            () if events >= limit || moved && hold.is_zero() => (Duration::ZERO, PAGE),
            () if *awaits_catch_up.borrow() => (short_hold, short_page),
            () => (HOLD, short_page),
        };
        unacknowledged = moved;
    }
    if unacknowledged && style == Style::Cursor {
        // What this poll returns stays unacknowledged, for the successor.
        let last = poller.poll(Duration::ZERO, 1);
        timeout(LAST_POLL_WITHIN, client.call(&last)).await.ok();
    }
    Ok(())
}

impl Poller<'_> {
    fn poll(&self, hold: Duration, limit: usize) -> Call {
        let parameter = match self.style {
            Style::Cursor => "cursor",
            Style::After => "after",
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
        self.sink.keep_position(&position).await?;
        self.position = position;
        Ok(())
    }

    fn connected(&self) {
        let resume = match self.style {
            Style::Cursor => Resume::Unknown,
            Style::After => Resume::OwnPosition,
        };
        self.sink.connected(PAGE, resume);
    }

    /// Returns whether the position has moved, and how many events the page held.
    async fn store(
        &mut self,
        answer: &Answer,
        catching_up: bool,
    ) -> Result<(bool, usize), SourceError> {
        let page: Page = answer.json()?;
        let no_cursor = || RelayError::Protocol("a page has no `next_cursor`".into());
        let next = page.next_cursor.scalar().ok_or_else(no_cursor)?;
        self.connected();
        let latest = page.latest.read();
        if page.events.is_empty() && self.is_beyond(latest) {
            // Nothing says where the log was cut back to, or whether it has grown again since.
            return self.rewind(0).await.map(|()| (true, 0));
        }
        let slice = |event: &&RawValue| answer.body.slice_ref(event.get().as_bytes());
        let events: Vec<Bytes> = page.events.iter().map(slice).collect();
        let saved = self.sink.position()?.is_some();
        let latest_at_start = latest.filter(|_| catching_up);
        if let Some(hole) = self.hole_before(events.first(), latest_at_start, saved) {
            self.report(hole).await?;
        }
        let count = events.len();
        if count > 0 {
            let _room = self.sink.capacity().reserve(count, answer.body.len()).await;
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
        (self.position.parse().ok().zip(end))
            .is_some_and(|(position, end): (u64, _)| position > end)
    }

    async fn report(&mut self, gap: Gap) -> Result<(), Halted> {
        self.turn = None;
        self.sink.report(gap).await
    }

    /// `after` drops old events without a word. With no `saved` position, they may be from before
    /// the first start.
    fn hole_before(&self, first: Option<&Bytes>, latest: Option<u64>, saved: bool) -> Option<Gap> {
        #[derive(Deserialize)]
        struct Numbered {
            sequence: u64,
        }

        let after: u64 = self.position.parse().ok()?;
        let through = match first {
            _ if self.style != Style::After => return None,
            Some(first) => {
                let Numbered { sequence } = serde_json::from_slice(first).ok()?;
                sequence.saturating_sub(1)
            }
            None => latest?,
        };
        (through > after).then_some(Gap::Hole {
            after,
            through,
            certain: saved && first.is_some(),
        })
    }

    async fn rewind(&mut self, position: u64) -> Result<(), SourceError> {
        tracing::warn!(
            from = self.position,
            to = position,
            "the poll was ahead of Relay's log"
        );
        self.turn = None;
        self.sink.expect_old_events().await?;
        self.move_to(position.to_string()).await
    }

    /// Moves off a cursor that Relay will never take again, or fails.
    async fn recover(&mut self, refusal: Box<Refusal>) -> Result<(), SourceError> {
        let detail = |name: &str| refusal.details.get(name)?.as_u64();
        let highest = detail("highest_delivered_cursor");
        let end = highest.or_else(|| detail("latest_sequence"));
        let error = match (refusal.status, refusal.code.as_str(), highest, end) {
            (StatusCode::CONFLICT, "terminated_by_other_consumer", ..) => RelayError::Rival,
            (StatusCode::CONFLICT, "conflict", ..) => RelayError::webhook_in_the_way(),
            // Only ever downward: a step up would acknowledge events that nobody has stored.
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
            (Ok(answer), _) => answer.json::<Reconciled>()?.resume_cursor,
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
