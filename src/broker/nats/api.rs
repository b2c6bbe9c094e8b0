//! JetStream's request API, with its errors sorted into the contract's three kinds.

use std::collections::HashMap;

use async_nats::RequestErrorKind;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::Config;
use async_nats::jetstream::{Error as Rejection, ErrorCode};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

use super::link::{Answer, Link};
use crate::broker::{BrokerError, Result};

#[derive(Deserialize)]
pub struct StreamInfo {
    pub config: Config,
    pub state: StreamState,
    #[serde(default)]
    pub cluster: Cluster,
}

#[derive(Deserialize)]
pub struct StreamState {
    pub first_seq: u64,
    pub first_ts: Timestamp,
    pub last_seq: u64,
    pub last_ts: Timestamp,
    /// Message counts, for the subjects that were asked about.
    #[serde(default)]
    pub subjects: HashMap<String, u64>,
}

#[derive(Default, Deserialize)]
pub struct Cluster {
    pub name: Option<String>,
    pub leader: Option<String>,
}

/// A message as it is stored.
#[derive(Deserialize)]
pub struct Raw {
    #[serde(rename = "seq")]
    pub sequence: u64,
    pub time: Timestamp,
    #[serde(rename = "hdrs", default, deserialize_with = "from_base64")]
    pub headers: Vec<u8>,
    #[serde(rename = "data", default, deserialize_with = "from_base64")]
    pub body: Vec<u8>,
}

fn from_base64<'de, D: Deserializer<'de>>(text: D) -> std::result::Result<Vec<u8>, D::Error> {
    let bytes = BASE64_STANDARD.decode(String::deserialize(text)?);
    bytes.map_err(serde::de::Error::custom)
}

impl Link {
    /// Leaves it to the caller to judge a rejection.
    pub async fn try_call<T: DeserializeOwned>(
        &self,
        operation: &str,
        request: impl Serialize,
    ) -> Result<std::result::Result<T, Rejection>> {
        let subject = format!("$JS.API.{operation}");
        Ok(match self.request(subject, request).await? {
            Response::Ok(answer) => Ok(answer),
            Response::Err { error } => Err(error),
        })
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        operation: &str,
        request: impl Serialize,
    ) -> Result<T> {
        let answer = self.try_call(operation, request).await?;
        answer.map_err(|rejection| rejected(operation, &rejection))
    }

    pub async fn request<T: DeserializeOwned>(
        &self,
        subject: String,
        request: impl Serialize,
    ) -> Result<T> {
        let request = serde_json::to_vec(&request).map_err(BrokerError::unavailable)?;
        let answer = self.ending.guard(async {
            let answer = self.client.request(subject.clone(), request.into()).await;
            answer.map_err(|error| match error.kind() {
                RequestErrorKind::NoResponders if !self.client.server_info().jetstream => {
                    turned_off()
                }
                _ => BrokerError::Unavailable(format!("{subject}: {error}")),
            })
        });
        serde_json::from_slice(&answer.await?.payload)
            .map_err(|_| BrokerError::Unavailable(format!("{subject}: an unreadable answer")))
    }

    pub async fn stream_info(&self, stream: &str) -> Result<StreamInfo> {
        self.call(&format!("STREAM.INFO.{stream}"), json!({})).await
    }

    /// With the counts of the destination's subjects.
    pub async fn subject_info(&self, stream: &str, filter: &str) -> Result<StreamInfo> {
        let request = json!({"subjects_filter": filter});
        self.call(&format!("STREAM.INFO.{stream}"), request).await
    }

    /// One message, from the stream's leader: a replica may be behind.
    pub async fn get(&self, stream: &str, which: Value) -> Result<Option<Raw>> {
        #[derive(Deserialize)]
        struct Found {
            message: Raw,
        }

        let operation = format!("STREAM.MSG.GET.{stream}");
        match self.try_call(&operation, which).await? {
            Ok(Found { message }) => Ok(Some(message)),
            Err(rejection) if rejection.kind() == ErrorCode::NO_MESSAGE_FOUND => Ok(None),
            Err(rejection) => Err(rejected(&operation, &rejection)),
        }
    }

    /// Succeeds also if someone else has removed the message.
    pub async fn remove(&self, stream: &str, sequence: u64) -> Result<()> {
        let operation = format!("STREAM.MSG.DELETE.{stream}");
        let request = json!({"seq": sequence, "no_erase": true});
        match self.try_call::<IgnoredAny>(&operation, request).await? {
            Ok(_) => Ok(()),
            Err(rejection) if rejection.kind() == ErrorCode::SEQUENCE_NOT_FOUND => Ok(()),
            Err(rejection) if rejection.to_string().contains("no message found") => Ok(()),
            Err(rejection) => Err(rejected(&operation, &rejection)),
        }
    }
}

/// The sequence of a publish, if the answer proves that it is stored.
pub fn confirmation(answer: Answer) -> Result<u64> {
    match answer {
        // A replicated stream calls a message a duplicate as soon as it has seen its id.
        Ok(0) => Err(BrokerError::unavailable(
            "NATS has not yet stored an earlier copy of a message",
        )),
        Ok(sequence) => Ok(sequence),
        Err(rejection) => Err(rejected("a publish", &rejection)),
    }
}

pub fn rejected(what: &str, rejection: &Rejection) -> BrokerError {
    let cause = format!("NATS rejected {what}: {rejection}");
    match rejection.kind() {
        ErrorCode::JETSTREAM_NOT_ENABLED | ErrorCode::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT => {
            turned_off()
        }
        ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM | ErrorCode::STREAM_HEADER_EXCEEDS_MAXIMUM => {
            BrokerError::Refused(rejection.to_string())
        }
        ErrorCode::STREAM_STORE_FAILED
        | ErrorCode::ACCOUNT_RESOURCES_EXCEEDED
        | ErrorCode::STORAGE_RESOURCES_EXCEEDED
        | ErrorCode::INSUFFICIENT_RESOURCES => BrokerError::setup(
            cause,
            "Make room in the stream, or raise its limits or the account's.",
        ),
        ErrorCode::CLUSTER_NO_PEERS => BrokerError::Unavailable(cause),
        _ if rejection.code() == 400 => BrokerError::setup(
            cause,
            "Compare the streams and the account's limits with what \
             `relay-bridge check --requirements` prints.",
        ),
        _ => BrokerError::Unavailable(cause),
    }
}

fn turned_off() -> BrokerError {
    BrokerError::setup(
        "JetStream is turned off on this NATS server or account",
        "Start the server with `-js`, and give the account `jetstream: enabled`.",
    )
}
