//! The key-value bucket: the lease at `lease`, and each saved value at `state.<key>`.
//!
//! Reads go to the stream's leader, where a key-value client would take any replica's word.
//! Each write names the revision that it replaces, so a deposed leader's cannot follow its
//! successor's, however late it arrives.

use std::collections::HashMap;
use std::sync::Arc;

use async_nats::jetstream::ErrorCode;
use async_nats::{HeaderMap, header};
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use serde_json::json;

use super::api::confirmation;
use super::link::{Link, in_time};
use super::reading;
use super::streams::Stream;
use crate::broker::{BrokerError, Detail, Register, Result, Revision};

const LEASE: &str = "lease";

#[derive(Clone)]
pub struct Bucket {
    pub link: Link,
    pub stream: Stream,
    pub known: Arc<Mutex<Known>>,
}

/// What a session has seen of the bucket.
#[derive(Default)]
pub struct Known {
    /// By subject.
    revisions: HashMap<String, Revision>,
    /// What it last wrote to the lease.
    claim: Option<Bytes>,
}

impl Bucket {
    fn subject(&self, key: &str) -> String {
        format!("{}.{key}", self.stream.subject)
    }

    pub async fn get(&self, key: &str) -> Result<Option<(Revision, Vec<u8>)>> {
        let found = self.peek(key).await?;
        self.remember(self.subject(key), revision_of(&found));
        Ok(found)
    }

    fn remember(&self, subject: String, revision: Revision) {
        self.known.lock().revisions.insert(subject, revision);
    }

    async fn peek(&self, key: &str) -> Result<Option<(Revision, Vec<u8>)>> {
        let newest = json!({"last_by_subj": self.subject(key)});
        let newest = self.link.get(&self.stream.name, newest).await?;
        Ok(newest.map(|entry| (entry.sequence, entry.body)))
    }

    pub async fn put(&self, key: &str, value: Bytes) -> Result<()> {
        if value.len() > self.stream.size_limit {
            return Err(BrokerError::setup(
                format!("stream {} cannot hold the bridge's state", self.stream.name),
                "Let the server's `max_payload` and the bucket's largest value be 256 KiB or more.",
            ));
        }
        let subject = self.subject(key);
        let mut expected = self
            .known
            .lock()
            .revisions
            .get(&subject)
            .map_or(0, |known| *known);
        let write = async {
            loop {
                if let Some(revision) = self.write_after(key, expected, value.clone()).await? {
                    return Ok(revision);
                }
                // If the lease is still held after this read, it found a predecessor's write.
                expected = revision_of(&self.peek(key).await?);
                let claim = self.peek(LEASE).await?.map(|(_, claim)| claim.into());
                if claim.is_none() || claim != self.known.lock().claim {
                    return Err(BrokerError::unavailable(
                        "this replica does not hold the lease",
                    ));
                }
            }
        };
        self.remember(subject, in_time(write).await?);
        Ok(())
    }

    /// `None` if the key is no longer at `expected`.
    async fn write_after(
        &self,
        key: &str,
        expected: Revision,
        value: Bytes,
    ) -> Result<Option<Revision>> {
        const CONFLICTS: [ErrorCode; 2] = [
            ErrorCode::STREAM_WRONG_LAST_SEQUENCE,
            ErrorCode::STREAM_WRONG_LAST_SEQUENCE_CONSTANT,
        ];
        let condition = (header::NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, expected.into());
        let headers = Some(HeaderMap::from_iter([condition]));
        match self.link.write(self.subject(key), headers, value).await? {
            Err(rejection) if CONFLICTS.contains(&rejection.kind()) => Ok(None),
            answer => confirmation(answer).map(Some),
        }
    }

    /// A key may have dots where a subject may not, and never has an underscore.
    pub async fn save_state(&self, key: &str, value: Bytes) -> Result<()> {
        self.put(&format!("state.{}", key.replace('.', "_")), value)
            .await
    }

    pub async fn load_state(&self) -> Result<HashMap<String, Bytes>> {
        let start = self.subject("state.");
        let values = Stream {
            filter: format!("{start}*"),
            ..self.stream.clone()
        };
        let all = 0..reading::end(&self.link, &values).await?;
        let mut found = reading::between(&self.link, &values, all, Detail::Whole);
        let mut state = HashMap::new();
        while let Some(pulled) = found.try_next().await? {
            let key = pulled.subject.trim_start_matches(&start).replace('_', ".");
            self.remember(pulled.subject.to_string(), pulled.sequence);
            let message = pulled.stored.message;
            // What `nats kv del` leaves behind.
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
        self.peek(LEASE).await
    }

    async fn replace(&mut self, expected: Revision, value: Vec<u8>) -> Result<Option<Revision>> {
        let claim = Bytes::from(value);
        let written = in_time(self.write_after(LEASE, expected, claim.clone())).await?;
        self.known.lock().claim = written.map(|_| claim);
        Ok(written)
    }
}
