//! How far one agent's stored messages are known to match Relay's history.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Covers the delay between a message and its event, and the skew among Relay's own clocks.
pub const CLOCK_MARGIN: Duration = Duration::from_secs(120);

/// Times are on Relay's clock, unless they say otherwise.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    /// Messages before this time need no check. Later ones are checked against the stored message
    /// ids. `None` at a first start.
    pub since: Option<Timestamp>,
    /// The last sequence that the bridge has acknowledged on the socket.
    pub acked_through: Option<u64>,
    /// With webhooks, the time up to which the active chats have been checked.
    pub checked_until: Option<Timestamp>,
    /// When the transport became webhooks, on this host's clock. Relay then still has older events
    /// to deliver.
    pub webhooks_began_at: Option<Timestamp>,
    #[serde(rename = "doubt")]
    pub open_gap: Option<OpenGap>,
}

/// A gap that is certain or only suspected. It stays open until every chat has been compared with
/// history.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenGap {
    pub reason: GapReason,
    /// Tells a gap that Relay reports again from a new one, and names the gap event.
    pub name: String,
    /// Relay has said that events are gone. Otherwise it is a gap only if a message is missing.
    pub certain: bool,
    /// When history was first read for it.
    pub noticed_at: Option<Timestamp>,
    /// Whether the gap event is stored.
    pub announced: bool,
    /// Hashes of the chats that an announced gap has yet to fill, because they keep failing.
    pub failing_chats: BTreeSet<u32>,
    /// Not saved: a new leader checks again.
    #[serde(skip)]
    pub stage: CheckStage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CheckStage {
    #[default]
    Pending,
    Checking,
    /// Every chat has had its turn. Some may have to be read again.
    Checked,
}

/// The `reason` of a gap event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GapReason {
    FullSync,
    CursorExpired,
    SequenceHole,
    OtherConsumer,
    WebhookSilence,
}

impl GapReason {
    pub fn cause(self) -> &'static str {
        match self {
            Self::FullSync | Self::CursorExpired | Self::SequenceHole => {
                "events have expired at Relay before the bridge took them"
            }
            Self::OtherConsumer => "another program with this agent's token has taken events",
            Self::WebhookSilence => "Relay has given up on webhooks",
        }
    }

    pub fn fix(self) -> &'static str {
        match self {
            Self::FullSync | Self::CursorExpired | Self::SequenceHole => {
                "Find out why the bridge took no events for so long."
            }
            Self::OtherConsumer => {
                "Stop that program: Relay's CLI, say, or a bridge with another prefix."
            }
            Self::WebhookSilence => "Look for refused requests in the logs of the ingress.",
        }
    }
}

impl OpenGap {
    /// Whether the bot has been told of this gap, or of an earlier one whose chats still fail.
    pub fn is_known(&self) -> bool {
        self.announced || !self.failing_chats.is_empty()
    }

    pub fn suspected(reason: GapReason) -> Self {
        Self::new(reason, uuid::Uuid::new_v4().to_string(), false)
    }

    pub fn new(reason: GapReason, name: String, certain: bool) -> Self {
        Self {
            reason,
            name,
            certain,
            noticed_at: None,
            announced: false,
            failing_chats: BTreeSet::new(),
            stage: CheckStage::Pending,
        }
    }
}

impl Coverage {
    /// A suspected gap merges into the open one, unless all that is left of that is to retry chats
    /// that keep failing.
    pub fn add_gap(&mut self, mut new: OpenGap) {
        if let Some(open) = &mut self.open_gap {
            let only_retries = open.announced && !open.failing_chats.is_empty();
            if open.name == new.name || !new.certain && !only_retries {
                open.certain |= new.certain;
                open.stage = CheckStage::Pending;
                return;
            }
            new.failing_chats = std::mem::take(&mut open.failing_chats);
            // At a first start there is no `since`, so the first gap's time says where to start.
            new.noticed_at = open.noticed_at.filter(|_| self.since.is_none());
        }
        self.open_gap = Some(new);
    }

    /// Whether the open gap still needs every chat read.
    pub fn needs_check(&self) -> bool {
        let unchecked = |open_gap: &OpenGap| {
            matches!(open_gap.stage, CheckStage::Pending | CheckStage::Checking)
        };
        self.open_gap.as_ref().is_some_and(unchecked)
    }

    /// Moves the gap on to `next`, unless it has been reopened since it was at `from`.
    pub fn advance_gap(&mut self, from: CheckStage, next: CheckStage) {
        if let Some(open_gap) = self.open_gap.as_mut().filter(|open_gap| open_gap.stage == from) {
            open_gap.stage = next;
        }
    }

    /// Every chat has been compared with history up to `until`.
    pub fn verified(&mut self, until: Timestamp) {
        // With no `since`, the ids of earlier messages were never known, so there is no overlap.
        let overlap = self.since.map_or(Duration::ZERO, |_| CLOCK_MARGIN);
        self.since = self.since.max(until.checked_sub(overlap).ok());
        if !self.needs_check() {
            self.open_gap = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_open_gap(stage: CheckStage) -> Coverage {
        let open_gap = OpenGap::new(GapReason::FullSync, "first".into(), true);
        Coverage { open_gap: Some(OpenGap { stage, ..open_gap }), ..Coverage::default() }
    }

    #[test]
    fn a_gap_that_is_opened_during_a_check_outlasts_it() {
        let mut coverage = with_open_gap(CheckStage::Checking);
        coverage.add_gap(OpenGap::suspected(GapReason::OtherConsumer));
        coverage.advance_gap(CheckStage::Checking, CheckStage::Checked);
        coverage.verified(Timestamp::UNIX_EPOCH);
        assert!(coverage.needs_check());
        assert_eq!(coverage.open_gap.unwrap().reason, GapReason::FullSync);
    }

    #[test]
    fn a_chat_that_keeps_failing_does_not_hide_the_next_gap() {
        let mut coverage = with_open_gap(CheckStage::Checked);
        let open_gap = coverage.open_gap.as_mut().unwrap();
        (open_gap.announced, open_gap.failing_chats) = (true, [7].into());
        let mut coverage: Coverage = serde_json::from_value(serde_json::json!(coverage)).unwrap();
        coverage.add_gap(OpenGap::suspected(GapReason::OtherConsumer));
        let open_gap = coverage.open_gap.unwrap();
        assert_eq!(
            (open_gap.reason, open_gap.failing_chats),
            (GapReason::OtherConsumer, [7].into())
        );
    }
}
