//! What `check --requirements` prints for RabbitMQ.

use serde_json::{Value, json};

use super::topology::Topology;
use crate::config::BrokerConfig;
use crate::model::destination::Destination;

/// A file for `rabbitmqctl import_definitions`.
pub fn requirements(config: &BrokerConfig, destinations: &[Destination]) -> String {
    let topology = Topology::new(config, destinations);
    let vhost = &config.path;
    let exchanges = topology.exchanges.iter().map(|name| {
        json!({"vhost": vhost, "name": name, "type": "topic", "durable": true,
               "auto_delete": false, "internal": false, "arguments": {}})
    });
    let queues = topology.queues.iter().map(|queue| {
        json!({"vhost": vhost, "name": queue.name, "durable": true, "auto_delete": false,
               "arguments": queue.arguments()})
    });
    let bindings = topology.queues.iter().flat_map(|queue| {
        queue.patterns.iter().map(move |pattern| {
            json!({"vhost": vhost, "source": queue.exchange, "destination": queue.name,
                   "destination_type": "queue", "routing_key": pattern, "arguments": {}})
        })
    });
    let read = topology.queues.iter().filter(|queue| queue.read_by_bridge());
    let read = read.map(|queue| queue.name.as_str());
    // Copies of results go to `reply_to` queues through the default exchange.
    let write = topology.exchanges.iter().map(String::as_str);
    let definitions = json!({
        "exchanges": exchanges.collect::<Value>(),
        "queues": queues.collect::<Value>(),
        "bindings": bindings.collect::<Value>(),
        "permissions": [{
            "vhost": vhost,
            "user": config.username.as_deref().unwrap_or("relay-bridge"),
            "configure": permission(&topology, []),
            "write": permission(&topology, write.chain(["amq.default"])),
            "read": permission(&topology, read.chain([topology.copies_exchange.as_str()])),
        }],
    });
    format!("{definitions:#}\n")
}

/// A regular expression for `names` and the temporary queues.
fn permission<'a>(topology: &Topology, names: impl IntoIterator<Item = &'a str>) -> String {
    let mut choices: Vec<_> = names.into_iter().map(escape_regex).collect();
    choices.push(escape_regex(&topology.temporary_prefix) + ".*");
    format!("^({})$", choices.join("|"))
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
