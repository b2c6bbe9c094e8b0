//! Broker URLs. They are not quite URLs: hosts come in lists, and passwords come unescaped.

use percent_encoding::percent_decode_str;
use serde::Deserialize;
use url::Host;

use super::rotation::RawSecret;
use super::secret::Secret;
use super::values::is_word;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BrokerKind {
    Kafka,
    Nats,
    RabbitMq,
    Sqlite,
}

impl BrokerKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kafka => "kafka",
            Self::Nats => "nats",
            Self::RabbitMq => "rabbitmq",
            Self::Sqlite => "sqlite",
        }
    }
}

/// `broker.url`. If it is in a file, its password may change while the bridge runs.
#[derive(Deserialize)]
#[serde(try_from = "RawSecret")]
pub(super) struct RotatingUrl {
    pub url: BrokerUrl,
    pub password: Option<Secret>,
}

impl TryFrom<RawSecret> for RotatingUrl {
    type Error = String;

    fn try_from(raw: RawSecret) -> Result<Self, String> {
        let url = BrokerUrl::parse(&raw.text)?;
        let first = url.clone();
        let parse_password = move |text: &str| {
            let mut new = BrokerUrl::parse(text)?;
            let password = std::mem::replace(&mut new.password, first.password.clone());
            let password = password.filter(|_| new == first);
            password.ok_or("more than the password has changed, which needs a restart".into())
        };
        let password = url.password.is_some().then(|| raw.into_secret(parse_password));
        let password = password.transpose()?;
        Ok(Self { url, password })
    }
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct BrokerUrl {
    pub kind: BrokerKind,
    pub tls: bool,
    pub servers: Vec<String>,
    pub path: String,
    pub username: Option<String>,
    pub password: Option<String>,
}

const SCHEMES: &str =
    "must start with kafka://, kafkas://, nats://, tls://, amqp://, amqps:// or sqlite:";

impl BrokerUrl {
    fn parse(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.trim().split_once(':').ok_or(SCHEMES)?;
        let (kind, tls, port) = match scheme.to_lowercase().as_str() {
            "kafka" => (BrokerKind::Kafka, false, 9092),
            "kafkas" | "kafka+ssl" => (BrokerKind::Kafka, true, 9093),
            "nats" => (BrokerKind::Nats, false, 4222),
            "tls" | "nats+tls" => (BrokerKind::Nats, true, 4222),
            "amqp" => (BrokerKind::RabbitMq, false, 5672),
            "amqps" => (BrokerKind::RabbitMq, true, 5671),
            "sqlite" => return Self::sqlite(rest),
            _ => return Err(SCHEMES.to_owned()),
        };
        let rest = rest.strip_prefix("//").ok_or(SCHEMES)?;
        // NATS's own tools repeat the whole URL for each server.
        let again = format!(",{scheme}://");
        let rest = rest.replace(&format!(", {scheme}://"), &again);
        let mut urls = rest.split(&again).map(|part| Self::network(kind, tls, port, part));
        let mut url = urls.next().ok_or(SCHEMES)??;
        for other in urls {
            let other = other?;
            let same_user = (&other.username, &other.password) == (&url.username, &url.password);
            if other.path != url.path || (other.username.is_some() && !same_user) {
                return Err("its servers must share one user, password and path".to_owned());
            }
            url.servers.extend(other.servers);
        }
        Ok(url)
    }

    fn sqlite(rest: &str) -> Result<Self, String> {
        let path = decode(rest.strip_prefix("//").unwrap_or(rest))?;
        if path.is_empty() || path == ":memory:" {
            return Err("needs a file, as in sqlite:relay.db".to_owned());
        }
        Ok(Self {
            kind: BrokerKind::Sqlite,
            tls: false,
            servers: Vec::new(),
            path,
            username: None,
            password: None,
        })
    }

    fn network(kind: BrokerKind, tls: bool, port: u16, text: &str) -> Result<Self, String> {
        // The last `@` ends the credentials, so a password may hold `@`, `#`, `/` and `?`.
        let (credentials, location) = text.rsplit_once('@').unwrap_or(("", text));
        let (username, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        if location.contains(['?', '#']) {
            return Err("takes no query or fragment; options have keys of their own".to_owned());
        }
        if text.contains("://") {
            return Err(
                "its servers must share one scheme; in a password, write :// as :%2F%2F".to_owned()
            );
        }
        let (hosts, path) = location.split_once('/').unwrap_or((location, ""));
        let path = match (kind, path) {
            (_, "") => "/".to_owned(),
            (BrokerKind::RabbitMq, virtual_host) => decode(virtual_host)?,
            _ => return Err("takes no path; destinations are named by broker.prefix".to_owned()),
        };
        let servers = hosts.split(',').zip(1..).map(|(text, number)| {
            server(text.trim(), port)
                .ok_or_else(|| format!("server {number} is not HOST or HOST:PORT"))
        });
        let optional = |text: &str| (!text.is_empty()).then(|| decode(text)).transpose();
        Ok(Self {
            kind,
            tls,
            servers: servers.collect::<Result<_, _>>()?,
            path,
            username: optional(username)?,
            password: optional(password)?,
        })
    }
}

fn server(text: &str, default_port: u16) -> Option<String> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, port.parse().ok()?),
        _ => (text, default_port),
    };
    let host = Host::parse(host).ok().filter(|host| match host {
        Host::Domain(name) => is_word(name, "._-"),
        Host::Ipv4(_) | Host::Ipv6(_) => true,
    })?;
    (port != 0).then(|| format!("{host}:{port}"))
}

fn decode(text: &str) -> Result<String, String> {
    match percent_decode_str(text).decode_utf8() {
        Ok(text) if !text.contains(char::is_control) => Ok(text.into_owned()),
        _ => {
            Err("holds a control character or a % escape that is not text; write % as %25"
                .to_owned())
        }
    }
}
