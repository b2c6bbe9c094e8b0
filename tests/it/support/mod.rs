//! Real servers, network faults and outside tools for the tests. `docs/testing.md` is the guide.

pub mod bots;
pub mod bridge;
mod broker_kind;
pub mod certificates;
mod client;
mod cluster;
pub mod command;
mod containers;
pub mod diagnostics;
pub mod otlp;
pub mod ports;
pub mod process;
pub mod proxy;
pub mod servers;
mod shared_brokers;
mod testbed;
mod tls_terminator;
pub mod tools;
mod waiting;

mod self_tests;

pub use bridge::{Bridge, BridgeSetup};
pub use broker_kind::Kind;
pub(crate) use broker_kind::{on_every_broker, on_every_server};
pub use certificates::Certificates;
pub use client::{Record, Topic};
pub use cluster::Cluster;
pub use proxy::Proxy;
pub use servers::{Options, Server};
pub use shared_brokers::TestBroker;
pub use testbed::{Testbed, texts_sent_to};
pub use tls_terminator::TlsTerminator;
pub use waiting::{TEST_TIMEOUT, eventually};
