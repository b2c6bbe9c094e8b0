//! The settings that each kind of topic should have, and a topic as it exists.

use std::collections::{HashMap, HashSet};

use secrecy::ExposeSecret;

use super::fence::TIMESTAMP_LIMIT;
use crate::config::BrokerConfig;
use crate::model::destination::{Destination, DestinationKind};

pub const REPLICAS: u8 = 3;

const DEFAULT_MAX_MESSAGE_BYTES: usize = 1_048_588;
/// librdkafka refuses larger responses.
const MAX_READABLE_BYTES: usize = 64 << 20;

const TIMESTAMP_TYPE: &str = "message.timestamp.type";
/// The setting that limits a record's age: its name since Kafka 3.6, and its name before Kafka 4.
pub const AGE_LIMIT_NAMES: [&str; 2] =
    ["message.timestamp.before.max.ms", "message.timestamp.difference.max.ms"];

/// The kinds of destination, and the state topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopicKind {
    Events,
    Commands,
    Results,
    DeadLetters,
    Inbox,
    Backlog,
    State,
}

impl TopicKind {
    pub fn partitions(self) -> i32 {
        if self == Self::Events { 6 } else { 1 }
    }

    /// The settings of a new topic, whatever the cluster's defaults are.
    pub fn settings(self, replicas: u8) -> Vec<(&'static str, &'static str)> {
        const DAYS_35: &str = "3024000000";
        const DAYS_7: &str = "604800000";
        const MINUTES_10: &str = "600000";
        let retained_for = |ms| {
            vec![("cleanup.policy", "delete"), ("retention.ms", ms), ("retention.bytes", "-1")]
        };
        let mut settings = match self {
            Self::Events => retained_for(DAYS_35),
            Self::Results => retained_for(DAYS_7),
            Self::Commands | Self::Inbox => retained_for("-1"),
            Self::DeadLetters => vec![("cleanup.policy", "compact")],
            // Finished pages hold people's messages, so compaction should soon remove them.
            Self::Backlog => vec![
                ("cleanup.policy", "compact"),
                ("segment.ms", MINUTES_10),
                ("min.compaction.lag.ms", "0"),
                ("max.compaction.lag.ms", MINUTES_10),
            ],
            // Every start reads this topic whole, and compaction spares the newest segment.
            Self::State => vec![
                ("cleanup.policy", "compact"),
                ("segment.bytes", "4194304"),
                ("min.cleanable.dirty.ratio", "0.1"),
            ],
        };
        let in_sync = if replicas >= REPLICAS { "2" } else { "1" };
        settings.push(("min.insync.replicas", in_sync));
        settings
    }

    /// Whether the topic refuses a deposed leader's records.
    pub fn is_fenced(self) -> bool {
        matches!(self, Self::Events | Self::Results)
    }

    /// The settings that the fence needs, using one of [`AGE_LIMIT_NAMES`].
    pub fn fence_settings(self, age_limit_name: &'static str) -> Vec<(&'static str, String)> {
        match self {
            Self::Events | Self::Results => vec![
                (TIMESTAMP_TYPE, "CreateTime".into()),
                (age_limit_name, TIMESTAMP_LIMIT.as_millis().to_string()),
            ],
            // Lease records give the leader Kafka's time. A standby writes to the inbox without it.
            Self::State | Self::Inbox => vec![(TIMESTAMP_TYPE, "LogAppendTime".into())],
            Self::Commands | Self::DeadLetters | Self::Backlog => Vec::new(),
        }
    }
}

/// A topic that is needed, and may not exist yet.
#[derive(Clone, Debug)]
pub struct TopicSpec {
    pub kind: TopicKind,
    pub name: String,
}

impl TopicSpec {
    pub fn of(destination: &Destination) -> Self {
        let kind = match destination.kind() {
            DestinationKind::Events => TopicKind::Events,
            DestinationKind::Commands => TopicKind::Commands,
            DestinationKind::Results => TopicKind::Results,
            DestinationKind::DeadLetters => TopicKind::DeadLetters,
            DestinationKind::Inbox => TopicKind::Inbox,
            DestinationKind::Backlog => TopicKind::Backlog,
        };
        Self { kind, name: destination.name().into() }
    }

    pub fn state(config: &BrokerConfig) -> Self {
        Self { kind: TopicKind::State, name: config.state_name.clone() }
    }

    /// The topics of `destinations`, and then the state topic.
    pub fn all(config: &BrokerConfig, destinations: &[Destination]) -> Vec<Self> {
        let specs = destinations.iter().map(Self::of);
        specs.chain([Self::state(config)]).collect()
    }
}

/// What the cluster's metadata says of a topic.
#[derive(Clone, Copy, Debug)]
pub struct TopicLayout {
    pub partitions: u32,
    pub replicas: usize,
    pub cluster_nodes: usize,
}

/// A topic that exists.
#[derive(Clone, Debug)]
pub struct Topic {
    pub kind: TopicKind,
    pub name: String,
    pub layout: TopicLayout,
    /// Empty if they cannot be read.
    pub settings: HashMap<String, String>,
    /// The names of the settings that the topic does not inherit from the cluster.
    pub own_settings: HashSet<String>,
    /// Whether the bridge adds the [missing fence settings](Self::missing_fence_settings).
    pub upgradable: bool,
}

impl Topic {
    /// A topic whose settings have not been read yet.
    pub fn new(TopicSpec { kind, name }: TopicSpec, layout: TopicLayout) -> Self {
        Self {
            kind,
            name,
            layout,
            settings: HashMap::new(),
            own_settings: HashSet::new(),
            upgradable: false,
        }
    }

    /// `None` also for -1, which means unlimited.
    pub fn numeric_setting(&self, name: &str) -> Option<u64> {
        self.settings.get(name)?.parse().ok()
    }

    pub fn setting_contains(&self, name: &str, word: &str) -> bool {
        self.settings.get(name).is_some_and(|value| value.contains(word))
    }

    pub fn is_compacted(&self) -> bool {
        self.setting_contains("cleanup.policy", "compact")
    }

    /// The largest batch that the topic's settings allow.
    pub fn stated_batch_limit(&self) -> Option<usize> {
        let segment = self.numeric_setting("segment.bytes").unwrap_or(u64::MAX);
        let limit = self.numeric_setting("max.message.bytes")?.min(segment);
        limit.try_into().ok()
    }

    /// The largest batch to send.
    pub fn batch_limit(&self, config: &BrokerConfig) -> usize {
        let configured = config.kafka.properties.get("message.max.bytes");
        let configured = configured.and_then(|bytes| bytes.current().expose_secret().parse().ok());
        let lowest = self.stated_batch_limit().into_iter().chain(configured).min();
        lowest.unwrap_or(DEFAULT_MAX_MESSAGE_BYTES).min(MAX_READABLE_BYTES)
    }

    /// Empty if the topic's settings cannot be read.
    pub fn missing_fence_settings(&self) -> Vec<(&'static str, String)> {
        // If a cluster knows both names, the newer one applies once it has a value.
        let has_value =
            |name: &&str| self.numeric_setting(name).is_some_and(|ms| ms < i64::MAX as u64);
        let is_known = |name: &&str| self.settings.contains_key(*name);
        let age_limit_name = (AGE_LIMIT_NAMES.into_iter().find(has_value))
            .or(AGE_LIMIT_NAMES.into_iter().find(is_known))
            .unwrap_or(AGE_LIMIT_NAMES[0]);
        let mut missing = self.kind.fence_settings(age_limit_name);
        missing.retain(|(name, wanted)| {
            !self.settings.is_empty() && self.settings.get(*name) != Some(wanted)
        });
        missing
    }
}

/// All the topics of a prepared connection.
pub struct Topics {
    /// In the order in which `prepare` was given them.
    pub destinations: Vec<Topic>,
    pub state: Topic,
}

impl Topics {
    pub fn iter(&self) -> impl Iterator<Item = &Topic> {
        self.destinations.iter().chain([&self.state])
    }
}

/// The argument of `kafka-configs.sh --add-config`.
pub fn add_config_argument(settings: &[(&str, String)]) -> String {
    let pairs = settings.iter().map(|(name, value)| format!("{name}={value}"));
    Vec::from_iter(pairs).join(",")
}
