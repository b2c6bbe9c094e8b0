//! One command that has been read and is not finished yet.

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::command_identity::{CommandIdentity, LogPosition};
use super::command_reader::{Arrival, is_usable_header};
use super::indicator::Indicator;
use super::journal::AckHandle;
use crate::broker::ReplyTo;

/// Small and unparsed, since a whole window of them waits.
pub struct Job {
    pub handle: AckHandle,
    pub identity: CommandIdentity,
    pub log_position: Option<LogPosition>,
    pub indicator: Option<Box<Indicator>>,
    /// An earlier leader began its request, which must not be repeated.
    pub is_in_doubt: bool,
    /// An earlier leader may have finished it, though no result is left to say so.
    pub may_be_finished: bool,
    stalled_for: Mutex<Duration>,
    pub reply_to: Option<Box<ReplyTo>>,
    pub body: Bytes,
    headers: Box<[(Cow<'static, str>, String)]>,
}

impl Job {
    pub fn new(arrival: Arrival, indicator: Option<Indicator>) -> Self {
        let delivery = arrival.delivery;
        Self {
            handle: arrival.handle,
            identity: arrival.identity,
            log_position: LogPosition::of(&delivery),
            indicator: indicator.map(Box::new),
            is_in_doubt: false,
            may_be_finished: false,
            stalled_for: Mutex::default(),
            reply_to: delivery.stored.reply_to.map(Box::new),
            body: delivery.stored.message.body,
            headers: delivery.stored.message.headers.into(),
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().find(|(key, _)| key == name)?;
        is_usable_header(value).then_some(value)
    }

    /// How long it has waited for Relay to work. Pacing and rate limits are no part of that.
    pub fn stalled_for(&self) -> Duration {
        *self.stalled_for.lock()
    }

    pub fn note_stall(&self, since: Instant) {
        *self.stalled_for.lock() += since.elapsed();
    }
}
