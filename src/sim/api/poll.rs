//! The long poll of `cursor` and `after`. A position is a count of the agent's events.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use serde_json::json;

use super::{
    Answer, Call, bad_token,
    refusal::{CONFLICT, CURSOR_EXPIRED, EVICTED, INVALID, Refusal, require},
    reply,
};
use crate::sim::{Agent, Generation, Via, state::State};

const ANY_POSITION: std::ops::RangeInclusive<usize> = 0..=usize::MAX >> 1;

#[derive(Default)]
pub struct Ledger {
    acknowledged: usize,
    highest_delivered: usize,
    expired_through: usize,
    /// Events have expired, and the client has not yet reconciled.
    gap: bool,
    /// Counts polls. On `cursor` only the newest may go on.
    turn: u64,
    /// By idempotency key: the expired cursor, and where to resume.
    reconciled: HashMap<String, (u64, usize)>,
}

impl Ledger {
    pub fn expire_through(&mut self, position: usize) {
        self.expired_through = position;
        self.gap = true;
    }

    /// Another consumer has acknowledged these events, and Relay has removed them.
    pub fn sweep_through(&mut self, position: usize) {
        (self.expired_through, self.gap) = (position, false);
        self.highest_delivered = self.highest_delivered.max(position);
        self.acknowledged = position;
    }

    pub fn roll_back(&mut self, position: usize) {
        self.highest_delivered = self.highest_delivered.min(position);
    }
}

/// A poll in progress. It stops counting when it is answered or its client goes away.
struct Poll<'a> {
    agent: &'a Agent,
    position: usize,
    limit: usize,
    turn: u64,
}

impl Drop for Poll<'_> {
    fn drop(&mut self) {
        self.agent.update(|state| state.counts.pollers -= 1);
    }
}

pub async fn poll(agent: &Agent, call: &Call) -> Answer {
    let consuming = agent.shared().options.generation == Generation::Cursor;
    let after = if consuming {
        None
    } else {
        call.number("after", ANY_POSITION)?
    };
    let position = after.or(call.number("cursor", ANY_POSITION)?).unwrap_or(0);
    let limit = call.number("limit", 1..=100)?.unwrap_or(100);
    let timeout = call.number("timeout", 0..=30)?;
    agent.read(|state| state.refuse_with_webhook())?;
    require(timeout.is_some() || !consuming, "timeout is required.")?;

    let turn = agent.update(|state| state.begin_poll(position))?;
    let poll = Poll {
        agent,
        position,
        limit,
        turn,
    };
    let deadline = tokio::time::Instant::now() + Duration::from_secs(timeout.unwrap_or(0) as u64);
    let mut last_look = timeout.unwrap_or(0) == 0;
    loop {
        let news = agent.news();
        if !call
            .token()
            .is_some_and(|token| agent.shared().tokens.read().contains_key(token))
        {
            return Err(bad_token());
        }
        if let Some(page) = agent.update(|state| state.page(&poll, last_look))? {
            return Ok(reply(200, page));
        }
        last_look = tokio::time::timeout_at(deadline, news).await.is_err();
    }
}

impl State {
    fn refuse_with_webhook(&self) -> Result<(), Refusal> {
        if self.generation() == Generation::Cursor && self.webhooks.enabled() > 0 {
            return Err(
                CONFLICT.because("Long polling is not available while a webhook is enabled.")
            );
        }
        Ok(())
    }

    fn refuse_unknown_cursor(&self, cursor: usize) -> Result<(), Refusal> {
        let highest = self.ledger.highest_delivered;
        if self.generation() == Generation::Cursor && cursor > highest {
            let details =
                json!({"field": "cursor", "received": cursor, "highest_delivered_cursor": highest});
            return Err(INVALID
                .because("That cursor was never handed out.")
                .details(details));
        }
        Ok(())
    }

    fn begin_poll(&mut self, position: usize) -> Result<u64, Refusal> {
        self.refuse_unknown_cursor(position)?;
        // On `after`, a position beyond all that was handed over is a probe and says nothing.
        if position <= self.ledger.highest_delivered && !self.switches.lose_acks {
            let now = Instant::now();
            for index in self.ledger.acknowledged..position {
                if self.events[index].delivered.is_some() {
                    self.acknowledge(index, Via::Poll, now);
                }
            }
            self.ledger.acknowledged = self.ledger.acknowledged.max(position);
        }
        self.counts.polls += 1;
        self.counts.pollers += 1;
        self.counts.most_pollers = self.counts.most_pollers.max(self.counts.pollers);
        self.ledger.turn += 1;
        self.news |= self.counts.pollers > 1;
        Ok(self.ledger.turn)
    }

    /// Checked when a poll on `cursor` arrives, and whenever it wakes.
    fn refuse_consumer(&self, poll: &Poll<'_>) -> Result<(), Refusal> {
        self.refuse_with_webhook()?;
        self.refuse_unknown_cursor(poll.position)?;
        let ledger = &self.ledger;
        if poll.turn != ledger.turn || self.switches.rival_poller {
            return Err(EVICTED.because("A newer poll took over."));
        }
        if ledger.gap && poll.position < ledger.expired_through {
            return Err(CURSOR_EXPIRED
                .because("Events after that cursor have expired.")
                .details(json!({
                    "highest_delivered_cursor": ledger.highest_delivered,
                    "resume_cursor": ledger.expired_through,
                    "reconciliation_required": true,
                    "reconciliation_endpoint": "/v1/events/reconcile",
                })));
        }
        Ok(())
    }

    fn page(&mut self, poll: &Poll<'_>, even_if_empty: bool) -> Result<Option<Vec<u8>>, Refusal> {
        if self.generation() == Generation::Cursor {
            self.refuse_consumer(poll)?;
        }
        let latest = self.events.len();
        let start = poll.position.max(self.ledger.expired_through);
        let end = if self.switches.hold_events {
            start
        } else {
            latest
        };
        let retained = (start..end).filter(|&index| !self.events[index].body.is_empty());
        let indexes: Vec<_> = retained.take(poll.limit).collect();
        let next = match indexes.last() {
            Some(last) => last + 1,
            None if even_if_empty => poll.position,
            None => return Ok(None),
        };
        if !indexes.is_empty() {
            self.ledger.highest_delivered = self.ledger.highest_delivered.max(next);
        }
        let size: usize = indexes
            .iter()
            .map(|&index| self.events[index].body.len() + 1)
            .sum();
        let mut page = Vec::with_capacity(size + 128);
        page.extend_from_slice(br#"{"events":["#);
        let now = Instant::now();
        for (place, &index) in indexes.iter().enumerate() {
            page.extend((place > 0).then_some(b','));
            page.extend_from_slice(&self.hand_over(index, Via::Poll, now));
        }
        let end = match self.generation() {
            Generation::After => format!(
                r#"],"next_cursor":{next},"latest":{latest},"has_more":{}}}"#,
                next < latest
            ),
            _ => format!(r#"],"next_cursor":{next}}}"#),
        };
        page.extend_from_slice(end.as_bytes());
        Ok(Some(page))
    }
}

pub fn reconcile(state: &mut State, call: &Call) -> Answer {
    let key = super::send::required_key(call)?;
    let body = call.json()?;
    require(
        body["history_reconciled"] == true,
        "history_reconciled must be true.",
    )?;
    let expired = body["expired_cursor"]
        .as_u64()
        .ok_or_else(|| INVALID.because("expired_cursor must be an integer."))?;
    let ledger = &mut state.ledger;
    let resume = match ledger.reconciled.get(key) {
        Some(&(earlier, resume)) if earlier == expired => resume,
        Some(_) => return Err(super::draft::key_reused()),
        None if !ledger.gap => return Err(CONFLICT.because("There is no gap to reconcile.")),
        None if expired != ledger.highest_delivered as u64 => {
            return Err(CONFLICT.because("expired_cursor is not the highest cursor handed out."));
        }
        None => {
            let resume = ledger.expired_through;
            ledger.gap = false;
            ledger.highest_delivered = ledger.highest_delivered.max(resume);
            ledger.acknowledged = ledger.acknowledged.max(resume);
            ledger.reconciled.insert(key.into(), (expired, resume));
            state.resynced();
            resume
        }
    };
    Ok(reply(
        200,
        json!({"reconciled": true, "resume_cursor": resume}).to_string(),
    ))
}
