//! What to provision, as a shell script.

use super::client::group_id;
use super::topics::{LIMIT_NAMES, REPLICAS, Role, listed};
use crate::config::BrokerConfig;

pub fn requirements(config: &BrokerConfig) -> String {
    let servers = quoted(&config.servers.join(","));
    let connection = format!("--bootstrap-server {servers} \"$@\"");
    let mut lines = vec![
        "# Run with sh. Its arguments go to each command, as in `--command-config admin.properties`.".into(),
        "# With fewer than three nodes, lower --replication-factor and set min.insync.replicas=1.".into(),
    ];
    let mut topics = String::new();
    for role in Role::ALL {
        let topic = format!(" --topic {}", quoted(role.topic(config)));
        let settings: String = (role.settings(REPLICAS).iter())
            .map(|(name, value)| format!(" --config {name}={value}"))
            .collect();
        lines.push(format!(
            "kafka-topics.sh {connection} --create --if-not-exists{topic} --partitions {} --replication-factor {REPLICAS}{settings}",
            role.partitions()
        ));
        topics += &topic;
    }

    let [limit, older_name] = LIMIT_NAMES;
    lines.push(format!(
        "# The fence against a deposed leader, for existing topics too. Before Kafka 3.6, write {older_name} for {limit}."
    ));
    // Backwards, so that a running bridge learns Kafka's time before the limits apply.
    for role in Role::ALL.into_iter().rev() {
        let (topic, settings) = (
            quoted(role.topic(config)),
            listed(&role.fence_settings(limit)),
        );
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
        format!("{allow} --operation Delete --topic {}", quoted(&config.names.inbox)),
        format!("{allow} --operation Read --group {}", quoted(&group_id(config))),
    ]);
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
