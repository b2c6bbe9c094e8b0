//! The rules for `broker.*`, `kafka.*`, `nats.*` and `rabbitmq.*`.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use super::broker_url::BrokerUrl;
use super::keys::KAFKA_PROPERTIES;
use super::reader::Reader;
use super::rotation::SecretFile;
use super::{
    BrokerConfig, BrokerKind, KafkaConfig, KafkaKey, NatsConfig, RabbitMqConfig, RabbitMqQueue,
    SaslMechanism, Secret, TlsConfig, credential,
};
use super::{Purpose, forbidden_property};
use crate::model::destination::{Destination, DestinationKind, Destinations};

pub(super) fn broker(reader: &mut Reader) -> Option<BrokerConfig> {
    reader.require(
        "broker.url",
        "pass --broker, such as --broker kafka://localhost:9092",
    );
    let (url, url_file) = reader.secret_text("broker.url").unzip();
    let url = url.and_then(|text| reader.check("broker.url", BrokerUrl::parse(&text)));
    let kind = url.as_ref().map(|url| url.kind);

    // Read before giving up on a bad URL, so that their mistakes are reported with it.
    let prefix = reader.parse("broker.prefix", |text| name(kind, text, MAX_PREFIX));
    let names = names(reader, kind, prefix.as_deref().unwrap_or("relay"));
    let create = reader.boolean("broker.create");
    let tls = tls(reader, url.as_ref().is_none_or(|url| url.tls));
    let username = reader.text("broker.username");
    let password = reader.secret("broker.password", credential::password);
    let (kafka, nats, rabbitmq) = (kafka(reader), nats(reader), rabbitmq(reader, &names));

    let url = url?;
    for (key, in_url) in [
        ("broker.username", &url.username),
        ("broker.password", &url.password),
    ] {
        if in_url.is_some() && reader.is_set(key) {
            reader.refuse(key, "is also in broker.url; keep one");
        }
    }
    let mut config = BrokerConfig {
        purpose: Purpose::Bridge,
        kind: url.kind,
        servers: url.servers.clone(),
        path: url.path.clone(),
        tls: url.tls.then_some(tls),
        username: username.or(url.username.clone()),
        password: password.or_else(|| url_password(reader, url, url_file.flatten())),
        prefix: prefix.unwrap_or_default(),
        destinations: Destinations {
            events: Destination::new(DestinationKind::Events, names.events),
            commands: Destination::new(DestinationKind::Commands, names.outbound),
            results: Destination::new(DestinationKind::Results, names.results),
            dead_letters: Destination::new(DestinationKind::DeadLetters, names.dead_letters),
            inbox: Destination::new(DestinationKind::Inbox, names.inbox),
        },
        state_name: names.state,
        create: create.unwrap_or(true),
        several_agents: !reader.members("agents.").is_empty(),
        kafka,
        nats,
        rabbitmq,
    };
    check_login(reader, &mut config);
    Some(config)
}

/// Of a URL in a file, only the password can change while the bridge runs.
fn url_password(reader: &mut Reader, url: BrokerUrl, file: Option<PathBuf>) -> Option<Secret> {
    let secret = Secret::new(url.password.clone()?);
    let new_password = move |text: &str| {
        let mut new = BrokerUrl::parse(text)?;
        let password = std::mem::replace(&mut new.password, url.password.clone());
        let password = password.filter(|_| new == url);
        password.ok_or_else(|| "more than the password has changed, which needs a restart".into())
    };
    let file = file
        .map(|path| SecretFile::new("broker.url", path, secret.clone(), Arc::new(new_password)));
    reader.secret_files.extend(file);
    Some(secret)
}

fn check_login(reader: &mut Reader, config: &mut BrokerConfig) {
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
    if config.kind != BrokerKind::Kafka {
        return;
    }
    let has_token = reader.is_set("kafka.oauth_token");
    let fetches_token = config
        .kafka
        .properties
        .keys()
        .any(|name| name.contains("oauthbearer"));
    match config.kafka.sasl_mechanism {
        Some(SaslMechanism::OauthBearer) if fetches_token => {}
        Some(SaslMechanism::OauthBearer) => {
            reader.require("kafka.oauth_token", "OAUTHBEARER needs one")
        }
        Some(_) if has_token => reader.refuse("kafka.oauth_token", "is only for OAUTHBEARER"),
        Some(_) if config.username.is_none() && !has_password => {
            reader.refuse(
                "kafka.sasl_mechanism",
                "needs broker.username and broker.password",
            );
        }
        _ => {}
    }
}

const MAX_PREFIX: usize = 100;
const MAX_NAME: usize = 200;

fn name(kind: Option<BrokerKind>, text: &str, limit: usize) -> Result<String, String> {
    let marks = if kind == Some(BrokerKind::RabbitMq) {
        "._-:"
    } else {
        "._-"
    };
    if !text
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
    {
        Err(format!("may hold only letters, digits and {marks}"))
    } else if text.len() > limit {
        Err(format!("is longer than {limit} characters"))
    } else if text.split('.').any(str::is_empty) {
        Err("may not start or end with a dot, or have two in a row".to_owned())
    } else if kind == Some(BrokerKind::RabbitMq) && text.split('.').next() == Some("amq") {
        Err("may not start with amq., which RabbitMQ reserves".to_owned())
    } else {
        Ok(text.to_owned())
    }
}

struct Names {
    events: String,
    outbound: String,
    results: String,
    dead_letters: String,
    inbox: String,
    state: String,
}

fn names(reader: &mut Reader, kind: Option<BrokerKind>, prefix: &str) -> Names {
    let mut names = Names {
        events: format!("{prefix}.events"),
        outbound: format!("{prefix}.outbound"),
        results: format!("{prefix}.results"),
        dead_letters: format!("{prefix}.dead-letters"),
        inbox: format!("{prefix}.inbox"),
        state: format!("{prefix}.state"),
    };
    let mut slots = [
        ("broker.names.events", &mut names.events),
        ("broker.names.outbound", &mut names.outbound),
        ("broker.names.results", &mut names.results),
        ("broker.names.dead_letters", &mut names.dead_letters),
        ("broker.names.inbox", &mut names.inbox),
        ("broker.names.state", &mut names.state),
    ];
    for (key, slot) in &mut slots {
        if let Some(name) = reader.parse(key, |text| name(kind, text, MAX_NAME)) {
            **slot = name;
        }
    }
    // Kafka's topics and NATS's streams do not tell `.` from `_`, and events take every subject
    // below their own.
    let clash = |a: &str, b: &str| {
        let covers = |a: &str, b: &str| a == slots[0].1.as_str() && b.starts_with(&format!("{a}."));
        a.replace('.', "_") == b.replace('.', "_")
            || (kind == Some(BrokerKind::Nats) && (covers(a, b) || covers(b, a)))
    };
    for (key, name) in &slots {
        let other = slots
            .iter()
            .find(|(other_key, other)| other_key != key && clash(name, other));
        if let Some((other_key, _)) = other.filter(|_| reader.is_set(key)) {
            reader.refuse(
                key,
                format!("overlaps {other_key}; each destination needs its own name"),
            );
        }
    }
    names
}

fn tls(reader: &mut Reader, url_has_tls: bool) -> TlsConfig {
    let [ca, cert, key] = [
        "broker.tls.ca_file",
        "broker.tls.cert_file",
        "broker.tls.key_file",
    ];
    if !url_has_tls && let Some(set) = [ca, cert, key].iter().find(|key| reader.is_set(key)) {
        reader.refuse(
            set,
            "needs TLS in broker.url: kafkas://, tls:// or amqps://",
        );
    }
    if reader.is_set(cert) || reader.is_set(key) {
        reader.require(cert, "a private key needs its certificate");
        reader.require(key, "a client certificate needs its private key");
    }
    let mut path = |key, marker| reader.pem_file(key, marker).map(|(path, _)| path);
    TlsConfig {
        ca_file: path(ca, "CERTIFICATE"),
        cert_file: path(cert, "CERTIFICATE"),
        key_file: path(key, "PRIVATE KEY"),
    }
}

fn kafka(reader: &mut Reader) -> KafkaConfig {
    let oauth_token = reader.secret("kafka.oauth_token", credential::token);
    let sasl_mechanism = match reader.choice("kafka.sasl_mechanism") {
        Some("PLAIN") => Some(SaslMechanism::Plain),
        Some("SCRAM-SHA-256") => Some(SaslMechanism::ScramSha256),
        Some("SCRAM-SHA-512") => Some(SaslMechanism::ScramSha512),
        Some(_) => Some(SaslMechanism::OauthBearer),
        None => oauth_token.as_ref().map(|_| SaslMechanism::OauthBearer),
    };
    let key = match reader.choice("kafka.key") {
        Some("conversation") => KafkaKey::Conversation,
        _ => KafkaKey::EventId,
    };
    let properties = reader.below(KAFKA_PROPERTIES).filter_map(|property| {
        let key = format!("{KAFKA_PROPERTIES}{property}");
        if let Some(why) = forbidden_property(property) {
            reader.refuse(&key, format!("cannot be set: {why}"));
        }
        Some((
            property.to_owned(),
            reader.secret(&key, credential::password)?,
        ))
    });
    KafkaConfig {
        key,
        sasl_mechanism,
        oauth_token,
        properties: properties.collect(),
    }
}

fn nats(reader: &mut Reader) -> NatsConfig {
    let ways = ["nats.token", "nats.nkey", "nats.credentials_file"];
    let ways: Vec<_> = ways.into_iter().filter(|key| reader.is_set(key)).collect();
    if let [first, second, ..] = ways[..] {
        reader.refuse(second, format!("cannot be used with {first}; keep one"));
    }
    let seed = |text: &str| match credential::token(text)? {
        seed if seed.starts_with("SU") => Ok(seed),
        _ => Err("must be a user's seed, which starts with SU".to_owned()),
    };
    let credentials = reader.pem_file("nats.credentials_file", "NATS USER JWT");
    NatsConfig {
        token: reader.secret("nats.token", credential::password),
        nkey: reader.secret("nats.nkey", seed),
        credentials_file: credentials.map(|(path, _)| path),
    }
}

fn rabbitmq(reader: &mut Reader, names: &Names) -> RabbitMqConfig {
    let own = [
        &names.outbound,
        &names.results,
        &names.dead_letters,
        &names.inbox,
        &names.state,
    ];
    let mut taken: HashSet<String> = own.into_iter().cloned().collect();
    let queues = reader
        .members("rabbitmq.queues.")
        .into_iter()
        .filter_map(|queue| {
            let (name_key, bindings_key) = (format!("{queue}.name"), format!("{queue}.bindings"));
            reader.require(&name_key, "each queue needs one");
            let name = reader.parse(&name_key, |text| match taken.insert(text.to_owned()) {
                true => name(Some(BrokerKind::RabbitMq), text, MAX_NAME),
                false => Err("is the name of another queue".to_owned()),
            });
            if reader.is_empty(&bindings_key) {
                reader.refuse(
                    &bindings_key,
                    "needs at least one pattern; # takes every event",
                );
            }
            let bindings = reader.list(&bindings_key, binding);
            Some(RabbitMqQueue {
                name: name?,
                bindings,
            })
        });
    RabbitMqConfig {
        queues: queues.collect(),
    }
}

/// A pattern that can match nothing would silently exclude the events that it was meant for.
fn binding(text: &str) -> Result<String, String> {
    let plain = |word: &str| {
        word.chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
    };
    let valid = |word: &str| matches!(word, "*" | "#") || (!word.is_empty() && plain(word));
    match text.len() <= 255 && text.split('.').all(valid) {
        true => Ok(text.to_lowercase()),
        false => Err("must be words, * or # between dots, such as message.*".to_owned()),
    }
}
