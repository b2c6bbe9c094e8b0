//! The stream that a destination needs, and the settings of an existing one that break a guarantee.

use std::time::Duration;

use async_nats::jetstream::stream::{
    Config, DiscardPolicy, Info, PersistenceMode, RetentionPolicy, StorageType,
};

use crate::config::BrokerConfig;
use crate::model::destination::{Destination, DestinationKind};
use crate::util::problem::Problem;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// How long Relay may repeat an event.
const RELAY_RETENTION: Duration = DAY.saturating_mul(30);

/// Longer than a deposed leader's write can be on its way: by default, a server closes a silent
/// connection within eight minutes.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(10 * 60);

pub const REPLICAS: usize = 3;

pub struct StreamSpec {
    /// `None` for the key-value bucket.
    pub kind: Option<DestinationKind>,
    /// The destination's subject, or what its subjects start with.
    pub subject: String,
    /// Matches all of the destination's subjects.
    pub filter: String,
    /// The name to create the stream under.
    pub name: String,
}

/// A subject as a name for a stream, a consumer or a key: `relay.events` gives `RELAY_EVENTS`.
pub fn resource_name(subject: &str) -> String {
    subject.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

/// The subject on which the server announces that the stream was deleted.
pub fn deletion_advisory(stream: &str) -> String {
    format!("$JS.EVENT.ADVISORY.STREAM.DELETED.{stream}")
}

pub fn is_clustered(info: &Info) -> bool {
    info.cluster.iter().any(|cluster| cluster.name.is_some())
}

impl StreamSpec {
    pub fn of(destination: &Destination) -> Self {
        let subject = destination.name();
        Self {
            kind: Some(destination.kind()),
            subject: subject.into(),
            filter: match destination.kind() {
                DestinationKind::Events => format!("{subject}.>"),
                _ => subject.into(),
            },
            name: resource_name(subject),
        }
    }

    pub fn bucket(config: &BrokerConfig) -> Self {
        let bucket = resource_name(&config.state_name);
        Self {
            kind: None,
            subject: format!("$KV.{bucket}"),
            filter: format!("$KV.{bucket}.>"),
            name: format!("KV_{bucket}"),
        }
    }

    /// One for each destination, and then the bucket's.
    pub fn all(config: &BrokerConfig, destinations: &[Destination]) -> Vec<Self> {
        destinations.iter().map(Self::of).chain([Self::bucket(config)]).collect()
    }

    pub fn is_queue(&self) -> bool {
        matches!(self.kind, Some(DestinationKind::Commands | DestinationKind::Inbox))
    }

    /// Zero keeps messages for ever.
    pub fn max_age(&self) -> Duration {
        match self.kind {
            Some(DestinationKind::Events) => DAY * 35,
            Some(DestinationKind::Results) => DAY * 7,
            _ => Duration::ZERO,
        }
    }

    /// Zero leaves the server's default.
    pub fn duplicate_window(&self) -> Duration {
        match self.kind {
            Some(DestinationKind::Events | DestinationKind::Results) => DUPLICATE_WINDOW,
            _ => Duration::ZERO,
        }
    }

    pub fn config(&self, replicas: usize) -> Config {
        let bucket = self.kind.is_none();
        Config {
            name: self.name.clone(),
            subjects: vec![self.filter.clone()],
            storage: StorageType::File,
            num_replicas: replicas,
            retention: match self.is_queue() {
                true => RetentionPolicy::WorkQueue,
                false => RetentionPolicy::Limits,
            },
            max_age: self.max_age(),
            duplicate_window: self.duplicate_window(),
            discard: DiscardPolicy::New,
            max_messages_per_subject: if bucket { 1 } else { -1 },
            allow_rollup: bucket,
            allow_direct: bucket,
            deny_delete: bucket,
            ..Config::default()
        }
    }

    /// Fails for a backlog whose stream could not store, list or remove blobs. The bridge does
    /// better without it. Other destinations only get warnings, since it cannot do without them.
    pub fn check_usable(&self, Info { config, .. }: &Info) -> Result<(), Problem> {
        let fault = match config.retention {
            _ if self.kind != Some(DestinationKind::Backlog) => return Ok(()),
            RetentionPolicy::Interest => "has interest retention",
            RetentionPolicy::WorkQueue => "has work-queue retention",
            _ if config.sealed => "is sealed",
            _ if config.deny_delete => "denies deletes",
            _ if config.no_ack => "confirms no message",
            RetentionPolicy::Limits => return Ok(()),
        };
        Err(Problem::new(
            format!("stream {} {fault}, so it cannot hold `{}`", config.name, self.subject),
            "Give the backlog a stream of its own, as `relay-bridge check --requirements` prints. \
             `broker.names.backlog` sets another subject for it.",
        ))
    }

    pub fn warnings(&self, info: &Info) -> Vec<Problem> {
        let (config, name) = (&info.config, &info.config.name);
        let edit = |flags: &str| format!("Run `nats stream edit {name} {flags}`.");
        let recreate = || "Create it anew, as `relay-bridge check --requirements` prints.".into();
        let is = |kind| self.kind == Some(kind);
        let expires = !config.max_age.is_zero();
        let keeps_all = !is(DestinationKind::Results);
        let bounded = config.max_bytes > 0 || config.max_messages > 0;
        let evicts_per_subject = config.max_messages_per_subject > 0
            && !config.discard_new_per_subject
            && self.kind.is_some();
        let rules = [
            (
                config.storage == StorageType::Memory,
                "is kept in memory, so a restart loses it",
                recreate(),
            ),
            (
                config.persist_mode == Some(PersistenceMode::Async),
                "confirms messages before it writes them",
                recreate(),
            ),
            (
                config.retention == RetentionPolicy::Interest,
                "has interest retention, so it drops what no consumer is waiting for",
                recreate(),
            ),
            (
                config.retention == RetentionPolicy::WorkQueue && !self.is_queue(),
                "has work-queue retention, so the bridge cannot read it back",
                recreate(),
            ),
            (config.sealed, "is sealed", recreate()),
            (config.no_ack, "confirms no message", edit("--ack")),
            (
                config.subject_transform.is_some(),
                "rewrites subjects, so the bridge may not find its messages",
                edit("--no-transform"),
            ),
            (
                expires && self.max_age().is_zero(),
                "lets messages expire that must be kept until they are dealt with",
                edit("--max-age=0"),
            ),
            (
                expires && is(DestinationKind::Events) && config.max_age < RELAY_RETENTION,
                "keeps events for less than the 30 days in which Relay may repeat them",
                edit("--max-age=35d"),
            ),
            (
                keeps_all && bounded && config.discard == DiscardPolicy::Old,
                "drops its oldest messages when it is full",
                edit("--discard=new"),
            ),
            (
                keeps_all && evicts_per_subject,
                "keeps only the newest messages of a subject",
                edit("--max-msgs-per-subject=-1"),
            ),
            (
                config.duplicate_window < self.duplicate_window(),
                "forgets ids within ten minutes, so a deposed leader's late write may be stored twice",
                edit("--dupe-window=10m"),
            ),
            (
                is(DestinationKind::DeadLetters) && config.deny_delete,
                "denies deletes, so dead letters cannot be redriven or dropped",
                recreate(),
            ),
            (
                is_clustered(info) && config.num_replicas == 1,
                "has one replica, so the loss of one server loses it",
                edit("--replicas=3"),
            ),
        ];
        rules
            .into_iter()
            .filter(|(broken, ..)| *broken)
            .map(|(_, cause, fix)| Problem::new(format!("stream {name} {cause}"), fix))
            .collect()
    }
}
