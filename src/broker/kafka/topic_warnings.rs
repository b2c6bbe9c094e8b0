//! Finds the settings of an existing topic that break a guarantee.

use super::topic::{REPLICAS, Topic, TopicKind, add_config_argument};
use crate::config::{BrokerConfig, KafkaKey};
use crate::util::problem::Problem;

/// Relay keeps events for 30 days.
const RELAY_RETENTION_MS: u64 = 30 * 24 * 60 * 60 * 1000;
const MAX_STATE_RECORD_BYTES: usize = 257 << 10;

pub fn warnings(topic: &Topic, config: &BrokerConfig) -> Vec<Problem> {
    let Topic { name, layout, .. } = topic;
    let mut warnings = Vec::from_iter(fence_warning(topic));
    let mut warn = |setting: &str, harm: &str, wanted: &str| {
        let value = topic.settings.get(setting).map_or("", String::as_str);
        warnings.push(Problem::new(
            format!("topic {name} has {setting}={value}, so {harm}"),
            alter_advice(topic, &format!("{setting}={wanted}")),
        ));
    };

    let deletes = topic.setting_contains("cleanup.policy", "delete");
    if let Some((harm, needed_ms)) = needed_retention(topic.kind).filter(|_| deletes) {
        if topic.numeric_setting("retention.ms").is_some_and(|ms| ms < needed_ms) {
            let finite = (needed_ms < u64::MAX).then(|| needed_ms.to_string());
            warn("retention.ms", harm, finite.as_deref().unwrap_or("-1"));
        }
        if topic.numeric_setting("retention.bytes").is_some() {
            warn("retention.bytes", harm, "-1");
        }
    }

    let keys_repeat = match topic.kind {
        TopicKind::Events => config.kafka.key == KafkaKey::Conversation || config.several_agents,
        TopicKind::Commands | TopicKind::Inbox => true,
        TopicKind::Results | TopicKind::DeadLetters | TopicKind::Backlog | TopicKind::State => {
            false
        }
    };
    if topic.is_compacted() && keys_repeat {
        let harm = "a record removes earlier ones with its key";
        warn("cleanup.policy", harm, "delete");
    }
    if topic.kind == TopicKind::Backlog && deletes && !topic.is_compacted() {
        warn("cleanup.policy", "finished commands stay in it", "compact");
    }
    if topic.kind == TopicKind::State {
        if deletes && !topic.is_compacted() {
            let harm = "every start takes longer than the last";
            warn("cleanup.policy", harm, "compact");
        }
        if topic.stated_batch_limit().is_some_and(|limit| limit < MAX_STATE_RECORD_BYTES) {
            let harm = "the bridge's state may not fit";
            warn("max.message.bytes", harm, "1048588");
        }
    }

    let harm = "the loss of one node can lose confirmed records";
    if layout.replicas > 1 && topic.setting_contains("unclean.leader.election.enable", "true") {
        warn("unclean.leader.election.enable", harm, "false");
    }
    if layout.replicas >= REPLICAS.into() && topic.numeric_setting("min.insync.replicas") == Some(1)
    {
        warn("min.insync.replicas", harm, "2");
    }
    if layout.replicas == 1 && layout.cluster_nodes > 1 {
        warnings.push(Problem::new(
            format!("topic {name} has one replica, so {harm}"),
            "Add replicas with `kafka-reassign-partitions.sh`.",
        ));
    }
    warnings
}

/// The harm of a short retention, and the milliseconds that are needed.
fn needed_retention(kind: TopicKind) -> Option<(&'static str, u64)> {
    Some(match kind {
        TopicKind::Events => ("events expire sooner than Relay's own", RELAY_RETENTION_MS),
        TopicKind::Results => return None,
        TopicKind::Commands | TopicKind::Backlog => ("waiting commands can expire", u64::MAX),
        TopicKind::Inbox => ("waiting events can expire", u64::MAX),
        TopicKind::DeadLetters => ("dead letters expire", u64::MAX),
        TopicKind::State => ("the bridge's positions can expire", u64::MAX),
    })
}

fn fence_warning(topic: &Topic) -> Option<Problem> {
    let missing = topic.missing_fence_settings();
    if missing.is_empty() || topic.upgradable {
        return None;
    }
    let harm = match topic.kind {
        TopicKind::State => "the fence against a deposed leader rests on this machine's clock",
        TopicKind::Inbox => "it may refuse a replica whose clock is wrong",
        _ => "it may store a deposed leader's late records, or refuse timely ones",
    };
    let settings = add_config_argument(&missing);
    Some(Problem::new(
        format!("topic {} lacks {settings}, so {harm}", topic.name),
        alter_advice(topic, &settings),
    ))
}

fn alter_advice(Topic { name, .. }: &Topic, settings: &str) -> String {
    format!("Run `kafka-configs.sh --alter --topic {name} --add-config {settings}`.")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::broker::kafka::topic::{AGE_LIMIT_NAMES, TopicLayout, TopicSpec};
    use crate::model::destination::Destinations;

    fn config() -> BrokerConfig {
        BrokerConfig::from_url("kafka://127.0.0.1:1", "p").unwrap()
    }

    fn topic(kind: TopicKind, changed: &[(&str, &str)]) -> Topic {
        let fence = kind.fence_settings(AGE_LIMIT_NAMES[0]);
        let settings = kind
            .settings(REPLICAS)
            .into_iter()
            .chain(fence.iter().map(|(name, value)| (*name, value.as_str())))
            .chain(changed.iter().copied());
        let layout = TopicLayout { partitions: 1, replicas: 3, cluster_nodes: 3 };
        let name = "p.topic".into();
        Topic {
            settings: settings.map(|(name, value)| (name.into(), value.into())).collect(),
            ..Topic::new(TopicSpec { kind, name }, layout)
        }
    }

    fn causes(kind: TopicKind, changed: &[(&str, &str)]) -> Vec<String> {
        warnings(&topic(kind, changed), &config())
            .into_iter()
            .map(|problem| problem.cause)
            .collect()
    }

    #[test]
    fn the_topics_that_the_bridge_creates_break_no_guarantee() {
        for spec in TopicSpec::all(&config(), &Destinations::under("p").all()) {
            assert_eq!(causes(spec.kind, &[]), [""; 0]);
        }
    }

    #[test]
    fn the_timestamp_limit_goes_by_the_name_that_the_cluster_knows() {
        const NONE: &str = "9223372036854775807";
        let [new, old] = AGE_LIMIT_NAMES;
        for (limits, missing) in [
            (vec![(new, NONE)], Some(new)),
            (vec![(old, NONE)], Some(old)),
            (vec![(old, NONE), (new, NONE)], Some(new)),
            (vec![(old, "6000"), (new, NONE)], None),
            (vec![(old, "6000"), (new, "60000")], Some(new)),
        ] {
            let mut topic = topic(TopicKind::Events, &[]);
            topic.settings.remove(new);
            topic.settings.extend(limits.iter().map(|&(name, ms)| (name.into(), ms.into())));
            let wanted = Vec::from_iter(missing.map(|name| (name, "6000".to_owned())));
            assert_eq!(topic.missing_fence_settings(), wanted, "{limits:?}");
        }
    }

    #[test]
    fn each_harmful_setting_is_named() {
        for (kind, setting, value) in [
            (TopicKind::Events, "retention.ms", "604800000"),
            (TopicKind::Events, "min.insync.replicas", "1"),
            (TopicKind::Results, "unclean.leader.election.enable", "true"),
            (TopicKind::Commands, "cleanup.policy", "compact,delete"),
            (TopicKind::Commands, "retention.ms", "3024000000"),
            (TopicKind::Inbox, "retention.bytes", "1000000"),
            (TopicKind::Backlog, "cleanup.policy", "delete"),
            (TopicKind::State, "cleanup.policy", "delete"),
            (TopicKind::State, "max.message.bytes", "10000"),
        ] {
            let causes = causes(kind, &[(setting, value)]);
            assert_eq!(causes.len(), 1, "{causes:?}");
            assert!(causes[0].contains(&format!("{setting}={value}")));
        }
    }
}
