//! The exchanges, queues, bindings and permissions that a list of destinations needs.

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_128;

use super::queue::QueueSpec;
use super::routing_key;
use crate::config::BrokerConfig;
use crate::model::destination::{Destination, DestinationKind};

pub struct Topology {
    /// Created with type `topic`.
    pub exchanges: Vec<String>,
    pub queues: Vec<QueueSpec>,
    /// The exchange from which watchers get their copies.
    pub copies_exchange: String,
    /// What the names of exclusive, short-lived queues start with.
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
        let mut queues = self.queues.iter();
        queues.any(|queue| {
            queue.exchange == exchange && queue.kind == Some(DestinationKind::Commands)
        })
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

    fn definitions(&self, config: &BrokerConfig) -> Value {
        let vhost = &config.path;
        let exchanges = self.exchanges.iter().map(|name| {
            json!({"vhost": vhost, "name": name, "type": "topic", "durable": true,
                   "auto_delete": false, "internal": false, "arguments": {}})
        });
        let queues = self.queues.iter().map(|queue| {
            json!({"vhost": vhost, "name": queue.name, "durable": true, "auto_delete": false,
                   "arguments": queue.arguments()})
        });
        let bindings = self.queues.iter().flat_map(|queue| {
            queue.patterns.iter().map(move |pattern| {
                json!({"vhost": vhost, "source": queue.exchange, "destination": queue.name,
                       "destination_type": "queue", "routing_key": pattern, "arguments": {}})
            })
        });
        let read = self.queues.iter().filter(|queue| queue.read_by_bridge());
        let read = read.map(|queue| queue.name.as_str());
        // Copies of results go to `reply_to` queues through the default exchange.
        let write = self.exchanges.iter().map(String::as_str);
        json!({
            "exchanges": exchanges.collect::<Value>(),
            "queues": queues.collect::<Value>(),
            "bindings": bindings.collect::<Value>(),
            "permissions": [{
                "vhost": vhost,
                "user": config.username.as_deref().unwrap_or("relay-bridge"),
                "configure": self.permission([]),
                "write": self.permission(write.chain(["amq.default"])),
                "read": self.permission(read.chain([self.copies_exchange.as_str()])),
            }],
        })
    }

    /// A regular expression for `names` and the temporary queues.
    fn permission<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> String {
        let mut choices: Vec<_> = names.into_iter().map(escape_regex).collect();
        choices.push(escape_regex(&self.temporary_prefix) + ".*");
        format!("^({})$", choices.join("|"))
    }
}

/// A file for `rabbitmqctl import_definitions`.
pub fn requirements(config: &BrokerConfig, destinations: &[Destination]) -> String {
    format!("{:#}\n", Topology::new(config, destinations).definitions(config))
}

fn escape_regex(name: &str) -> String {
    let mut escaped = String::new();
    for character in name.chars() {
        if r"\.+*?()|[]{}^$".contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}
