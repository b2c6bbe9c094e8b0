//! A command as the broker delivered it, with its identity. Parking keeps all of this.

use std::borrow::Cow;
use std::ops::Not;

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::command_identity::{CommandIdentity, LogPosition};
use crate::broker::ReplyTo;
use crate::model::dead_letter::KEY_HEADER;

/// Counts a term's commands in the broker's order, from 1. Those that it inherits come first.
pub type CommandNumber = u64;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct CommandRecord {
    pub identity: CommandIdentity,
    /// Its identity is random and saved nowhere else, so a redelivery gets another.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_unnamed: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log_position: Option<LogPosition>,
    /// When it was published, or else when the bridge first read it.
    pub time: Timestamp,
    /// An earlier leader may have finished it, though no result is left to say so.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub may_be_finished: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reply_to: Option<Box<ReplyTo>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub headers: Vec<(Cow<'static, str>, String)>,
    #[serde(skip)]
    pub body: Bytes,
}

impl CommandRecord {
    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().find(|(key, _)| key == name)?;
        is_usable_header(value).then_some(value)
    }

    /// About what it takes in a page.
    pub fn size(&self) -> usize {
        const FIELDS: usize = 128;
        let headers = self.headers.iter().map(|(name, value)| name.len() + value.len());
        FIELDS + headers.sum::<usize>() + self.body.len()
    }

    /// What it has in common with its redelivery. An unnamed command has an idempotency key, so
    /// an equal one would make the same message.
    pub fn redelivery_key(&self) -> CommandIdentity {
        match self.is_unnamed {
            true => CommandIdentity::named(self.header(KEY_HEADER).unwrap_or_default(), &self.body),
            false => self.identity,
        }
    }
}

/// A command's header is copied into its result's headers, so its length is bounded.
pub fn is_usable_header(value: &str) -> bool {
    (1..=1000).contains(&value.len())
}

#[cfg(test)]
impl CommandRecord {
    pub fn with_body(body: impl Into<Bytes>) -> Self {
        Self {
            identity: CommandIdentity::random(),
            is_unnamed: false,
            log_position: None,
            time: Timestamp::UNIX_EPOCH,
            may_be_finished: false,
            reply_to: None,
            headers: Vec::new(),
            body: body.into(),
        }
    }
}
