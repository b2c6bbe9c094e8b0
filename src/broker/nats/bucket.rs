//! The key-value bucket: the lease at `lease`, and each saved value at `state.<key>`.
//!
//! The library's key-value client is not used, because it reads from any replica, however stale.
//! Each write names the revision that it replaces, so a deposed leader's late write cannot
//! overwrite its successor's.

use std::collections::HashMap;
use std::sync::Arc;

use async_nats::jetstream::ErrorCode;
use async_nats::{HeaderMap, header};
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::TryStreamExt;
use parking_lot::Mutex;

use super::api::decode;
use super::client::NatsClient;
use super::log;
use super::provision::ResolvedStream;
use super::write_queue::{stored_sequence, with_write_timeout};
use crate::broker::register_lease::{Register, Revision};
use crate::broker::{BrokerError, Detail, Result};

const LEASE_KEY: &str = "lease";

#[derive(Clone)]
pub struct Bucket {
    pub client: NatsClient,
    stream: ResolvedStream,
    last_seen: Arc<Mutex<LastSeen>>,
}

/// What this session has read from the bucket or written to it.
#[derive(Default)]
struct LastSeen {
    /// By subject.
    revisions: HashMap<String, Revision>,
    /// The value that this session last wrote to the lease.
    claim: Option<Bytes>,
}

impl Bucket {
    pub fn new(client: NatsClient, stream: ResolvedStream) -> Self {
        Self { client, stream, last_seen: Arc::default() }
    }

    fn subject(&self, key: &str) -> String {
        format!("{}.{key}", self.stream.subject)
    }

    /// Also notes the revision, which the next `put` of the key replaces.
    pub async fn get(&self, key: &str) -> Result<Option<(Revision, Vec<u8>)>> {
        let found = self.fetch(key).await?;
        self.note_revision(self.subject(key), revision_of(&found));
        Ok(found)
    }

    fn note_revision(&self, subject: String, revision: Revision) {
        self.last_seen.lock().revisions.insert(subject, revision);
    }

    async fn fetch(&self, key: &str) -> Result<Option<(Revision, Vec<u8>)>> {
        let (api, subject) = (&self.client.api, self.subject(key));
        let newest = api.last_message(&self.stream.name, &subject).await?;
        newest.map(|entry| Ok((entry.sequence, decode(&entry.payload)?))).transpose()
    }

    pub async fn put(&self, key: &str, value: Bytes) -> Result<()> {
        if value.len() > self.stream.size_limit {
            return Err(BrokerError::setup(
                format!("stream {} cannot hold the bridge's state", self.stream.name),
                "Let the server's `max_payload` and the bucket's largest value be 256 KiB or more.",
            ));
        }
        let subject = self.subject(key);
        let revision = self.last_seen.lock().revisions.get(&subject).copied();
        let mut expected = revision.unwrap_or(0);
        let write = async {
            loop {
                if let Some(revision) = self.compare_and_set(key, expected, value.clone()).await? {
                    return Ok(revision);
                }
                // Someone else wrote the key. If this session still holds the lease after reading
                // the new revision, that was a predecessor, and its write may be replaced.
                expected = revision_of(&self.fetch(key).await?);
                let claim = self.fetch(LEASE_KEY).await?.map(|(_, claim)| claim.into());
                if claim.is_none() || claim != self.last_seen.lock().claim {
                    return Err(BrokerError::not_holder());
                }
            }
        };
        self.note_revision(subject, with_write_timeout(write).await?);
        Ok(())
    }

    /// `None` if the key is no longer at `expected`.
    async fn compare_and_set(
        &self,
        key: &str,
        expected: Revision,
        value: Bytes,
    ) -> Result<Option<Revision>> {
        const CONFLICTS: [ErrorCode; 2] =
            [ErrorCode::STREAM_WRONG_LAST_SEQUENCE, ErrorCode::STREAM_WRONG_LAST_SEQUENCE_CONSTANT];
        let condition = (header::NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, expected.into());
        let headers = Some(HeaderMap::from_iter([condition]));
        match self.client.writes.write(self.subject(key), headers, value).await? {
            Err(rejection) if CONFLICTS.contains(&rejection.kind()) => Ok(None),
            reply => stored_sequence(reply).map(Some),
        }
    }

    /// Dots become underscores, which no key has, so that the key is one token of its subject.
    pub async fn save_state(&self, key: &str, value: Bytes) -> Result<()> {
        self.put(&format!("state.{}", key.replace('.', "_")), value).await
    }

    pub async fn load_state(&self) -> Result<HashMap<String, Bytes>> {
        let start = self.subject("state.");
        let values = ResolvedStream { filter: format!("{start}*"), ..self.stream.clone() };
        let mut found = log::read_all(&self.client, &values, Detail::Whole).await?;
        let mut state = HashMap::new();
        while let Some(pulled) = found.try_next().await? {
            let key = pulled.subject.trim_start_matches(&start).replace('_', ".");
            self.note_revision(pulled.subject.to_string(), pulled.sequence);
            let message = pulled.stored.message;
            // `nats kv del` leaves a tombstone with this header.
            match message.header("kv-operation") {
                Some(_) => state.remove(&key),
                None => state.insert(key, message.body),
            };
        }
        Ok(state)
    }
}

fn revision_of(entry: &Option<(Revision, Vec<u8>)>) -> Revision {
    entry.as_ref().map_or(0, |(revision, _)| *revision)
}

#[async_trait]
impl Register for Bucket {
    async fn read(&mut self) -> Result<Option<(Revision, Vec<u8>)>> {
        self.fetch(LEASE_KEY).await
    }

    async fn replace(&mut self, expected: Revision, value: Vec<u8>) -> Result<Option<Revision>> {
        let claim = Bytes::from(value);
        let written =
            with_write_timeout(self.compare_and_set(LEASE_KEY, expected, claim.clone())).await?;
        self.last_seen.lock().claim = written.map(|_| claim);
        Ok(written)
    }
}
