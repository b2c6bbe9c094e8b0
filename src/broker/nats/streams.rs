//! Finding the stream that holds each destination, and creating those that are missing.

use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::stream::RetentionPolicy;
use futures_util::StreamExt;
use futures_util::stream::select_all;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::PATIENCE;
use super::api::{StreamInfo, rejected};
use super::link::Link;
use super::plan::{Plan, REPLICAS};
use super::wire::{IdScope, covers};
use crate::broker::{BrokerError, Result};

/// A destination, in the stream where it was found.
#[derive(Clone)]
pub struct Stream {
    pub name: String,
    pub subject: String,
    pub filter: String,
    pub retention: RetentionPolicy,
    pub size_limit: usize,
    pub ids: IdScope,
}

impl Stream {
    pub fn new(plan: Plan, info: &StreamInfo, max_payload: usize, several_agents: bool) -> Self {
        let config = &info.config;
        let own_limit = usize::try_from(config.max_message_size).ok();
        let shared = config.subjects != [plan.filter.as_str()];
        Self {
            name: config.name.clone(),
            retention: config.retention,
            size_limit: (own_limit.filter(|limit| (1..max_payload).contains(limit)))
                .unwrap_or(max_payload),
            ids: IdScope {
                agent: several_agents,
                destination: shared.then(|| plan.subject.clone()),
            },
            subject: plan.subject,
            filter: plan.filter,
        }
    }

    /// Whether it also holds other subjects.
    pub fn is_shared(&self) -> bool {
        self.ids.destination.is_some()
    }
}

pub async fn find(link: &Link, plan: &Plan) -> Result<Option<StreamInfo>> {
    #[derive(Deserialize)]
    struct Names {
        streams: Option<Vec<String>>,
    }

    let filter = &plan.filter;
    let names: Names = link
        .call("STREAM.NAMES", json!({"subject": filter}))
        .await?;
    let Some(name) = names.streams.into_iter().flatten().next() else {
        return Ok(None);
    };
    let info = once_led(link, &name).await?;
    if !(info.config.subjects.iter()).any(|subject| covers(subject, filter)) {
        return Err(BrokerError::setup(
            format!("stream {name} holds only some of the subjects `{filter}`"),
            format!("Give one stream the whole of `{filter}`, or choose another `broker.prefix`."),
        ));
    }
    Ok(Some(info))
}

/// A cluster lists a stream that another process is creating before the stream can answer.
async fn once_led(link: &Link, stream: &str) -> Result<StreamInfo> {
    let deadline = Instant::now() + PATIENCE;
    let mut wait = Duration::from_millis(250);
    while Instant::now() < deadline {
        match timeout(wait, link.stream_info(stream)).await {
            Ok(Ok(info)) if info.cluster.name.is_none() || info.cluster.leader.is_some() => {
                return Ok(info);
            }
            Ok(Err(error @ BrokerError::Setup(_))) => return Err(error),
            Ok(_) => sleep(Duration::from_millis(50)).await,
            Err(_) => wait *= 2,
        }
        link.ending.check()?;
    }
    Err(BrokerError::Unavailable(format!(
        "stream {stream} has no leader"
    )))
}

pub fn missing(plan: &Plan) -> BrokerError {
    BrokerError::setup(
        format!("no stream holds `{}`", plan.filter),
        "Create it as `relay-bridge check --requirements` prints, or set `broker.create = true`.",
    )
}

/// Creating a stream that exists with the same settings succeeds, so processes may race.
pub async fn create(link: &Link, plan: &Plan) -> Result<StreamInfo> {
    let operation = format!("STREAM.CREATE.{}", plan.stream);
    let request = async |replicas| {
        let mut config = plan.config(replicas);
        match link.try_call::<IgnoredAny>(&operation, &config).await? {
            // A server may limit the duplicate window. The stream's problems then say so.
            Err(rejection) if rejection.kind() == ErrorCode::STREAM_INVALID_CONFIG => {
                config.duplicate_window = Duration::ZERO;
                link.try_call(&operation, &config).await
            }
            answer => Ok(answer),
        }
    };
    let mut created = request(REPLICAS).await?;
    if let Err(rejection) = &created
        && match rejection.kind() {
            ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED | ErrorCode::NO_LIMITS => true,
            // A server that is only down for now is no reason to go without replicas for good.
            ErrorCode::CLUSTER_NO_PEERS => !rejection.to_string().contains("offline"),
            _ => false,
        }
    {
        created = request(1).await?;
    }
    created.map_err(|rejection| match rejection.kind() {
        ErrorCode::STREAM_NAME_EXIST => BrokerError::setup(
            format!(
                "stream {} exists, but does not hold `{}`",
                plan.stream, plan.filter
            ),
            "Add that subject to it, or choose another `broker.prefix`.",
        ),
        _ => rejected(&operation, &rejection),
    })?;
    once_led(link, &plan.stream).await
}

pub fn deletion_notice(stream: &str) -> String {
    format!("$JS.EVENT.ADVISORY.STREAM.DELETED.{stream}")
}

/// Ends the session when one of `streams` is deleted: another process may create it anew before
/// this one's next write, and positions would then start over unnoticed.
pub async fn end_on_deletion(link: &Link, streams: &[Stream]) -> Result<()> {
    let mut notices = Vec::new();
    for Stream { name, .. } in streams {
        let cause = BrokerError::Unavailable(format!("stream {name} was deleted"));
        let notice = link.subscribe(deletion_notice(name)).await?;
        notices.push(notice.map(move |_| cause.clone()));
    }
    let ending = link.ending.clone();
    tokio::spawn(async move {
        if let Some(cause) = select_all(notices).next().await {
            ending.end(cause);
        }
    });
    // The answer shows that the server has the subscriptions.
    link.call::<IgnoredAny>("INFO", json!({})).await.map(drop)
}
