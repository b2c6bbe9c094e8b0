//! One command whose turn has come.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::command_record::{CommandNumber, CommandRecord};
use super::indicator::Indicator;
use crate::model::command::Labels;
use crate::model::dead_letter::KEY_HEADER;

pub struct Job {
    pub number: CommandNumber,
    pub record: Arc<CommandRecord>,
    pub indicator: Option<Indicator>,
    stalled_for: Mutex<Duration>,
}

impl Job {
    pub fn new(number: CommandNumber, record: Arc<CommandRecord>) -> Self {
        Self { number, record, indicator: None, stalled_for: Mutex::default() }
    }

    #[must_use]
    pub fn with_indicator(self, indicator: Option<Indicator>) -> Self {
        Self { indicator, ..self }
    }

    pub fn idempotency_key(&self, labels: &Labels) -> String {
        let given = labels.idempotency_key.as_deref().or_else(|| self.record.header(KEY_HEADER));
        given.map_or_else(|| self.record.identity.key(), str::to_owned)
    }

    /// How long it has waited for Relay to work. Pacing and rate limits are no part of that.
    pub fn stalled_for(&self) -> Duration {
        *self.stalled_for.lock()
    }

    pub fn note_stall(&self, since: Instant) {
        *self.stalled_for.lock() += since.elapsed();
    }
}
