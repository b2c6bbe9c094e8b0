//! Small helpers that know nothing of Relay or brokers.

pub mod backoff;
pub mod chunked_deque;
pub mod clock;
pub mod digest;
pub mod elapsed;
pub mod json;
pub mod keyed_queue;
pub mod linked_queues;
pub mod listen;
pub mod problem;
pub mod seeded_map;
pub mod tls;
pub mod watched;
