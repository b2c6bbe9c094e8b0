//! The six topics: how they should be set up, and which existing settings break a promise.

use std::collections::{HashMap, HashSet};
use std::ops::Index;

use secrecy::ExposeSecret;

use super::fence::TIMESTAMP_LIMIT;
use crate::broker::Destination;
use crate::config::{BrokerConfig, KafkaKey};
use crate::problem::Problem;

const DAY_MS: u64 = 24 * 60 * 60 * 1000;
const RELAY_RETENTION_DAYS: u64 = 30;
const DEFAULT_MAX_MESSAGE_BYTES: usize = 1_048_588;
/// librdkafka refuses larger responses.
const LARGEST_READABLE: usize = 64 << 20;
const LARGEST_STATE_RECORD: usize = 257 << 10;

pub const REPLICAS: u8 = 3;

const TIMESTAMP_TYPE: &str = "message.timestamp.type";
/// What limits a record's age: since Kafka 3.6, and before Kafka 4.
pub const LIMIT_NAMES: [&str; 2] = [
    "message.timestamp.before.max.ms",
    "message.timestamp.difference.max.ms",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Events,
    Commands,
    Results,
    DeadLetters,
    Inbox,
    State,
}

impl From<Destination> for Role {
    fn from(destination: Destination) -> Self {
        match destination {
            Destination::Events => Self::Events,
            Destination::Commands => Self::Commands,
            Destination::Results => Self::Results,
            Destination::DeadLetters => Self::DeadLetters,
            Destination::Inbox => Self::Inbox,
        }
    }
}

impl Role {
    pub const ALL: [Self; 6] = [
        Self::Events,
        Self::Commands,
        Self::Results,
        Self::DeadLetters,
        Self::Inbox,
        Self::State,
    ];

    pub fn topic(self, config: &BrokerConfig) -> &str {
        let names = &config.names;
        match self {
            Self::Events => &names.events,
            Self::Commands => &names.outbound,
            Self::Results => &names.results,
            Self::DeadLetters => &names.dead_letters,
            Self::Inbox => &names.inbox,
            Self::State => &names.state,
        }
    }

    pub fn partitions(self) -> i32 {
        if self == Self::Events { 6 } else { 1 }
    }

    /// What a new topic gets, whatever the cluster's defaults are.
    pub fn settings(self, replicas: u8) -> Vec<(&'static str, &'static str)> {
        const DAYS_35: &str = "3024000000";
        const DAYS_7: &str = "604800000";
        let kept = |ms| {
            vec![
                ("cleanup.policy", "delete"),
                ("retention.ms", ms),
                ("retention.bytes", "-1"),
            ]
        };
        let mut settings = match self {
            Self::Events => kept(DAYS_35),
            Self::Results => kept(DAYS_7),
            Self::Commands | Self::Inbox => kept("-1"),
            Self::DeadLetters => vec![("cleanup.policy", "compact")],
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

    /// What the fence needs of the topic, with one of [`LIMIT_NAMES`].
    pub fn fence_settings(self, limit: &'static str) -> Vec<(&'static str, String)> {
        match self {
            Self::Events | Self::Results => vec![
                (TIMESTAMP_TYPE, "CreateTime".into()),
                (limit, TIMESTAMP_LIMIT.as_millis().to_string()),
            ],
            // The lease tells its holder Kafka's time. A standby does not know that time.
            Self::State | Self::Inbox => vec![(TIMESTAMP_TYPE, "LogAppendTime".into())],
            Self::Commands | Self::DeadLetters => Vec::new(),
        }
    }
}

/// A topic as it exists.
#[derive(Clone, Debug)]
pub struct Topic {
    pub role: Role,
    pub name: String,
    pub partitions: u32,
    pub replicas: usize,
    /// How many nodes the cluster has.
    pub nodes: usize,
    /// Empty where they cannot be read.
    pub settings: HashMap<String, String>,
    /// The names of those that it does not inherit from the cluster.
    pub own_settings: HashSet<String>,
    /// Whether the bridge adds what is [missing for the fence](Self::missing_for_fence).
    pub upgradable: bool,
}

impl Topic {
    fn number(&self, setting: &str) -> Option<u64> {
        self.settings.get(setting)?.parse().ok()
    }

    fn is(&self, setting: &str, word: &str) -> bool {
        (self.settings.get(setting)).is_some_and(|value| value.contains(word))
    }

    /// The largest batch that the topic says it takes.
    pub fn stated_limit(&self) -> Option<usize> {
        let segment = self.number("segment.bytes").unwrap_or(u64::MAX);
        self.number("max.message.bytes")?
            .min(segment)
            .try_into()
            .ok()
    }

    /// The largest batch to send.
    pub fn limit(&self, config: &BrokerConfig) -> usize {
        let configured = config.kafka.properties.get("message.max.bytes");
        let configured = configured.and_then(|bytes| bytes.current().expose_secret().parse().ok());
        let lowest = self.stated_limit().into_iter().chain(configured).min();
        lowest
            .unwrap_or(DEFAULT_MAX_MESSAGE_BYTES)
            .min(LARGEST_READABLE)
    }

    pub fn missing_for_fence(&self) -> Vec<(&'static str, String)> {
        // Where a cluster knows both names, the newer one counts once it has a value.
        let has_value = |name: &&str| self.number(name).is_some_and(|ms| ms < i64::MAX as u64);
        let is_known = |name: &&str| self.settings.contains_key(*name);
        let limit = (LIMIT_NAMES.into_iter().find(has_value))
            .or(LIMIT_NAMES.into_iter().find(is_known))
            .unwrap_or(LIMIT_NAMES[0]);
        let mut missing = self.role.fence_settings(limit);
        missing.retain(|(name, wanted)| {
            !self.settings.is_empty() && self.settings.get(*name) != Some(wanted)
        });
        missing
    }

    fn fence_problem(&self) -> Option<Problem> {
        let missing = self.missing_for_fence();
        if missing.is_empty() || self.upgradable {
            return None;
        }
        let harm = match self.role {
            Role::State => "the fence against a deposed leader rests on this machine's clock",
            Role::Inbox => "it may refuse a replica whose clock is wrong",
            _ => "it may store a deposed leader's late records, or refuse timely ones",
        };
        let (topic, settings) = (&self.name, listed(&missing));
        Some(Problem::new(
            format!("topic {topic} lacks {settings}, so {harm}"),
            format!("Run `kafka-configs.sh --alter --topic {topic} --add-config {settings}`."),
        ))
    }

    pub fn problems(&self, config: &BrokerConfig) -> Vec<Problem> {
        let mut problems = Vec::from_iter(self.fence_problem());
        let mut name = |setting: &str, harm: &str, wanted: &str| {
            let value = self.settings.get(setting).map_or("", String::as_str);
            problems.push(Problem::new(
                format!("topic {} has {setting}={value}, so {harm}", self.name),
                format!(
                    "Run `kafka-configs.sh --alter --topic {} --add-config {setting}={wanted}`.",
                    self.name
                ),
            ));
        };

        let expiry = match self.role {
            Role::Events => Some((
                "events expire sooner than Relay's own",
                RELAY_RETENTION_DAYS * DAY_MS,
            )),
            Role::Results => None,
            Role::Commands => Some(("waiting commands can expire", u64::MAX)),
            Role::Inbox => Some(("waiting events can expire", u64::MAX)),
            Role::DeadLetters => Some(("dead letters expire", u64::MAX)),
            Role::State => Some(("the bridge's positions can expire", u64::MAX)),
        };
        if let Some((harm, needed)) = expiry.filter(|_| self.is("cleanup.policy", "delete")) {
            if self.number("retention.ms").is_some_and(|ms| ms < needed) {
                let finite = (needed < u64::MAX).then(|| needed.to_string());
                name("retention.ms", harm, finite.as_deref().unwrap_or("-1"));
            }
            if self.number("retention.bytes").is_some() {
                name("retention.bytes", harm, "-1");
            }
        }

        let compacted = self.is("cleanup.policy", "compact");
        let keys_repeat = match self.role {
            Role::Events => config.kafka.key == KafkaKey::Conversation || config.several_agents,
            Role::Commands | Role::Inbox => true,
            Role::Results | Role::DeadLetters | Role::State => false,
        };
        if compacted && keys_repeat {
            name(
                "cleanup.policy",
                "a record removes earlier ones with its key",
                "delete",
            );
        }
        if self.role == Role::State {
            if !compacted && self.is("cleanup.policy", "delete") {
                name(
                    "cleanup.policy",
                    "every start takes longer than the last",
                    "compact",
                );
            }
            if self
                .stated_limit()
                .is_some_and(|limit| limit < LARGEST_STATE_RECORD)
            {
                name(
                    "max.message.bytes",
                    "the bridge's state may not fit",
                    "1048588",
                );
            }
        }

        let fragile = "the loss of one node can lose confirmed records";
        if self.replicas > 1 && self.is("unclean.leader.election.enable", "true") {
            name("unclean.leader.election.enable", fragile, "false");
        }
        if self.replicas >= REPLICAS.into() && self.number("min.insync.replicas") == Some(1) {
            name("min.insync.replicas", fragile, "2");
        }
        if self.replicas == 1 && self.nodes > 1 {
            problems.push(Problem::new(
                format!("topic {} has one replica, so {fragile}", self.name),
                "Add replicas with `kafka-reassign-partitions.sh`.",
            ));
        }
        problems
    }
}

/// As `kafka-configs.sh` takes them.
pub fn listed(settings: &[(&str, String)]) -> String {
    let each = settings
        .iter()
        .map(|(name, value)| format!("{name}={value}"));
    Vec::from_iter(each).join(",")
}

/// All six, in the order of [`Role::ALL`].
pub struct Topics(pub [Topic; 6]);

impl Index<Role> for Topics {
    type Output = Topic;

    fn index(&self, role: Role) -> &Topic {
        &self.0[role as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config() -> BrokerConfig {
        BrokerConfig::from_url("kafka://127.0.0.1:1", "p").unwrap()
    }

    fn topic(role: Role, changed: &[(&str, &str)]) -> Topic {
        let fence = role.fence_settings(LIMIT_NAMES[0]);
        let settings = role
            .settings(REPLICAS)
            .into_iter()
            .chain(fence.iter().map(|(name, value)| (*name, value.as_str())))
            .chain(changed.iter().copied());
        Topic {
            role,
            name: role.topic(&config()).into(),
            partitions: 1,
            replicas: 3,
            nodes: 3,
            settings: settings
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            own_settings: HashSet::new(),
            upgradable: false,
        }
    }

    fn causes(role: Role, changed: &[(&str, &str)]) -> Vec<String> {
        topic(role, changed)
            .problems(&config())
            .into_iter()
            .map(|problem| problem.cause)
            .collect()
    }

    #[test]
    fn the_topics_that_the_bridge_creates_break_no_promise() {
        for role in Role::ALL {
            assert_eq!(causes(role, &[]), [""; 0]);
        }
    }

    #[test]
    fn the_timestamp_limit_goes_by_the_name_that_the_cluster_knows() {
        const NONE: &str = "9223372036854775807";
        let [new, old] = LIMIT_NAMES;
        for (limits, missing) in [
            (vec![(new, NONE)], Some(new)),
            (vec![(old, NONE)], Some(old)),
            (vec![(old, NONE), (new, NONE)], Some(new)),
            (vec![(old, "6000"), (new, NONE)], None),
            (vec![(old, "6000"), (new, "60000")], Some(new)),
        ] {
            let mut topic = topic(Role::Events, &[]);
            topic.settings.remove(new);
            topic
                .settings
                .extend(limits.iter().map(|&(name, ms)| (name.into(), ms.into())));
            let wanted = Vec::from_iter(missing.map(|name| (name, "6000".to_owned())));
            assert_eq!(topic.missing_for_fence(), wanted, "{limits:?}");
        }
    }

    #[test]
    fn each_harmful_setting_is_named() {
        for (role, setting, value) in [
            (Role::Events, "retention.ms", "604800000"),
            (Role::Events, "min.insync.replicas", "1"),
            (Role::Results, "unclean.leader.election.enable", "true"),
            (Role::Commands, "cleanup.policy", "compact,delete"),
            (Role::Commands, "retention.ms", "3024000000"),
            (Role::Inbox, "retention.bytes", "1000000"),
            (Role::State, "cleanup.policy", "delete"),
            (Role::State, "max.message.bytes", "10000"),
        ] {
            let causes = causes(role, &[(setting, value)]);
            assert_eq!(causes.len(), 1, "{causes:?}");
            assert!(causes[0].contains(&format!("{setting}={value}")));
        }
    }
}
