//! The trait that each API version implements.

use std::time::Duration;

use super::key::IdempotencyKey;
use crate::model::api::{ApiVersion, Transport};
use crate::model::command::{Action, Failure, Reaction, SendMessage};
use crate::relay::call::Call;

/// Builds the calls of one API version. It sends none.
pub trait Api: std::marker::Send + Sync {
    fn profile(&self) -> ApiProfile;

    /// One call per message. Each must be the same on every redelivery.
    fn send(&self, send: &SendMessage, key: &IdempotencyKey) -> Result<Vec<Call>, Failure>;

    fn react(&self, reaction: &Reaction) -> Result<Call, Failure>;

    fn typing(&self, conversation: &str, started: bool, invocation_id: Option<&str>) -> Call;

    fn read(&self, conversation: &str, message: Option<&str>) -> Result<Call, Failure>;

    fn rates(&self, action: &Action) -> Rates;

    /// Classifies the write of a `request` command. `path` is in lower case.
    fn write_route(&self, method: &str, path: &[&str]) -> WriteRoute;

    /// A page of a chat's messages, newest first.
    fn messages(&self, chat: &str, from: Option<&str>) -> Call;
}

/// What repeating a write to a route does.
pub enum WriteRoute {
    /// Performing it twice does no harm.
    Repeatable,
    /// Relay performs it once per idempotency key.
    Keyed,
    /// Relay performs it once per `message_id`, if the body has one.
    KeyedByMessageId,
    /// Relay performs it each time, as far as is known.
    Unkeyed,
    /// Its body is a file.
    Upload,
}

/// The fixed facts about an API version.
#[derive(Clone, Copy)]
pub struct ApiProfile {
    pub version: ApiVersion,
    /// The transport that delivers events when there is no webhook.
    pub transport: Transport,
    pub webhook_stops_pull: bool,
    /// The path segment for conversations.
    pub chats: &'static str,
    /// The path segment for webhook subscriptions.
    pub subscriptions: &'static str,
}

/// At most `count` requests in any span of `per`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    /// Requests with different names do not count against each other.
    pub name: &'static str,
    pub count: usize,
    pub per: Duration,
}

/// Relay's rate limits on one kind of action.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rates {
    pub per_conversation: Option<Rate>,
    pub per_agent: Option<Rate>,
}

impl Rate {
    pub(super) const fn new(name: &'static str, count: usize, seconds: u64) -> Self {
        let per = Duration::from_secs(seconds);
        Self { name, count, per }
    }
}
