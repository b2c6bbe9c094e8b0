//! Apache Kafka, through librdkafka. `docs/kafka.md` describes the topics and records.

mod adapter;
mod batcher;
mod blob_reader;
mod blobs;
mod callbacks;
mod client;
mod committed_offsets;
mod connection_state;
mod consumer;
mod dead_letters;
mod error;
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
mod producer;
mod provision;
mod range_scan;
mod requirements;
mod state_topic;
mod state_values;
mod subscription;
mod topic;
mod topic_warnings;
mod wire;

pub use self::adapter::connect;
pub use self::requirements::requirements;
