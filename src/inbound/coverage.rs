//! How far one agent's stored messages are known to match Relay's history.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Far more than an event is stamped after its message, or than Relay's own clocks differ.
pub const CLOCK_MARGIN: Duration = Duration::from_secs(120);

/// Times are on Relay's clock, unless they say otherwise.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    /// Every message before this time is stored or not owed. Of the later ones, the stored message
    /// ids tell. `None` at a first start.
    pub since: Option<Timestamp>,
    /// The last sequence that the bridge has acknowledged on the socket.
    pub acked_through: Option<u64>,
    /// With webhooks, the time up to which the active chats have been checked.
    pub checked_until: Option<Timestamp>,
    /// When the transport became webhooks, on this host's clock. Relay then still has older events
    /// to deliver.
    pub webhooks_began_at: Option<Timestamp>,
    pub doubt: Option<Doubt>,
}

/// A reason to compare every chat with history. It lasts until all of them have been read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Doubt {
    pub reason: Reason,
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
    /// A new leader starts over.
    #[serde(skip)]
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Raised,
    Checking,
    /// Every chat has had its turn. Some may have to be read again.
    Checked,
}

/// The `reason` of a gap event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    FullSync,
    CursorExpired,
    SequenceHole,
    OtherConsumer,
    WebhookSilence,
}

impl Reason {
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

impl Doubt {
    /// Whether the bot has been told of a gap that this doubt keeps open.
    pub fn is_known(&self) -> bool {
        self.announced || !self.failing_chats.is_empty()
    }

    pub fn suspected(reason: Reason) -> Self {
        Self::new(reason, uuid::Uuid::new_v4().to_string(), false)
    }

    pub fn new(reason: Reason, name: String, certain: bool) -> Self {
        Self {
            reason,
            name,
            certain,
            noticed_at: None,
            announced: false,
            failing_chats: BTreeSet::new(),
            stage: Stage::Raised,
        }
    }
}

impl Coverage {
    /// A suspicion during another gap's recovery is part of that gap, unless only chats that keep
    /// failing are left of it.
    pub fn raise(&mut self, mut new: Doubt) {
        if let Some(open) = &mut self.doubt {
            let only_retries = open.announced && !open.failing_chats.is_empty();
            if open.name == new.name || !new.certain && !only_retries {
                open.certain |= new.certain;
                open.stage = Stage::Raised;
                return;
            }
            new.failing_chats = std::mem::take(&mut open.failing_chats);
            // Without `since`, that time bounds what is owed, and the first gap is still open.
            new.noticed_at = open.noticed_at.filter(|_| self.since.is_none());
        }
        self.doubt = Some(new);
    }

    /// Whether a doubt still needs every chat read.
    pub fn needs_check(&self) -> bool {
        let unchecked = |doubt: &Doubt| matches!(doubt.stage, Stage::Raised | Stage::Checking);
        self.doubt.as_ref().is_some_and(unchecked)
    }

    /// Moves the doubt on to `next`, unless it has been raised again since it was at `from`.
    pub fn advance_doubt(&mut self, from: Stage, next: Stage) {
        if let Some(doubt) = self.doubt.as_mut().filter(|doubt| doubt.stage == from) {
            doubt.stage = next;
        }
    }

    /// Every chat has been compared with history up to `until`.
    pub fn verified(&mut self, until: Timestamp) {
        // With no `since`, the ids of earlier messages were never known, so there is no overlap.
        let overlap = self.since.map_or(Duration::ZERO, |_| CLOCK_MARGIN);
        self.since = self.since.max(until.checked_sub(overlap).ok());
        if !self.needs_check() {
            self.doubt = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_doubt(stage: Stage) -> Coverage {
        let doubt = Doubt::new(Reason::FullSync, "first".into(), true);
        Coverage {
            doubt: Some(Doubt { stage, ..doubt }),
            ..Coverage::default()
        }
    }

    #[test]
    fn a_doubt_that_is_raised_during_a_check_outlasts_it() {
        let mut coverage = in_doubt(Stage::Checking);
        coverage.raise(Doubt::suspected(Reason::OtherConsumer));
        coverage.advance_doubt(Stage::Checking, Stage::Checked);
        coverage.verified(Timestamp::UNIX_EPOCH);
        assert!(coverage.needs_check());
        assert_eq!(coverage.doubt.unwrap().reason, Reason::FullSync);
    }

    #[test]
    fn a_chat_that_keeps_failing_does_not_hide_the_next_gap() {
        let mut coverage = in_doubt(Stage::Checked);
        let doubt = coverage.doubt.as_mut().unwrap();
        (doubt.announced, doubt.failing_chats) = (true, [7].into());
        let mut coverage: Coverage = serde_json::from_value(serde_json::json!(coverage)).unwrap();
        coverage.raise(Doubt::suspected(Reason::OtherConsumer));
        let doubt = coverage.doubt.unwrap();
        assert_eq!(
            (doubt.reason, doubt.failing_chats),
            (Reason::OtherConsumer, [7].into())
        );
    }
}
