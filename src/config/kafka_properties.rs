//! Which librdkafka properties `kafka.properties` may not set, because a guarantee depends on them.

/// Why `kafka.properties` may not set the property `name`, if it may not.
pub fn forbidden_property(name: &str) -> Option<&'static str> {
    Some(match canonical_property(name) {
        "acks" | "delivery.report.only.error" => {
            "an event is acknowledged to Relay only when every in-sync replica has it"
        }
        "enable.idempotence" | "enable.gapless.guarantee" | "retries" | "queuing.strategy" => {
            "the idempotent producer keeps records in order and free of duplicates"
        }
        "message.timeout.ms" => "a record that timed out could be overtaken by a later one",
        "transactional.id" => "the bridge uses no transactions",
        "partitioner" => "the partition is Java's murmur2 of the conversation id",
        "batch.size" => "batches are sized to fit the topics; lower `message.max.bytes` instead",
        "group.id" | "group.instance.id" | "group.protocol" => {
            "the bridge joins no group, and keeps its offsets under `<broker.prefix>.bridge`"
        }
        "enable.auto.commit" | "enable.auto.offset.store" | "auto.offset.reset" => {
            "a command is committed only once it is finished, and none is skipped"
        }
        "isolation.level" => "commands of an aborted transaction must not be sent",
        "enable.partition.eof" | "topic.blacklist" => {
            "the bridge must read its topics to their end"
        }
        "allow.auto.create.topics" => "a topic created that way has settings that lose messages",
        "bootstrap.servers" => "the servers come from `broker.url`",
        _ => return None,
    })
}

/// One name for each property. librdkafka has two for some, and if both were set, chance would
/// decide which one wins.
pub fn canonical_property(name: &str) -> &str {
    let name = match name.strip_prefix("topic.") {
        Some(rest) if rest != "blacklist" && !rest.starts_with("metadata.") => rest,
        _ => name,
    };
    match name {
        "request.required.acks" => "acks",
        "message.send.max.retries" => "retries",
        "delivery.timeout.ms" => "message.timeout.ms",
        "auto.commit.enable" => "enable.auto.commit",
        "metadata.broker.list" => "bootstrap.servers",
        "queue.buffering.max.ms" => "linger.ms",
        "fetch.message.max.bytes" => "max.partition.fetch.bytes",
        "compression.codec" => "compression.type",
        "sasl.mechanisms" => "sasl.mechanism",
        other => other,
    }
}
