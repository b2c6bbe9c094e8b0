//! Writes a shell script that creates the topics and grants the permissions.

use super::client::group_id;
use super::topic::{AGE_LIMIT_NAMES, REPLICAS, TopicKind, TopicSpec, add_config_argument};
use crate::config::BrokerConfig;
use crate::model::destination::Destination;

pub fn requirements(config: &BrokerConfig, destinations: &[Destination]) -> String {
    let specs = TopicSpec::all(config, destinations);
    let servers = quoted(&config.servers.join(","));
    let connection = format!("--bootstrap-server {servers} \"$@\"");
    let mut lines = vec![
        "# Run with sh. Its arguments go to each command, as in `--command-config admin.properties`.".into(),
        "# With fewer than three nodes, lower --replication-factor and set min.insync.replicas=1.".into(),
    ];
    let mut topics = String::new();
    for spec in &specs {
        let topic = format!(" --topic {}", quoted(&spec.name));
        let settings: String = spec
            .kind
            .settings(REPLICAS)
            .iter()
            .map(|(name, value)| format!(" --config {name}={value}"))
            .collect();
        lines.push(format!(
            "kafka-topics.sh {connection} --create --if-not-exists{topic} --partitions {} --replication-factor {REPLICAS}{settings}",
            spec.kind.partitions()
        ));
        topics += &topic;
    }

    let [limit, older_name] = AGE_LIMIT_NAMES;
    lines.push(format!(
        "# The fence against a deposed leader, for existing topics too. Before Kafka 3.6, write {older_name} for {limit}."
    ));
    // State first, so that a running bridge learns Kafka's time before the limits apply.
    for spec in specs.iter().rev() {
        let topic = quoted(&spec.name);
        let settings = add_config_argument(&spec.kind.fence_settings(limit));
        if !settings.is_empty() {
            lines.push(format!(
                "kafka-configs.sh {connection} --alter --topic {topic} --add-config {settings}"
            ));
        }
    }

    let principal = match &config.username {
        Some(name) => quoted(&format!("User:{name}")),
        None => {
            "\"${PRINCIPAL:?set it to the principal of the bridge, such as User:CN=bridge}\"".into()
        }
    };
    let allow = format!("kafka-acls.sh {connection} --add --allow-principal {principal}");
    lines.extend([
        "# Permissions, where the cluster enforces ACLs. With `broker.create = true`, add Create on the topics.".into(),
        format!("{allow} --operation Read --operation Write --operation DescribeConfigs{topics}"),
    ]);
    for inbox in specs.iter().filter(|spec| spec.kind == TopicKind::Inbox) {
        let topic = quoted(&inbox.name);
        lines.push(format!("{allow} --operation Delete --topic {topic}"));
    }
    let group = quoted(&group_id(config));
    lines.push(format!("{allow} --operation Read --group {group}"));
    lines.join("\n") + "\n"
}

fn quoted(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "._-:,".contains(c);
    if word.chars().all(plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
