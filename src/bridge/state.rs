//! The values that a leader saves in the broker for the next one. `docs/stored-state.md` describes each.

use std::collections::BTreeMap;
use std::net::IpAddr;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use url::Url;

use crate::broker::{BrokerError, Receipt, Result, SavedState, Session};
use crate::util::problem::Problem;
use crate::util::{digest, json};

const VERSION: u32 = 1;
const ORIGIN: &str = "origin";

pub struct State {
    session: Session,
    values: Mutex<BTreeMap<String, Bytes>>,
    receipt: Receipt,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    value: T,
}

/// The key of one agent's value of the given kind. Agent ids are opaque, so they are hashed.
pub fn agent_key(kind: &str, source: &str) -> String {
    format!("{kind}.{}", digest::hex(&[source]))
}

/// Which Relay a URL names. All loopback URLs count as one, since a simulator's port changes.
pub fn origin_of(url: &Url) -> String {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    if host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) {
        "loopback".to_owned()
    } else {
        url.origin().ascii_serialization()
    }
}

impl State {
    pub async fn load(session: &Session) -> Result<Self> {
        let SavedState { values, receipt } =
            session.call(session.state_store().load_state()).await?;
        Ok(Self {
            session: session.clone(),
            values: Mutex::new(values.into_iter().collect()),
            receipt,
        })
    }

    /// Covers the events and results that earlier leaders stored, as these values record them.
    pub(super) fn receipt(&self) -> Receipt {
        self.receipt
    }

    /// Refuses a prefix that belongs to another Relay, or that a newer release has written.
    pub fn admit(&self, origin: &str) -> std::result::Result<(), Problem> {
        match self.get::<String>(ORIGIN).map_err(|error| error.problem())? {
            Some(known) if known != origin => Err(Problem::new(
                format!("this prefix serves the Relay at {known}, not the one at {origin}"),
                "Correct `relay.url`, or give this bridge a `broker.prefix` of its own.",
            )),
            _ => Ok(()),
        }
    }

    pub fn is_claimed(&self) -> bool {
        self.values.lock().contains_key(ORIGIN)
    }

    /// Binds the prefix to `origin`, if it is new.
    pub async fn claim(&self, origin: &str) -> Result<()> {
        match self.get::<String>(ORIGIN)? {
            Some(_) => Ok(()),
            None => self.put(ORIGIN, &origin).await,
        }
    }

    /// A value that cannot be read ends the session: acting without it could lose or repeat
    /// messages.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let stored = self.values.lock().get(key).cloned();
        self.session.fail_on_error(stored.map(|stored| decode(key, &stored)).transpose())
    }

    /// Removes every value of one kind from memory, and returns them.
    pub fn take_all<T: DeserializeOwned>(&self, kind: &str) -> Result<Vec<T>> {
        let mut values = self.values.lock();
        let of_kind = |key: &str| key.split_once('.').is_some_and(|(found, _)| found == kind);
        let taken = values.extract_if(.., |key, _| of_kind(key));
        taken.map(|(key, stored)| decode(&key, &stored)).collect()
    }

    /// Saves a value, and keeps a copy for [`Self::get`].
    pub async fn put(&self, key: &str, value: &impl Serialize) -> Result<()> {
        let stored = encode(value);
        self.save(key, stored.clone()).await?;
        self.values.lock().insert(key.to_owned(), stored);
        Ok(())
    }

    /// Saves an [`encode`]d value for the next leader, and keeps no copy.
    pub async fn save(&self, key: &str, stored: Bytes) -> Result<()> {
        let saved = self.session.call(self.session.state_store().save_state(key, stored));
        // Even a refusal ends the session: the next leader would lack the value.
        saved.await.inspect_err(|cause| self.session.fail(cause.clone()))
    }
}

pub fn encode(value: &impl Serialize) -> Bytes {
    json::to_bytes(&Versioned { version: VERSION, value })
}

pub fn decode<T: DeserializeOwned>(key: &str, stored: &[u8]) -> Result<T> {
    let damaged = |error: serde_json::Error| {
        BrokerError::setup(
            format!("the stored value `{key}` is damaged: {error}"),
            "Only the bridge may write to its state. Restore it, or use a new `broker.prefix`.",
        )
    };
    let Versioned::<&RawValue> { version, value } =
        serde_json::from_slice(stored).map_err(damaged)?;
    if version != VERSION {
        return Err(BrokerError::setup(
            format!("the stored value `{key}` has format {version}; this release reads {VERSION}"),
            "Run the release that wrote it, or a newer one.",
        ));
    }
    serde_json::from_str(value.get()).map_err(damaged)
}
