//! Calls to JetStream's API, which stop with the session and fail with a [`BrokerError`].

use std::error::Error;
use std::iter::successors;
use std::time::Duration;

use async_nats::datetime::DateTime;
use async_nats::jetstream::context::{
    CreateStreamErrorKind, GetStreamByNameErrorKind, RequestError, RequestErrorKind,
};
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{self, ConsumerErrorKind, RawMessage, State};
use async_nats::jetstream::{self, Error as Rejection, ErrorCode, consumer};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{FutureExt, TryStreamExt};
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use super::error::{Reply, jetstream_disabled, rejected};
use crate::broker::failure_latch::FailureLatch;
use crate::broker::{BrokerError, Result};

/// The time allowed for connecting, and for each reply from JetStream.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct JetStreamApi {
    context: jetstream::Context,
    latch: FailureLatch,
}

impl JetStreamApi {
    pub fn new(client: async_nats::Client, latch: FailureLatch) -> Self {
        Self { context: jetstream::new(client), latch }
    }

    /// A round trip, which shows that JetStream is on and that the server has read all before it.
    pub async fn ping(&self) -> Result<()> {
        let _: IgnoredAny = self.request("INFO", json!({})).await?;
        Ok(())
    }

    /// The name of a stream that holds any of the subjects that `filter` matches.
    pub async fn stream_name(&self, filter: &str) -> Result<Option<String>> {
        match self.guard(self.context.stream_by_subject(filter)).await? {
            Ok(name) => Ok(Some(name)),
            Err(error) if error.kind() == GetStreamByNameErrorKind::NotFound => Ok(None),
            Err(error) => Err(self.failed("STREAM.NAMES", &error)),
        }
    }

    pub async fn stream_info(&self, stream: &str) -> Result<stream::Info> {
        let info = self.guard(self.stream(stream).await?.get_info()).await?;
        info.map_err(|error| self.failed(&format!("STREAM.INFO.{stream}"), &error))
    }

    /// The stream's state, and how many of its messages have the literal `subject`.
    pub async fn state_and_count(&self, stream: &str, subject: &str) -> Result<(State, u64)> {
        let handle = self.stream(stream).await?;
        let found = self.guard(async {
            let mut counts = handle.info_with_subjects(subject).await?;
            let (_, count) = counts.try_next().await?.unwrap_or_default();
            Ok::<_, RequestError>((counts.info.state, count as u64))
        });
        (found.await?).map_err(|error| self.failed(&format!("STREAM.INFO.{stream}"), &error))
    }

    pub async fn create_stream(&self, config: stream::Config) -> Result<Reply<()>> {
        let operation = format!("STREAM.CREATE.{}", config.name);
        let Err(error) = self.guard(self.context.create_stream(config)).await? else {
            return Ok(Ok(()));
        };
        match error.kind() {
            CreateStreamErrorKind::JetStream(rejection) => Ok(Err(rejection)),
            _ => Err(self.failed(&operation, &error)),
        }
    }

    /// With `strict`, it is rejected if the consumer exists with other settings.
    ///
    /// The library's call adds the filter to the subject, which the user's permissions do not allow.
    pub async fn create_consumer(
        &self,
        stream: &str,
        config: &consumer::Config,
        strict: bool,
    ) -> Result<Reply<consumer::Info>> {
        let mut request = json!({"stream_name": stream, "config": config});
        if strict {
            request["action"] = "create".into();
        }
        let name = config.name.as_deref().unwrap_or_default();
        self.try_request(&format!("CONSUMER.CREATE.{stream}.{name}"), request).await
    }

    /// Succeeds also if there is no such consumer.
    pub async fn delete_consumer(&self, stream: &str, name: &str) -> Result<()> {
        let deleted = self.guard(self.context.delete_consumer_from_stream(name, stream));
        let Err(error) = deleted.await? else {
            return Ok(());
        };
        let operation = format!("CONSUMER.DELETE.{stream}.{name}");
        match error.kind() {
            ConsumerErrorKind::JetStream(rejection) => match rejection.kind() {
                ErrorCode::CONSUMER_NOT_FOUND => Ok(()),
                _ => Err(rejected(&operation, &rejection)),
            },
            _ => Err(self.failed(&operation, &error)),
        }
    }

    /// The first message at or after `sequence` that `filter` matches.
    pub async fn first_message(
        &self,
        stream: &str,
        filter: &str,
        sequence: u64,
    ) -> Result<Option<RawMessage>> {
        let query = json!({"seq": sequence.max(1), "next_by_subj": filter});
        self.message(stream, query).await
    }

    pub async fn last_message(&self, stream: &str, subject: &str) -> Result<Option<RawMessage>> {
        self.message(stream, json!({"last_by_subj": subject})).await
    }

    /// Asks the stream's leader, since a replica may be behind. The library's calls for this fail
    /// on headers that they cannot parse, and any sender can store such headers.
    async fn message(&self, stream: &str, query: Value) -> Result<Option<RawMessage>> {
        #[derive(Deserialize)]
        struct Found {
            message: RawMessage,
        }

        let operation = format!("STREAM.MSG.GET.{stream}");
        match self.try_request(&operation, query).await? {
            Ok(Found { message }) => Ok(Some(message)),
            Err(rejection) if rejection.kind() == ErrorCode::NO_MESSAGE_FOUND => Ok(None),
            Err(rejection) => Err(rejected(&operation, &rejection)),
        }
    }

    /// Succeeds also if the message is already gone. The library's call cannot set `no_erase`,
    /// without which the server overwrites the message on disk.
    pub async fn delete_message(&self, stream: &str, sequence: u64) -> Result<()> {
        let operation = format!("STREAM.MSG.DELETE.{stream}");
        let request = json!({"seq": sequence, "no_erase": true});
        match self.try_request::<IgnoredAny>(&operation, request).await? {
            Ok(_) => Ok(()),
            Err(rejection) if rejection.kind() == ErrorCode::SEQUENCE_NOT_FOUND => Ok(()),
            // The code of this rejection only says that the deletion failed.
            Err(rejection) if rejection.to_string().contains("no message found") => Ok(()),
            Err(rejection) => Err(rejected(&operation, &rejection)),
        }
    }

    /// For the requests that the library has no fitting call for.
    pub async fn request<T: DeserializeOwned>(&self, operation: &str, body: Value) -> Result<T> {
        let reply = self.try_request(operation, body).await?;
        reply.map_err(|rejection| rejected(operation, &rejection))
    }

    async fn try_request<T: DeserializeOwned>(&self, name: &str, body: Value) -> Result<Reply<T>> {
        let response = self.context.request(name.to_owned(), &body);
        match self.guard(response).await? {
            Ok(Response::Ok(reply)) => Ok(Ok(reply)),
            Ok(Response::Err { error }) => Ok(Err(error)),
            Err(error) => Err(self.failed(name, &error)),
        }
    }

    async fn stream(&self, name: &str) -> Result<stream::Stream<()>> {
        let handle = self.context.get_stream_no_info(name).await;
        handle.map_err(BrokerError::unavailable)
    }

    /// The server answers a request without permission only with an error event, which fails the
    /// latch. The library's call would wait for its timeout.
    async fn guard<T>(&self, call: impl Future<Output = T>) -> Result<T> {
        self.latch.guard(call.map(Ok)).await
    }

    /// Classifies a library error by the causes that it wraps.
    fn failed(&self, operation: &str, error: &(dyn Error + 'static)) -> BrokerError {
        for cause in successors(Some(error), |&cause| cause.source()) {
            if let Some(rejection) = cause.downcast_ref::<Rejection>() {
                return rejected(operation, rejection);
            }
            let kind = cause.downcast_ref::<RequestError>().map(RequestError::kind);
            if kind == Some(RequestErrorKind::NoResponders)
                && !self.context.client().server_info().jetstream
            {
                return jetstream_disabled();
            }
        }
        BrokerError::Unavailable(format!("$JS.API.{operation}: {error}"))
    }
}

/// The bytes of a [`RawMessage`]'s payload or headers.
pub fn decode(base64: &str) -> Result<Vec<u8>> {
    let unreadable = |_| BrokerError::unavailable("NATS sent a message that is not in base64");
    BASE64_STANDARD.decode(base64).map_err(unreadable)
}

pub fn timestamp(time: DateTime) -> Timestamp {
    Timestamp::from_nanosecond(time.unix_timestamp_nanos()).unwrap_or_default()
}
