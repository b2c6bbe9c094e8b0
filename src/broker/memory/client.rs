//! The in-memory broker, and connecting to it.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::adapter::MemoryAdapter;
use super::flavor::Flavor;
use super::link::SimulatedLink;
use super::session::LinkSession;
use super::state::{PrefixState, StateHandle};
use super::topic::MemoryTopic;
use crate::broker::connection::{Check, Connection, Connector, Prepared};
use crate::broker::error::{BrokerError, Result};
use crate::broker::stored_message::Stored;
use crate::model::destination::Destination;
use crate::model::message::Message;

/// Clones refer to the same broker.
#[derive(Clone)]
pub struct MemoryBroker {
    flavor: Flavor,
    topics: Arc<Mutex<HashMap<Destination, Arc<MemoryTopic>>>>,
    states: Arc<Mutex<HashMap<String, Arc<Mutex<PrefixState>>>>>,
}

impl MemoryBroker {
    pub fn new(flavor: Flavor) -> Self {
        Self { flavor, topics: Arc::default(), states: Arc::default() }
    }

    /// A client with a new link.
    pub fn client(&self) -> MemoryClient {
        MemoryClient {
            link: Arc::default(),
            state_name: String::new(),
            may_create: true,
            broker: self.clone(),
        }
    }

    /// Stores a message directly, as an outside producer would.
    pub fn append(&self, destination: &Destination, message: Message) {
        self.topic(destination).append(message);
    }

    /// All that was ever stored in `destination`, in the order of arrival.
    pub fn messages(&self, destination: &Destination) -> Vec<Stored> {
        self.topic(destination).messages(0)
    }

    /// For the backlog, how many blobs are left.
    pub fn count_unacknowledged(&self, destination: &Destination) -> usize {
        self.topic(destination).unacknowledged().len()
    }

    /// Creates the topic if it is missing.
    fn topic(&self, destination: &Destination) -> Arc<MemoryTopic> {
        let create = || Arc::new(MemoryTopic::new(self.flavor));
        let mut topics = self.topics.lock();
        Arc::clone(topics.entry(destination.clone()).or_insert_with(create))
    }
}

/// Clones share their link.
#[derive(Clone)]
pub struct MemoryClient {
    pub link: Arc<SimulatedLink>,
    /// Clients with the same name share one lease and one state.
    pub state_name: String,
    /// Stands for `broker.create`.
    pub may_create: bool,
    broker: MemoryBroker,
}

impl MemoryClient {
    fn check(&self, destination: &Destination) -> Result<&'static str> {
        match self.broker.topics.lock().contains_key(destination) {
            true => Ok("exists"),
            false if self.may_create => Ok("will be created"),
            false => Err(BrokerError::setup(
                format!("{destination} does not exist"),
                "Let the client create it.",
            )),
        }
    }
}

#[async_trait]
impl Connector for MemoryClient {
    async fn connect(&self) -> Result<Box<dyn Connection>> {
        Ok(Box::new(MemoryConnection {
            session: LinkSession::open(&self.link)?,
            client: self.clone(),
        }))
    }
}

struct MemoryConnection {
    client: MemoryClient,
    session: LinkSession,
}

#[async_trait]
impl Connection for MemoryConnection {
    async fn inspect(&self, destinations: &[Destination]) -> Result<Vec<Check>> {
        let check = |destination: &Destination| Check {
            subject: destination.to_string(),
            outcome: self
                .client
                .check(destination)
                .map(str::to_owned)
                .map_err(|error| error.problem()),
        };
        let checks = || Ok(destinations.iter().map(check).collect());
        self.session.read(checks).await
    }

    async fn prepare(self: Box<Self>, destinations: &[Destination]) -> Result<Prepared> {
        let Self { client, session } = *self;
        let open = |destination: &Destination| {
            client.check(destination)?;
            Ok((destination.clone(), client.broker.topic(destination)))
        };
        let topics = session.read(|| destinations.iter().map(open).collect());
        let topics = topics.await?;
        let mut states = client.broker.states.lock();
        let state = states.entry(client.state_name.clone()).or_default();
        let adapter = MemoryAdapter {
            flavor: client.broker.flavor,
            session: Arc::new(session),
            state: StateHandle::new(state.clone()),
            topics,
        };
        Ok(Prepared { broker: Arc::new(adapter), warnings: Vec::new() })
    }
}
