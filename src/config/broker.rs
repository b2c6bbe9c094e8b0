//! Which broker, how to reach it and what its destinations are called, from `broker.*`, `kafka.*`,
//! `nats.*` and `rabbitmq.*`.

use std::collections::HashSet;

use super::broker_url::{BrokerKind, RotatingUrl};
use super::kafka_properties::forbidden_property;
use super::key_definitions::{
    BrokerTable, KafkaConfig, NatsConfig, RabbitMqConfig, RabbitMqQueue, SaslMechanism, TlsConfig,
};
use super::secret::Secret;
use super::table_reader::TableReader;
use super::values::is_word;
use crate::model::destination::{Destination, Destinations};

const MAX_PREFIX: usize = 100;
const MAX_NAME: usize = 200;
const BACKLOG_KEY: &str = "broker.names.backlog";

#[derive(Clone, Debug)]
pub struct BrokerConfig {
    pub kind: BrokerKind,
    /// Each as `host:port`, with the default port filled in. Empty for SQLite.
    pub servers: Vec<String>,
    /// RabbitMQ's virtual host (`/` by default) or SQLite's file, decoded.
    pub path: String,
    /// `Some` for `kafkas://`, `tls://` and `amqps://`.
    pub tls: Option<TlsConfig>,
    /// From the URL or from their own keys.
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub prefix: String,
    /// For callers of a broker. An adapter serves whichever destinations it is given.
    pub destinations: Destinations,
    /// The topic, bucket or queue that holds the lease and the state.
    pub state_name: String,
    pub create: bool,
    pub purpose: Purpose,
    /// With `[[agents]]`, two agents may get the same `event_id`.
    pub several_agents: bool,
    pub kafka: KafkaConfig,
    pub nats: NatsConfig,
    pub rabbitmq: RabbitMqConfig,
}

/// What a process connects to the broker for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    #[default]
    Bridge,
    /// A command-line tool that publishes commands.
    PublishCommands,
    /// Any other command-line tool. It need not care whether a command would arrive.
    OtherTool,
}

pub(super) fn read(reader: &mut TableReader) -> Option<BrokerConfig> {
    let fix = "pass --broker, such as --broker kafka://localhost:9092";
    reader.require("broker.url", fix);
    let table: BrokerTable = reader.table("broker");

    // These are checked even without a good URL, so that every mistake is reported at once.
    let kind = table.url.as_ref().map(|given| given.url.kind);
    reader.check("broker.prefix", check_name(kind, &table.prefix, MAX_PREFIX));
    let (mut destinations, state_name) = destinations(reader, kind, &table);
    let lacks_tls = table.url.as_ref().is_some_and(|given| !given.url.tls);
    check_tls(reader, &table.tls, lacks_tls);
    let (kafka, nats) = (kafka(reader), nats(reader));
    let rabbitmq = rabbitmq(reader, &destinations, &state_name);
    if table.names.backlog.is_none() {
        destinations.backlog =
            default_backlog(reader, &table, &destinations, &state_name, &rabbitmq);
    }

    let RotatingUrl { url, password } = table.url?;
    for (key, in_url) in [("broker.username", &url.username), ("broker.password", &url.password)] {
        if in_url.is_some() && reader.is_set(key) {
            reader.refuse(key, "is also in broker.url; keep one");
        }
    }
    let mut config = BrokerConfig {
        kind: url.kind,
        servers: url.servers,
        path: url.path,
        tls: url.tls.then_some(table.tls),
        username: table.username.or(url.username),
        password: table.password.or(password),
        prefix: table.prefix,
        destinations,
        state_name,
        create: table.create,
        purpose: Purpose::Bridge,
        several_agents: !reader.tables_in("agents").is_empty(),
        kafka,
        nats,
        rabbitmq,
    };
    check_login(reader, &mut config);
    Some(config)
}

fn check_login(reader: &mut TableReader, config: &mut BrokerConfig) {
    let has_password = config.password.is_some() || reader.is_set("broker.password");
    match (config.kind, &config.username, has_password) {
        (BrokerKind::Sqlite, ..) | (_, Some(_), true) | (_, None, false) => {}
        // `nats://TOKEN@host` is how NATS's own tools take a token.
        (BrokerKind::Nats, Some(_), false)
            if !reader.is_set("broker.username") && !reader.is_set("nats.token") =>
        {
            config.nats.token = config.username.take().map(Secret::new);
        }
        (_, Some(_), false) => reader.require("broker.password", "a username needs one"),
        (_, None, true) => reader.require("broker.username", "a password needs one"),
    }
    let (kafka, token) = (&config.kafka, "kafka.oauth_token");
    let fetches_token = kafka.properties.keys().any(|name| name.contains("oauthbearer"));
    match kafka.sasl_mechanism {
        _ if config.kind != BrokerKind::Kafka => {}
        Some(SaslMechanism::OauthBearer) if fetches_token => {}
        Some(SaslMechanism::OauthBearer) => reader.require(token, "OAUTHBEARER needs one"),
        Some(_) if reader.is_set(token) => reader.refuse(token, "is only for OAUTHBEARER"),
        Some(_) if config.username.is_none() && !has_password => {
            let why = "needs broker.username and broker.password";
            reader.refuse("kafka.sasl_mechanism", why);
        }
        _ => {}
    }
}

fn check_name(kind: Option<BrokerKind>, name: &str, max_length: usize) -> Result<(), String> {
    let is_rabbitmq = kind == Some(BrokerKind::RabbitMq);
    let punctuation = if is_rabbitmq { "._-:" } else { "._-" };
    if !is_word(name, punctuation) {
        Err(format!("may hold only letters, digits and {punctuation}"))
    } else if name.len() > max_length {
        Err(format!("is longer than {max_length} characters"))
    } else if name.split('.').any(str::is_empty) {
        Err("may not start or end with a dot, or have two in a row".to_owned())
    } else if is_rabbitmq && name.split('.').next() == Some("amq") {
        Err("may not start with amq., which RabbitMQ reserves".to_owned())
    } else {
        Ok(())
    }
}

/// The destinations, and the name of the state.
fn destinations(
    reader: &mut TableReader,
    kind: Option<BrokerKind>,
    BrokerTable { prefix, names, .. }: &BrokerTable,
) -> (Destinations, String) {
    let mut all = Destinations::under(prefix);
    let state = names.state.clone().unwrap_or(format!("{prefix}.state"));
    let mut by_key = Vec::new();
    for (key, name, destination) in [
        ("broker.names.events", &names.events, &mut all.events),
        ("broker.names.outbound", &names.outbound, &mut all.commands),
        ("broker.names.results", &names.results, &mut all.results),
        ("broker.names.dead_letters", &names.dead_letters, &mut all.dead_letters),
        ("broker.names.inbox", &names.inbox, &mut all.inbox),
        (BACKLOG_KEY, &names.backlog, &mut all.backlog),
    ] {
        if let Some(name) = name {
            *destination = Destination::new(destination.kind(), name.as_str());
        }
        by_key.push((key, destination.name().to_owned()));
    }
    by_key.push(("broker.names.state", state.clone()));
    // Its default gives way to the other names.
    by_key.retain(|(key, _)| *key != BACKLOG_KEY || names.backlog.is_some());

    // On NATS, the events also take every subject below their own.
    let covers = |a: &str, b: &str| {
        kind == Some(BrokerKind::Nats) && a == all.events.name() && b.starts_with(&format!("{a}."))
    };
    let overlap = |a: &str, b: &str| is_same_name(a, b) || covers(a, b) || covers(b, a);
    for (key, name) in &by_key {
        let clash = by_key.iter().find(|other| other.0 != *key && overlap(name, &other.1));
        if reader.is_set(key) {
            reader.check(key, check_name(kind, name, MAX_NAME));
            if let Some((other, _)) = clash {
                let why = format!("overlaps {other}; each destination needs its own name");
                reader.refuse(key, &why);
            }
        }
    }
    (all, state)
}

/// Kafka's topics and NATS's streams do not tell `.` from `_`.
fn is_same_name(a: &str, b: &str) -> bool {
    a.replace('.', "_") == b.replace('.', "_")
}

/// A leader removes from the backlog whatever its state does not list. So bridges that share a
/// prefix and not their state get a backlog each, and a name that is in use is never taken.
fn default_backlog(
    reader: &mut TableReader,
    table: &BrokerTable,
    all: &Destinations,
    state_name: &str,
    rabbitmq: &RabbitMqConfig,
) -> Destination {
    let others = all.required();
    let queues = rabbitmq.queues.iter().map(|queue| queue.name.as_str());
    let taken = Vec::from_iter(others.iter().map(Destination::name).chain(queues));
    let is_taken = |name: &str| taken.iter().any(|other| is_same_name(name, other));
    if table.names.state.is_none() && !is_taken(all.backlog.name()) {
        return all.backlog.clone();
    }
    let name = format!("{state_name}.backlog");
    if is_taken(&name) {
        reader.require(BACKLOG_KEY, "its default is the name of something else");
    }
    Destination::new(all.backlog.kind(), name)
}

fn check_tls(reader: &mut TableReader, tls: &TlsConfig, url_lacks_tls: bool) {
    let (ca, cert) = ("broker.tls.ca_file", "broker.tls.cert_file");
    let key = "broker.tls.key_file";
    if url_lacks_tls && let Some(set) = [ca, cert, key].iter().find(|key| reader.is_set(key)) {
        reader.refuse(set, "needs TLS in broker.url: kafkas://, tls:// or amqps://");
    }
    if reader.is_set(cert) || reader.is_set(key) {
        reader.require(cert, "a private key needs its certificate");
        reader.require(key, "a client certificate needs its private key");
    }
    reader.pem_file(ca, tls.ca_file.as_deref(), "CERTIFICATE");
    reader.pem_file(cert, tls.cert_file.as_deref(), "CERTIFICATE");
    reader.pem_file(key, tls.key_file.as_deref(), "PRIVATE KEY");
}

fn kafka(reader: &mut TableReader) -> KafkaConfig {
    let mut kafka: KafkaConfig = reader.table("kafka");
    if kafka.oauth_token.is_some() {
        kafka.sasl_mechanism.get_or_insert(SaslMechanism::OauthBearer);
    }
    for property in kafka.properties.keys() {
        if let Some(why) = forbidden_property(property) {
            let key = format!("kafka.properties.{property}");
            reader.refuse(&key, &format!("cannot be set: {why}"));
        }
    }
    kafka
}

fn nats(reader: &mut TableReader) -> NatsConfig {
    let logins @ [.., file] = ["nats.token", "nats.nkey", "nats.credentials_file"];
    let given = Vec::from_iter(logins.into_iter().filter(|key| reader.is_set(key)));
    if let [first, second, ..] = given[..] {
        reader.refuse(second, &format!("cannot be used with {first}; keep one"));
    }
    let nats: NatsConfig = reader.table("nats");
    reader.pem_file(file, nats.credentials_file.as_deref(), "NATS USER JWT");
    nats
}

fn rabbitmq(reader: &mut TableReader, all: &Destinations, state_name: &str) -> RabbitMqConfig {
    let mut rabbitmq: RabbitMqConfig = reader.table("rabbitmq");
    let own_queues = [&all.commands, &all.results, &all.dead_letters, &all.inbox];
    let mut taken = HashSet::from(own_queues.map(Destination::to_string));
    taken.insert(state_name.to_owned());
    taken.extend(reader.is_set(BACKLOG_KEY).then(|| all.backlog.to_string()));
    for entry in reader.tables_in("rabbitmq.queues") {
        let (name_key, bindings_key) = (format!("{entry}.name"), format!("{entry}.bindings"));
        reader.require(&name_key, "each queue needs one");
        let queue: RabbitMqQueue = reader.table(&entry);
        let checked = match queue.name.as_str() {
            "" => Ok(()),
            name if !taken.insert(name.to_owned()) => Err("is the name of another queue".into()),
            name => check_name(Some(BrokerKind::RabbitMq), name, MAX_NAME),
        };
        reader.check(&name_key, checked);
        if !reader.has_entries(&bindings_key) {
            let why = "needs at least one pattern; # takes every event";
            reader.refuse(&bindings_key, why);
        }
        rabbitmq.queues.push(queue);
    }
    rabbitmq
}
