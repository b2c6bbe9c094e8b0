//! A message as read from a broker.

use futures_util::stream::BoxStream;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::error::Result;
use super::offsets::Position;
use crate::model::message::Message;

pub type Messages = BoxStream<'static, Result<Stored>>;

/// Anyone may have written it.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    pub message: Message,
    /// On brokers with a log.
    pub position: Option<Position>,
    /// On brokers with a log, the same on every delivery.
    pub time: Option<Timestamp>,
    pub reply_to: Option<ReplyTo>,
}

/// Where a command's sender waits for the result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplyTo {
    pub address: String,
    pub correlation_id: Option<String>,
}
