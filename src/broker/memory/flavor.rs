//! The kinds of broker that the in-memory one can act as.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    /// As Kafka: a log in partitions. Writes to one partition stay in order, and a consumer can
    /// only commit a prefix of each.
    PartitionedLog,
    /// As NATS: a log whose messages are acknowledged one by one. Writes overtake one another.
    Stream,
    /// As RabbitMQ: no log to read back, and messages with neither an offset nor a time.
    Queue,
}

impl Flavor {
    pub fn has_log(self) -> bool {
        self != Self::Queue
    }

    pub(super) fn partitions(self) -> u32 {
        match self {
            Self::PartitionedLog => 3,
            Self::Stream | Self::Queue => 1,
        }
    }
}
