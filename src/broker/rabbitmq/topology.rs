//! The exchanges, queues, bindings and permissions that a configuration asks for.

use std::collections::BTreeMap;

use lapin::types::ShortString;
use serde_json::{Value, json};

use super::{topic, wire};
use crate::broker::{BrokerError, Destination, Result};
use crate::config::BrokerConfig;

pub const SINGLE_ACTIVE: &str = "x-single-active-consumer";
pub const DELIVERY_LIMIT: &str = "x-delivery-limit";
pub const QUEUE_TYPE: &str = "x-queue-type";
pub const MESSAGE_TTL: &str = "x-message-ttl";

/// Not -1: without a limit, a quorum queue puts a returned message at the back.
const ENDLESS_DELIVERIES: i64 = 2_000_000_000;
const DAY_MS: i64 = 24 * 60 * 60 * 1000;

pub type Arguments = BTreeMap<String, Value>;

pub struct Queue {
    pub name: String,
    pub exchange: String,
    pub bindings: Vec<String>,
    /// `None` for the queue of the lease and the state.
    pub destination: Option<Destination>,
}

impl Queue {
    pub fn read_by_bridge(&self) -> bool {
        !matches!(
            self.destination,
            Some(Destination::Events | Destination::Results)
        )
    }

    pub fn arguments(&self) -> Arguments {
        let mut arguments = vec![
            (QUEUE_TYPE, json!("quorum")),
            (DELIVERY_LIMIT, json!(ENDLESS_DELIVERIES)),
        ];
        match self.destination {
            Some(Destination::Events | Destination::DeadLetters) => {}
            Some(Destination::Results) => arguments.push((MESSAGE_TTL, json!(7 * DAY_MS))),
            Some(Destination::Commands | Destination::Inbox) | None => arguments.extend([
                (SINGLE_ACTIVE, json!(true)),
                ("x-consumer-timeout", json!(DAY_MS)),
            ]),
        }
        let owned = |(name, value): (&str, Value)| (name.to_owned(), value);
        arguments.into_iter().map(owned).collect()
    }
}

pub struct Topology {
    /// Created with type `topic`.
    pub exchanges: Vec<String>,
    pub queues: Vec<Queue>,
    /// The exchange for watchers' copies.
    pub copies: String,
    /// What the names of exclusive, short-lived queues start with.
    pub temporary: String,
}

impl Topology {
    pub fn of(config: &BrokerConfig) -> Self {
        let names = &config.names;
        let named = Destination::ALL.map(|destination| (names.of(destination), Some(destination)));
        let (mut exchanges, mut queues) = (Vec::new(), Vec::new());
        for (exchange, destination) in named.into_iter().chain([(names.state.as_str(), None)]) {
            let queue = |name: &str, bindings: Vec<String>| Queue {
                name: name.to_owned(),
                exchange: exchange.to_owned(),
                bindings,
                destination,
            };
            let custom = &config.rabbitmq.queues;
            if destination == Some(Destination::Events) && !custom.is_empty() {
                queues.extend(
                    custom
                        .iter()
                        .map(|own| queue(&own.name, own.bindings.clone())),
                );
            } else {
                queues.push(queue(exchange, vec!["#".to_owned()]));
            }
            exchanges.push(exchange.to_owned());
        }
        let copies = format!("{}.copies", names.state);
        exchanges.push(copies.clone());
        Self {
            exchanges,
            queues,
            copies,
            temporary: format!("{}.temporary.", names.state),
        }
    }

    pub fn routes(&self, event_type: &str) -> bool {
        let takes = |pattern: &String| {
            pattern == "#" || topic::matches(pattern, topic::routing_key(event_type).as_str())
        };
        let events = |queue: &&Queue| queue.destination == Some(Destination::Events);
        let mut queues = self.queues.iter().filter(events);
        queues.any(|queue| queue.bindings.iter().any(takes))
    }

    /// The patterns of all the queues that are bound to `exchange`.
    pub fn bindings(&self, exchange: &str) -> impl Iterator<Item = &String> {
        let bound = (self.queues.iter()).filter(move |queue| queue.exchange == exchange);
        bound.flat_map(|queue| &queue.bindings)
    }

    pub fn owns_queue(&self, name: &str) -> bool {
        name.starts_with(&self.temporary) || self.queues.iter().any(|queue| queue.name == name)
    }

    /// A file for `rabbitmqctl import_definitions`.
    pub fn definitions(&self, config: &BrokerConfig) -> Value {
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
            queue.bindings.iter().map(move |pattern| {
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
                "read": self.permission(read.chain([self.copies.as_str()])),
            }],
        })
    }

    /// A regular expression for `names` and the temporary queues.
    fn permission<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> String {
        let mut choices: Vec<_> = names.into_iter().map(escape).collect();
        choices.push(escape(&self.temporary) + ".*");
        format!("^({})$", choices.join("|"))
    }
}

fn escape(name: &str) -> String {
    let mut escaped = String::new();
    for character in name.chars() {
        if r"\.+*?()|[]{}^$".contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

/// A configured name or pattern, as AMQP takes it.
pub fn name(text: &str) -> Result<ShortString> {
    wire::short(text).ok_or_else(|| {
        BrokerError::setup(
            format!("{text:?} is not a legal name in RabbitMQ"),
            "Keep names and bindings within 255 bytes: see `broker.prefix`, `broker.names` and `rabbitmq.queues`.",
        )
    })
}
