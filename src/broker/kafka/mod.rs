//! Apache Kafka, through librdkafka. `docs/kafka.md` describes the topics and records.

mod admin;
mod batcher;
mod callbacks;
mod client;
mod committed_offsets;
mod connection;
mod consumer;
mod context;
mod dead_letters;
mod errors;
mod fence;
mod fence_upgrade;
mod fingerprint;
mod inspect;
mod lease;
mod lease_register;
mod log;
mod metadata;
mod monitor;
mod native;
mod offset_lists;
mod partitioner;
mod prepared;
mod producer;
mod range_scan;
mod record;
mod requirements;
mod state_topic;
mod state_values;
mod subscription;
mod topic;
mod topic_warnings;

pub(super) use self::connection::connect;
pub(super) use self::requirements::requirements;
