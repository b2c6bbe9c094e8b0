//! RabbitMQ, over AMQP 0-9-1. `docs/rabbitmq.md` describes what it keeps on the server.

mod ack_batcher;
mod adapter;
mod amqp_connection;
mod blob_search;
mod blob_store;
mod client;
mod consumer;
mod dead_letters;
mod declare;
mod error;
mod exchange_check;
mod frame_sanitizer;
mod held_blobs;
mod held_lease;
mod inspect;
mod lease;
mod marker;
mod observer;
mod permissions;
mod provision;
mod publisher;
mod queue_spec;
mod reactor;
mod reply;
mod requirements;
mod routing_key;
mod state_table;
mod subscription;
mod topology;
mod wire;

pub use self::adapter::connect;
pub use self::requirements::requirements;
