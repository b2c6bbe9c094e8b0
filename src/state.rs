//! The leader's small values in the broker. `docs/stored-state.md` describes each.

use std::collections::HashMap;
use std::net::IpAddr;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::broker::{BrokerError, Result, Session};
use crate::problem::Problem;
use crate::{digest, json};

const VERSION: u32 = 1;
const ORIGIN: &str = "origin";

pub struct State {
    session: Session,
    values: Mutex<HashMap<String, Bytes>>,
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

/// What a prefix remembers of a Relay URL. Simulators come and go on any loopback port.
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
        let values = session.call(session.broker().load_state()).await?;
        Ok(Self {
            session: session.clone(),
            values: Mutex::new(values),
        })
    }

    /// Refuses a prefix that belongs to another Relay, or that a newer release has written.
    pub fn admit(&self, origin: &str) -> std::result::Result<(), Problem> {
        match self
            .get::<String>(ORIGIN)
            .map_err(|error| error.problem())?
        {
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

    /// A value that cannot be read ends the session: acting without it could lose or double.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let stored = self.values.lock().get(key).cloned();
        (self.session).note(stored.map(|stored| decode(key, &stored)).transpose())
    }

    /// Removes every value of one kind from memory, and returns them.
    pub fn take_all<T: DeserializeOwned>(&self, kind: &str) -> Result<Vec<T>> {
        let mut values = self.values.lock();
        let of_kind = |key: &str| key.split_once('.').is_some_and(|(found, _)| found == kind);
        let taken = values.extract_if(|key, _| of_kind(key));
        taken.map(|(key, stored)| decode(&key, &stored)).collect()
    }

    /// Saves a value that `get` will be asked for.
    pub async fn put(&self, key: &str, value: &impl Serialize) -> Result<()> {
        let stored = encode(value);
        self.save(key, stored.clone()).await?;
        self.values.lock().insert(key.to_owned(), stored);
        Ok(())
    }

    /// Saves an [`encode`]d value for the next leader only.
    pub async fn save(&self, key: &str, stored: Bytes) -> Result<()> {
        let saved = self
            .session
            .call(self.session.broker().save_state(key, stored));
        // A refusal spares the session, but state that cannot be saved must not.
        (saved.await).inspect_err(|cause| self.session.fail(cause.clone()))
    }
}

pub fn encode(value: &impl Serialize) -> Bytes {
    json::to_bytes(&Versioned {
        version: VERSION,
        value,
    })
}

fn decode<T: DeserializeOwned>(key: &str, stored: &[u8]) -> Result<T> {
    let damaged = |error: serde_json::Error| {
        BrokerError::setup(
            format!("the stored value `{key}` is damaged: {error}"),
            "Only the bridge may write to its state. Restore it, or use a new `broker.prefix`.",
        )
    };
    let Versioned { version, value } = serde_json::from_slice(stored).map_err(damaged)?;
    if version != VERSION {
        return Err(BrokerError::setup(
            format!("the stored value `{key}` has format {version}; this release reads {VERSION}"),
            "Run the release that wrote it, or a newer one.",
        ));
    }
    serde_json::from_value(value).map_err(damaged)
}
