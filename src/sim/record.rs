//! The records of what the simulator saw, which tests check and the demo prints.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// A kind of request, whatever its path is in this API version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    /// In a fault: every request, those to unknown routes included.
    Any,
    Identity,
    /// The WebSocket upgrade.
    Socket,
    Poll,
    Reconcile,
    Send,
    React,
    Typing,
    Read,
    Attachment,
    /// Listing conversations, or reading one's details.
    Chats,
    /// Reading messages.
    History,
    /// Managing webhooks. On `current`, listing them is also how a client detects the API version.
    Webhooks,
}

/// The transport by which an event was delivered or acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    /// Delivered by an `event` frame, and acknowledged by an `ack` frame.
    Socket,
    /// Delivered in a page, and acknowledged by a later poll that starts past the event.
    Poll,
    /// Delivered by a request, and acknowledged by a 2xx.
    Webhook,
}

/// An event, and its status at the moment when this copy was taken.
#[derive(Clone, Debug)]
pub struct Event {
    /// Its position among the agent's events, from 0.
    pub index: usize,
    pub id: Arc<str>,
    pub event_type: Arc<str>,
    pub conversation_id: Option<Arc<str>>,
    pub message_id: Option<Arc<str>>,
    /// The envelope, exactly as it goes on the wire.
    pub body: Bytes,
    pub created_at: Timestamp,
    pub emitted: Instant,
    /// When it was first delivered.
    pub delivered: Option<Instant>,
    pub deliveries: u32,
    pub acknowledged: Option<(Instant, Via)>,
    /// The client can no longer get it: it expired, was filtered out or taken by another consumer,
    /// or its webhook was given up.
    pub lost: bool,
}

impl Event {
    pub fn is_pending(&self) -> bool {
        self.acknowledged.is_none() && !self.lost
    }
}

/// A send that Relay accepted. An idempotent replay adds none.
#[derive(Clone, Debug, Serialize)]
pub struct Sent {
    /// The conversation's name in the simulator.
    pub conversation: Arc<str>,
    pub conversation_id: Arc<str>,
    /// One id; on `cursor`, one per message that the parts became.
    pub message_ids: Vec<Arc<str>>,
    /// On `after`, the `message_id` that the client minted.
    pub idempotency_key: Option<String>,
    /// The text parts, joined by newlines.
    pub text: String,
    /// The `parts` array, byte for byte as the client wrote it.
    pub parts: Box<RawValue>,
    /// The id of the message that this one answers.
    pub reply_to: Option<String>,
    pub created_at: Timestamp,
    #[serde(skip)]
    pub received: Instant,
}

/// Something other than a send that an agent did.
#[derive(Clone, Debug, Serialize)]
pub struct Action {
    /// `react`, `unreact`, `typing`, `stop_typing`, `read`, `delivered` or `responding`.
    pub name: &'static str,
    pub conversation_id: Arc<str>,
    pub message_id: Option<String>,
    /// The emoji, or the name of a tapback such as `love`.
    pub reaction: Option<String>,
}

/// A request to Relay's API.
#[derive(Clone, Debug)]
pub struct Request {
    /// `None` without a valid token.
    pub agent_id: Option<Arc<str>>,
    /// `None` if this API version has no such route.
    pub route: Option<Route>,
    pub method: String,
    pub path: String,
    pub query: String,
    pub user_agent: Option<String>,
    pub idempotency_key: Option<String>,
    pub body: Bytes,
    pub received: Instant,
    /// `None` while it is held, or if it never got an answer.
    pub status: Option<u16>,
}

/// A completed FULL sync or reconcile.
#[derive(Clone, Copy, Debug)]
pub struct Resync {
    pub completed: Instant,
    /// [`Counts::history_pages`] at that moment.
    pub history_pages: usize,
}

/// One agent's running totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counts {
    pub emitted: usize,
    /// Events delivered at least once.
    pub delivered: usize,
    /// Deliveries, repeats included.
    pub deliveries: usize,
    pub acknowledged: usize,
    /// See [`Event::lost`].
    pub lost: usize,
    /// The length of the transcript.
    pub sent: usize,
    /// Sends answered from their idempotency key.
    pub replayed_sends: usize,
    pub actions: usize,
    /// 429s from the rate limits; injected ones do not count.
    pub rate_limited: usize,
    /// Consuming sockets open now.
    pub sockets: usize,
    pub most_sockets: usize,
    pub sockets_opened: usize,
    /// Heartbeat frames from the client.
    pub heartbeats: usize,
    /// Polls in progress now.
    pub pollers: usize,
    pub most_pollers: usize,
    pub polls: usize,
    /// Webhook attempts that did not end in an acknowledgement.
    pub webhook_failures: usize,
    /// Pages of messages served.
    pub history_pages: usize,
    pub resyncs: usize,
    pub violations: usize,
}

impl Counts {
    /// Events that Relay still wants acknowledged.
    pub fn pending(&self) -> usize {
        self.emitted - self.acknowledged - self.lost
    }
}

/// Something that happened to one agent, as [`Sim::happenings`](super::Sim::happenings) reports it.
#[derive(Clone, Debug)]
pub struct Happening {
    pub agent_id: Arc<str>,
    pub what: What,
}

/// The kinds of [`Happening`].
#[derive(Clone, Debug)]
pub enum What {
    /// A person wrote, in the conversation of this name.
    Said {
        conversation: Arc<str>,
        text: String,
        event: Event,
    },
    Delivered(Event, Via),
    Acknowledged(Event, Via),
    Lost(Event),
    Sent(Sent),
    Acted(Action),
    SocketOpened,
    SocketClosed,
    Resynced,
    Violation(String),
}
