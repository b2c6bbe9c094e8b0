//! The transports by which a contender gets its events.

use std::time::Duration;

use bytes::Bytes;
use relay_bridge::sim::{Generation, Options, Sim};

use crate::event_fixtures::{EventShape, Events};
use crate::harness::Harness;
use crate::load;
use crate::measure::{Measurement, rounds};
use crate::support::{Bridge, BridgeSetup, TestBroker};

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Socket,
    Poll,
    Webhook { connections: usize },
}

pub const WEBHOOKS_64: Transport = Transport::Webhook { connections: 64 };
pub const WEBHOOKS_256: Transport = Transport::Webhook { connections: 256 };

pub fn start_sim(transport: Transport) -> Sim {
    let generation =
        if transport == Transport::Poll { Generation::Cursor } else { Generation::Current };
    Sim::start(Options { frugal: true, ..Options::quiet(generation) }).unwrap()
}

impl Transport {
    pub fn in_flight(self) -> usize {
        match self {
            Self::Socket => 64,
            Self::Poll => 100,
            Self::Webhook { connections } => connections,
        }
    }

    pub async fn lead(self, setup: BridgeSetup) -> Bridge {
        match self {
            Self::Webhook { .. } => setup.webhooks().lead().await,
            Self::Socket | Self::Poll => setup.lead().await,
        }
    }

    /// Delivers the events, and times them until the last is acknowledged.
    pub async fn deliver(
        self,
        sim: &Sim,
        webhook_port: u16,
        events: impl Iterator<Item = (String, Bytes)>,
    ) -> Duration {
        if let Self::Webhook { connections } = self {
            return load::post_all(webhook_port, connections, &load::webhooks(events));
        }
        load::hold(&sim.agent(), events);
        load::release(&sim.agent()).await
    }

    /// Measures the bridge alone, with default settings but for what `adjust` changes.
    pub async fn measure(
        self,
        harness: &Harness<'_>,
        broker: &TestBroker,
        shape: EventShape,
        adjust: impl FnOnce(BridgeSetup) -> BridgeSetup,
    ) -> Measurement {
        let (sim, mut events) = (start_sim(self), Events::new(shape));
        let bridge = self.lead(adjust(BridgeSetup::new(&sim, broker))).await;
        let mut round =
            async |count| self.deliver(&sim, bridge.webhook_port, events.make(count)).await;
        // The first event also waits for the socket or poll to start.
        round(1).await;
        let measurement = rounds(harness, &bridge.process, round).await;
        events.assert_stored(broker).await;
        measurement
    }
}
