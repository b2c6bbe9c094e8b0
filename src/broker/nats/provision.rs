//! Finds the stream that holds each destination, and creates those that are missing.

use std::time::Duration;

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::stream::{Info, RetentionPolicy};
use futures_util::StreamExt;
use futures_util::stream::select_all;
use tokio::time::{Instant, sleep, timeout};

use super::api::REQUEST_TIMEOUT;
use super::client::NatsClient;
use super::duplicate_window_upgrade;
use super::error::rejected;
use super::permissions::RequiredSubjects;
use super::stream_spec::{REPLICAS, StreamSpec, deletion_advisory, is_clustered};
use super::wire::{IdScope, covers};
use crate::broker::{BrokerError, Result};
use crate::config::BrokerConfig;
use crate::model::destination::DestinationKind;
use crate::util::problem::Problem;

/// A server that tells a user its permissions does so well within this time.
const PERMISSION_TIMEOUT: Duration = Duration::from_secs(3);

/// A [`StreamSpec`]'s subjects, with the name and settings of the stream that holds them.
#[derive(Clone)]
pub struct ResolvedStream {
    pub name: String,
    pub subject: String,
    pub filter: String,
    pub retention: RetentionPolicy,
    pub size_limit: usize,
    pub id_scope: IdScope,
}

impl ResolvedStream {
    /// Whether the stream also holds other subjects.
    pub fn is_shared(&self) -> bool {
        self.id_scope.destination.is_some()
    }
}

/// Finds or creates the stream. Also returns its settings that break a guarantee.
pub async fn provision(
    client: &NatsClient,
    config: &BrokerConfig,
    mut spec: StreamSpec,
) -> Result<(ResolvedStream, Vec<Problem>)> {
    let info = match find(client, &spec).await? {
        Some(info) => duplicate_window_upgrade::widen(config, &spec, info).await,
        None if config.create => create(client, &spec).await?,
        None => return Err(missing(config, &spec)),
    };
    if spec.kind == Some(DestinationKind::Backlog) {
        // The bridge can do without a backlog, if it learns of a missing permission now.
        spec.name.clone_from(&info.config.name);
        let required = RequiredSubjects::to_use(&spec);
        if let Ok(checked) = timeout(PERMISSION_TIMEOUT, required.check(config)).await {
            checked.map_err(BrokerError::Setup)?;
        }
    }
    let warnings = spec.warnings(&info);
    let max_payload = client.core.max_payload();
    let own_limit = usize::try_from(info.config.max_message_size).ok();
    let own_limit = own_limit.filter(|limit| (1..max_payload).contains(limit));
    let shared = info.config.subjects != [spec.filter.as_str()];
    let stream = ResolvedStream {
        name: info.config.name,
        retention: info.config.retention,
        size_limit: own_limit.unwrap_or(max_payload),
        id_scope: IdScope {
            agent: config.several_agents,
            destination: shared.then(|| spec.subject.clone()),
        },
        subject: spec.subject,
        filter: spec.filter,
    };
    Ok((stream, warnings))
}

pub async fn find(client: &NatsClient, spec: &StreamSpec) -> Result<Option<Info>> {
    let filter = &spec.filter;
    let Some(name) = client.api.stream_name(filter).await? else {
        return Ok(None);
    };
    let info = wait_for_leader(client, &name).await?;
    if !(info.config.subjects.iter()).any(|subject| covers(subject, filter)) {
        return Err(BrokerError::setup(
            format!("stream {name} holds only some of the subjects `{filter}`"),
            format!("Give one stream the whole of `{filter}`, or choose another `broker.prefix`."),
        ));
    }
    spec.check_usable(&info).map_err(BrokerError::Setup)?;
    Ok(Some(info))
}

/// A cluster lists a stream that another process is creating before the stream can answer.
async fn wait_for_leader(client: &NatsClient, stream: &str) -> Result<Info> {
    let has_leader = |info: &Info| info.cluster.iter().any(|cluster| cluster.leader.is_some());
    let deadline = Instant::now() + REQUEST_TIMEOUT;
    let mut wait = Duration::from_millis(250);
    while Instant::now() < deadline {
        match timeout(wait, client.api.stream_info(stream)).await {
            Ok(Ok(info)) if !is_clustered(&info) || has_leader(&info) => return Ok(info),
            Ok(Err(error @ BrokerError::Setup(_))) => return Err(error),
            Ok(_) => sleep(Duration::from_millis(50)).await,
            Err(_) => wait *= 2,
        }
        client.latch.check()?;
    }
    Err(BrokerError::Unavailable(format!("stream {stream} has no leader")))
}

pub fn missing(config: &BrokerConfig, spec: &StreamSpec) -> BrokerError {
    BrokerError::missing(
        config,
        format!("no stream holds `{}`", spec.filter),
        "Create it as `relay-bridge check --requirements` prints, or set `broker.create = true`.",
    )
}

/// Creating a stream that exists with the same settings succeeds, so processes may race.
async fn create(client: &NatsClient, spec: &StreamSpec) -> Result<Info> {
    let StreamSpec { name, filter, .. } = spec;
    let request = async |replicas| {
        let mut config = spec.config(replicas);
        match client.api.create_stream(config.clone()).await? {
            // A server may limit the duplicate window. The stream's warnings then say so.
            Err(rejection) if rejection.kind() == ErrorCode::STREAM_INVALID_CONFIG => {
                config.duplicate_window = Duration::ZERO;
                client.api.create_stream(config).await
            }
            reply => Ok(reply),
        }
    };
    let mut created = request(REPLICAS).await?;
    if let Err(rejection) = &created
        && match rejection.kind() {
            ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED | ErrorCode::NO_LIMITS => true,
            // A server that is down for now is no reason to go without replicas for good. Only
            // the text tells that from a cluster that is too small.
            ErrorCode::CLUSTER_NO_PEERS => !rejection.to_string().contains("offline"),
            _ => false,
        }
    {
        created = request(1).await?;
    }
    created.map_err(|rejection| match rejection.kind() {
        ErrorCode::STREAM_NAME_EXIST => BrokerError::setup(
            format!("stream {name} exists, but does not hold `{filter}`"),
            "Add that subject to it, or choose another `broker.prefix`.",
        ),
        _ => rejected(&format!("STREAM.CREATE.{name}"), &rejection),
    })?;
    wait_for_leader(client, name).await
}

/// Ends the session when one of `streams` is deleted. Another process may create it again before
/// this one's next write, and its sequences would then start over unnoticed.
pub async fn fail_on_deletion(client: &NatsClient, streams: &[&str]) -> Result<()> {
    let mut deletions = Vec::new();
    for name in streams {
        let cause = BrokerError::Unavailable(format!("stream {name} was deleted"));
        let advisories = client.subscribe(deletion_advisory(name)).await?;
        deletions.push(advisories.map(move |_| cause.clone()));
    }
    client.latch.spawn(async { select_all(deletions).next().await.map_or(Ok(()), Err) });
    // The reply shows that the server has the subscriptions.
    client.api.ping().await
}
