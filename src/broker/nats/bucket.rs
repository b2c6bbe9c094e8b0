//! The key-value bucket: the lease at `lease`, and each saved value at `state.<key>`.
//!
//! Reads go to the stream's leader, where a key-value client would take any replica's word.

use std::collections::HashMap;

use async_nats::jetstream::ErrorCode;
use async_nats::{HeaderMap, header};
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::TryStreamExt;
use serde_json::json;

use super::api::confirmation;
use super::link::{Link, in_time};
use super::reading;
use super::streams::Stream;
use crate::broker::{BrokerError, Detail, Register, Result, Revision};

#[derive(Clone)]
pub struct Bucket {
    pub link: Link,
    pub stream: Stream,
}

impl Bucket {
    fn subject(&self, key: &str) -> String {
        format!("{}.{key}", self.stream.subject)
    }

    pub async fn get(&self, key: &str) -> Result<Option<(Revision, Vec<u8>)>> {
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
        let answer = in_time(self.link.write(self.subject(key), None, value)).await?;
        confirmation(answer).map(drop)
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

#[async_trait]
impl Register for Bucket {
    async fn read(&mut self) -> Result<Option<(Revision, Vec<u8>)>> {
        self.get("lease").await
    }

    async fn replace(&mut self, expected: Revision, value: Vec<u8>) -> Result<Option<Revision>> {
        const CONFLICTS: [ErrorCode; 2] = [
            ErrorCode::STREAM_WRONG_LAST_SEQUENCE,
            ErrorCode::STREAM_WRONG_LAST_SEQUENCE_CONSTANT,
        ];
        let condition = (header::NATS_EXPECTED_LAST_SUBJECT_SEQUENCE, expected.into());
        let headers = Some(HeaderMap::from_iter([condition]));
        let answer = (self.link).write(self.subject("lease"), headers, value.into());
        match in_time(answer).await? {
            Err(rejection) if CONFLICTS.contains(&rejection.kind()) => Ok(None),
            answer => confirmation(answer).map(Some),
        }
    }
}
