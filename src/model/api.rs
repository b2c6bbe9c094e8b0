//! The versions of Relay's API, and the transports that deliver its events.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A version of Relay's API. The older two are named for the parameter that their poll takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ApiVersion {
    Current,
    Cursor,
    After,
}

impl ApiVersion {
    pub fn name(self) -> &'static str {
        match self {
            Self::Current => "current",
            Self::Cursor => "cursor",
            Self::After => "after",
        }
    }
}

/// How an agent's events reach the bridge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Websocket,
    Poll,
    Webhook,
}

impl Transport {
    pub fn name(self) -> &'static str {
        match self {
            Self::Websocket => "websocket",
            Self::Poll => "poll",
            Self::Webhook => "webhook",
        }
    }
}
