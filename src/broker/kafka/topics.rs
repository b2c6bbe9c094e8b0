//! The six topics: how they should be set up, and which existing settings break a promise.

use std::collections::HashMap;
use std::ops::Index;

use secrecy::ExposeSecret;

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

    pub fn problems(&self, config: &BrokerConfig) -> Vec<Problem> {
        let mut problems = Vec::new();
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

    fn causes(role: Role, changed: &[(&str, &str)]) -> Vec<String> {
        let config = BrokerConfig::from_url("kafka://127.0.0.1:1", "p").unwrap();
        let settings = role
            .settings(REPLICAS)
            .into_iter()
            .chain(changed.iter().copied());
        let topic = Topic {
            role,
            name: role.topic(&config).into(),
            partitions: 1,
            replicas: 3,
            nodes: 3,
            settings: settings
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        };
        topic
            .problems(&config)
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
