//! The exchanges, queues and bindings that a list of destinations needs.

use xxhash_rust::xxh3::xxh3_128;

use super::queue_spec::QueueSpec;
use super::routing_key;
use crate::config::BrokerConfig;
use crate::model::destination::{Destination, DestinationKind};

pub struct Topology {
    /// Created with type `topic`.
    pub exchanges: Vec<String>,
    pub queues: Vec<QueueSpec>,
    /// The exchange from which watchers get their copies.
    pub copies_exchange: String,
    /// What the names of the queues that the bridge creates and deletes as it runs start with.
    pub temporary_prefix: String,
    destinations: Vec<Destination>,
}

impl Topology {
    pub fn new(config: &BrokerConfig, destinations: &[Destination]) -> Self {
        let named = destinations.iter().map(|each| (each.name(), Some(each.kind())));
        let (mut exchanges, mut queues) = (Vec::new(), Vec::new());
        for (exchange, kind) in named.chain([(config.state_name.as_str(), None)]) {
            let queue = |name: &str, patterns: Vec<String>| QueueSpec {
                name: name.to_owned(),
                exchange: exchange.to_owned(),
                patterns,
                kind,
            };
            let custom = &config.rabbitmq.queues;
            if kind == Some(DestinationKind::Events) && !custom.is_empty() {
                queues.extend(custom.iter().map(|q| queue(&q.name, q.bindings.clone())));
            } else {
                queues.push(queue(exchange, vec!["#".to_owned()]));
            }
            exchanges.push(exchange.to_owned());
        }
        let copies_exchange = format!("{}.copies", config.state_name);
        exchanges.push(copies_exchange.clone());
        Self {
            exchanges,
            queues,
            copies_exchange,
            temporary_prefix: format!("{}.temporary.", config.state_name),
            destinations: destinations.to_vec(),
        }
    }

    /// Makes `word` unique to `destination`. The first of each kind uses the bare word. Any other
    /// adds a hash, since its name may be too long or hold a wildcard.
    pub fn qualify(&self, word: &str, destination: &Destination) -> String {
        let first = self.destinations.iter().find(|other| other.kind() == destination.kind());
        match first == Some(destination) {
            true => word.to_owned(),
            false => format!("{word}.{:032x}", xxh3_128(destination.name().as_bytes())),
        }
    }

    pub fn takes_commands(&self, exchange: &str) -> bool {
        self.has_kind(exchange, DestinationKind::Commands)
    }

    pub fn is_backlog(&self, exchange: &str) -> bool {
        self.has_kind(exchange, DestinationKind::Backlog)
    }

    fn has_kind(&self, exchange: &str, kind: DestinationKind) -> bool {
        self.queues.iter().any(|queue| queue.exchange == exchange && queue.kind == Some(kind))
    }

    pub fn routes(&self, exchange: &str, event_type: &str) -> bool {
        let key = || routing_key::of(event_type);
        let mut patterns = self.patterns(exchange);
        patterns.any(|pattern| pattern == "#" || routing_key::matches(pattern, key().as_str()))
    }

    /// The patterns of all the bindings to `exchange`.
    pub fn patterns(&self, exchange: &str) -> impl Iterator<Item = &String> {
        let bound = self.queues.iter().filter(move |queue| queue.exchange == exchange);
        bound.flat_map(|queue| &queue.patterns)
    }

    pub fn owns_queue(&self, name: &str) -> bool {
        name.starts_with(&self.temporary_prefix)
            || self.queues.iter().any(|queue| queue.name == name)
    }
}
