//! The contract in `src/broker`, clause by clause, on every adapter.

pub mod blobs;
mod consuming;
mod dead_letters;
mod destinations;
mod leading;
pub mod optional_backlog;
mod publishing;
mod reading;
pub mod removals;
mod sessions;
pub mod testbed;

/// Turns each `async fn name(adapter: Adapter)` into one test for each real broker, and one for
/// each flavor of the in-memory broker.
macro_rules! on_every_adapter {
    (@test $name:ident, $test:ident, $adapter:expr $(, $needs:literal)?) => {
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        $(#[ignore = $needs])?
        async fn $test() {
            super::$name($adapter.into()).await;
        }
    };
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            use relay_bridge::internals::broker::memory::Flavor;
            use $crate::contract::on_every_adapter;
            use $crate::support::Kind;

            on_every_adapter!(@test $name, kafka, Kind::Kafka, "needs Kafka");
            on_every_adapter!(@test $name, nats, Kind::Nats, "needs NATS");
            on_every_adapter!(@test $name, rabbitmq, Kind::RabbitMq, "needs RabbitMQ");
            on_every_adapter!(@test $name, sqlite, Kind::Sqlite);
            on_every_adapter!(@test $name, memory_partitioned_log, Flavor::PartitionedLog);
            on_every_adapter!(@test $name, memory_stream, Flavor::Stream);
            on_every_adapter!(@test $name, memory_queue, Flavor::Queue);
        }
    )+};
}

pub(crate) use on_every_adapter;
