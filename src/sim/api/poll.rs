//! The long poll of `cursor` and `after`. A position is a count of the agent's events.

use std::time::Duration;

use serde_json::json;

use super::error::{
    ApiError, CONFLICT, CURSOR_EXPIRED, EVICTED, HandlerResult, INVALID, bad_token, key_reused,
    require, required, respond,
};
use super::request::ApiRequest;
use super::response::reply;
use crate::sim::agent::Agent;
use crate::sim::ids::instant_now;
use crate::sim::options::Generation;
use crate::sim::record::Via;
use crate::sim::state::AgentState;

const ANY_POSITION: std::ops::RangeInclusive<usize> = 0..=usize::MAX >> 1;

/// A poll in progress. It stops counting when it is answered or its client goes away.
struct OpenPoll<'a> {
    agent: &'a Agent,
    position: usize,
    limit: usize,
    poll_number: u64,
}

impl Drop for OpenPoll<'_> {
    fn drop(&mut self) {
        self.agent.update(|state| state.counts.pollers -= 1);
    }
}

pub async fn poll(agent: &Agent, request: &ApiRequest) -> HandlerResult {
    let consuming = agent.shared().options.generation == Generation::Cursor;
    let after = if consuming { None } else { request.number("after", ANY_POSITION)? };
    let position = after.or(request.number("cursor", ANY_POSITION)?).unwrap_or(0);
    let limit = request.number("limit", 1..=100)?.unwrap_or(100);
    let timeout = request.number("timeout", 0..=30)?;
    agent.read(|state| state.refuse_with_webhook())?;
    require(timeout.is_some() || !consuming, "timeout is required.")?;

    let poll_number = agent.update(|state| state.begin_poll(position))?;
    let poll = OpenPoll { agent, position, limit, poll_number };
    let deadline = tokio::time::Instant::now() + Duration::from_secs(timeout.unwrap_or(0) as u64);
    let mut timed_out = timeout.unwrap_or(0) == 0;
    loop {
        let changed = agent.changed();
        let token = request.token().unwrap_or_default();
        if !agent.shared().tokens.read().contains_key(token) {
            return Err(bad_token());
        }
        if let Some(page) = agent.update(|state| state.page(&poll, timed_out))? {
            return Ok(reply(200, page));
        }
        timed_out = tokio::time::timeout_at(deadline, changed).await.is_err();
    }
}

impl AgentState {
    fn refuse_with_webhook(&self) -> Result<(), ApiError> {
        if self.generation() == Generation::Cursor && self.webhooks.enabled() > 0 {
            return Err(
                CONFLICT.because("Long polling is not available while a webhook is enabled.")
            );
        }
        Ok(())
    }

    fn refuse_unknown_cursor(&self, cursor: usize) -> Result<(), ApiError> {
        let highest = self.polls.highest_delivered;
        if self.generation() == Generation::Cursor && cursor > highest {
            let details =
                json!({"field": "cursor", "received": cursor, "highest_delivered_cursor": highest});
            return Err(INVALID.because("That cursor was never handed out.").details(details));
        }
        Ok(())
    }

    fn begin_poll(&mut self, position: usize) -> Result<u64, ApiError> {
        self.refuse_unknown_cursor(position)?;
        // On `after`, a position beyond all that was delivered is a probe and says nothing.
        if position <= self.polls.highest_delivered && !self.disruptions.lose_acks {
            let now = instant_now();
            for index in self.polls.acknowledged..position {
                if self.events[index].delivered.is_some() {
                    self.acknowledge(index, Via::Poll, now);
                }
            }
            self.polls.acknowledged = self.polls.acknowledged.max(position);
        }
        self.counts.polls += 1;
        self.counts.pollers += 1;
        self.counts.most_pollers = self.counts.most_pollers.max(self.counts.pollers);
        self.polls.poll_number += 1;
        self.changed |= self.counts.pollers > 1;
        Ok(self.polls.poll_number)
    }

    /// Checked when a poll on `cursor` arrives, and whenever it wakes.
    fn refuse_consumer(&self, poll: &OpenPoll<'_>) -> Result<(), ApiError> {
        self.refuse_with_webhook()?;
        self.refuse_unknown_cursor(poll.position)?;
        let polls = &self.polls;
        if poll.poll_number != polls.poll_number || self.disruptions.rival_poller {
            return Err(EVICTED.because("A newer poll took over."));
        }
        if polls.gap && poll.position < polls.expired_through {
            return Err(CURSOR_EXPIRED.because("Events after that cursor have expired.").details(
                json!({
                    "highest_delivered_cursor": polls.highest_delivered,
                    "resume_cursor": polls.expired_through,
                    "reconciliation_required": true,
                    "reconciliation_endpoint": "/v1/events/reconcile",
                }),
            ));
        }
        Ok(())
    }

    fn page(
        &mut self,
        poll: &OpenPoll<'_>,
        even_if_empty: bool,
    ) -> Result<Option<Vec<u8>>, ApiError> {
        if self.generation() == Generation::Cursor {
            self.refuse_consumer(poll)?;
        }
        let latest = self.events.len();
        let start = poll.position.max(self.polls.expired_through);
        let end = if self.disruptions.hold_events { start } else { latest };
        let retained = (start..end).filter(|&index| !self.events[index].body.is_empty());
        let indexes: Vec<_> = retained.take(poll.limit).collect();
        let next = match indexes.last() {
            Some(last) => last + 1,
            None if even_if_empty => poll.position,
            None => return Ok(None),
        };
        if !indexes.is_empty() {
            self.polls.highest_delivered = self.polls.highest_delivered.max(next);
        }
        let length = |&index: &usize| self.events[index].body.len() + 1;
        let size: usize = indexes.iter().map(length).sum();
        let mut page = Vec::with_capacity(size + 128);
        page.extend_from_slice(br#"{"events":["#);
        let now = instant_now();
        for (number, &index) in indexes.iter().enumerate() {
            page.extend((number > 0).then_some(b','));
            page.extend_from_slice(&self.deliver(index, Via::Poll, now));
        }
        let has_more = next < latest;
        let end = match self.generation() {
            Generation::After => {
                format!(r#"],"next_cursor":{next},"latest":{latest},"has_more":{has_more}}}"#)
            }
            _ => format!(r#"],"next_cursor":{next}}}"#),
        };
        page.extend_from_slice(end.as_bytes());
        Ok(Some(page))
    }
}

pub fn reconcile(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    let key = request.required_key()?;
    let body = request.json()?;
    let reconciled = body["history_reconciled"] == true;
    require(reconciled, "history_reconciled must be true.")?;
    let expired = body["expired_cursor"].as_u64();
    let expired = required(expired, "expired_cursor must be an integer.")?;
    let polls = &mut state.polls;
    let resume = match polls.reconciled.get(key) {
        Some(&(earlier, resume)) if earlier == expired => resume,
        Some(_) => return Err(key_reused()),
        None if !polls.gap => return Err(CONFLICT.because("There is no gap to reconcile.")),
        None if expired != polls.highest_delivered as u64 => {
            return Err(CONFLICT.because("expired_cursor is not the highest cursor handed out."));
        }
        None => {
            let resume = polls.expired_through;
            polls.gap = false;
            polls.highest_delivered = polls.highest_delivered.max(resume);
            polls.acknowledged = polls.acknowledged.max(resume);
            polls.reconciled.insert(key.into(), (expired, resume));
            state.resynced();
            resume
        }
    };
    respond(200, json!({"reconciled": true, "resume_cursor": resume}))
}
