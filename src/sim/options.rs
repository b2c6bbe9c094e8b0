//! The simulator's options: which API version it serves, and how.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

/// A version of Relay's agent API.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Generation {
    /// WebSocket or webhooks
    #[default]
    Current,
    /// Long poll whose cursor acknowledges, or webhooks
    Cursor,
    /// Long poll of a log, and webhooks
    After,
}

/// What the `after` API version calls a conversation, in routes and fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Spelling {
    #[default]
    Chat,
    Conversation,
}

/// Who keeps a socket alive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Heartbeat {
    /// The client must send `ping` frames.
    #[default]
    ClientPings,
    /// Relay sends `ping` frames, and the client must answer them.
    ServerPings,
}

/// The defaults are Relay's own behaviour, on a free loopback port.
#[derive(Clone, Debug)]
pub struct Options {
    pub generation: Generation,
    /// Matters on `after` only.
    pub spelling: Spelling,
    /// Older shapes. `current`: no `/v1/me`, and no `chat_id` or `from_handle` in message events.
    /// `cursor`: a send answers with one `message`.
    pub early_revision: bool,
    /// On `after`, serve `/v1/webhook` (one receiver) in place of `/v1/webhooks`.
    pub single_webhook: bool,
    pub listen: SocketAddr,
    /// How many agents exist at the start.
    pub agents: usize,
    /// Tokens of the first agents; the others get made-up ones.
    pub tokens: Vec<String>,
    pub rate_limits: bool,
    /// On `current`, whether an agent's sends come back to it as `message.sent`.
    pub echo_sends: bool,
    pub max_in_flight: u64,
    pub heartbeat: Heartbeat,
    pub heartbeat_interval: Duration,
    /// A socket with no heartbeat for this long is closed with 4408.
    pub heartbeat_timeout: Duration,
    /// Webhook requests in flight per agent. With 1 and no failures they arrive in order.
    pub webhook_concurrency: usize,
    pub webhook_timeout: Duration,
    /// Multiplies the gaps between webhook attempts: at 0.001 Relay's 27 minutes take 1.6 s.
    pub time_scale: f64,
    /// Seeds the faults that hit a share of requests. Ids come from `fastrand`'s own generator.
    pub seed: u64,
    /// For long runs: keep no request log and, except on `after`, no acknowledged event's body.
    pub frugal: bool,
}

impl Options {
    pub fn new(generation: Generation) -> Self {
        Self { generation, ..Self::default() }
    }

    /// Without rate limits and `message.sent` echoes, as most tests and all benchmarks want it.
    pub fn quiet(generation: Generation) -> Self {
        Self { rate_limits: false, echo_sends: false, ..Self::new(generation) }
    }

    /// Whether routes and fields say `chat`, and not `conversation`.
    pub(super) fn says_chat(&self) -> bool {
        match self.generation {
            Generation::Current => true,
            Generation::Cursor => false,
            Generation::After => self.spelling == Spelling::Chat,
        }
    }

    /// The field that holds a conversation's id.
    pub(super) fn id_field(&self) -> &'static str {
        if self.says_chat() { "chat_id" } else { "conversation_id" }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            generation: Generation::Current,
            spelling: Spelling::Chat,
            early_revision: false,
            single_webhook: false,
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            agents: 1,
            tokens: Vec::new(),
            rate_limits: true,
            echo_sends: true,
            max_in_flight: 64,
            heartbeat: Heartbeat::ClientPings,
            heartbeat_interval: Duration::from_secs(30),
            heartbeat_timeout: Duration::from_secs(60),
            webhook_concurrency: 16,
            webhook_timeout: Duration::from_secs(10),
            time_scale: 1.0,
            seed: 0,
            frugal: false,
        }
    }
}
