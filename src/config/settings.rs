//! All sources merged, from which each command takes the part of the configuration that it needs.

use std::collections::HashSet;
use std::convert::Infallible;
use std::ffi::OsString;
use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use super::broker::{self, BrokerConfig};
use super::error::{ConfigError, Mistake};
use super::key_definitions::{AdminConfig, EventsConfig, LogConfig, OutboundConfig, WebhookConfig};
use super::keys::{self, KEYS, Key};
use super::layer::{DEFAULT_ORIGIN, Layer, TextValue};
use super::relay::{self, AgentConfig, RelayConfig, WebhookSecret};
use super::rotation::{self, SecretFile};
use super::table_reader::TableReader;
use super::{file, toml, variables};
use crate::telemetry::logging::LogFormat;

/// Everything that a running bridge needs.
#[derive(Clone, Debug)]
pub struct Config {
    pub relay: RelayConfig,
    /// With `relay.token`, one agent named `default`.
    pub agents: Vec<AgentConfig>,
    pub webhook: WebhookConfig,
    pub broker: BrokerConfig,
    pub events: EventsConfig,
    pub outbound: OutboundConfig,
    pub admin: AdminConfig,
    secret_files: Vec<SecretFile>,
}

/// A key that was set on the command line.
pub struct Flag {
    name: &'static str,
    key: &'static str,
    value: String,
}

impl Flag {
    pub fn new(name: &'static str, key: &'static str, value: &str) -> Self {
        Self { name, key, value: value.to_owned() }
    }
}

/// Flags over variables over a file over defaults. Only the part that is asked for is validated,
/// but an unknown key is a mistake for every part.
pub struct Settings(Layer);

/// A line of `config show`.
#[derive(Debug, Serialize)]
pub struct ShownSetting {
    pub key: String,
    pub value: Value,
    pub origin: String,
}

impl Settings {
    pub fn read(
        file: Option<&Path>,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
        flags: &[Flag],
    ) -> Result<Self, ConfigError> {
        let mut merged = Layer::default();
        if let Some(path) = file {
            let name = path.display().to_string();
            let text = file::read_text(path, file::CONFIG_LIMIT);
            let text = text.map_err(|why| Mistake::new("", Some(&name), &why))?;
            merged = toml::read(&name, &text)?;
        }
        merged.override_with(variables::read(variables));
        let mut from_flags = Layer::default();
        for flag in flags {
            from_flags.set(flag.key, TextValue::One(flag.value.clone()), flag.name);
        }
        merged.override_with(from_flags);
        Ok(Self(merged))
    }

    pub fn config(&self) -> Result<Config, ConfigError> {
        let mut reader = TableReader::new(&self.0);
        let mut webhook: WebhookConfig = reader.table("webhook");
        let secret = webhook.secret.take();
        let (relay, agents) = relay::read(&mut reader, secret, WebhookSecret::Required);
        let broker = broker::read(&mut reader);
        let (events, outbound) = (reader.table("events"), reader.table("outbound"));
        let admin: AdminConfig = reader.table("admin");
        reader.table::<LogConfig>("log");

        let listens = agents.iter().any(|agent| agent.webhook_secrets.is_some());
        if listens && webhook.listen == admin.listen && admin.listen.port() != 0 {
            let why = "is also webhook.listen; each needs its own port";
            reader.refuse("admin.listen", why);
        }
        Ok(Config {
            relay,
            agents,
            webhook,
            events,
            outbound,
            admin,
            secret_files: std::mem::take(&mut reader.secret_files),
            broker: reader.finish(broker)?,
        })
    }

    /// Needs no token.
    pub fn broker(&self) -> Result<BrokerConfig, ConfigError> {
        let mut reader = TableReader::new(&self.0);
        let broker = broker::read(&mut reader);
        reader.finish(broker)
    }

    /// Needs no broker, and no webhook secret: registering is how one gets it.
    pub fn relay(&self) -> Result<(RelayConfig, Vec<AgentConfig>), ConfigError> {
        let mut reader = TableReader::new(&self.0);
        let webhook: WebhookConfig = reader.part_of_table("webhook", |key| key == "webhook.secret");
        let relay = relay::read(&mut reader, webhook.secret, WebhookSecret::Optional);
        reader.finish(Some(relay))
    }

    /// For commands that must work while a webhook secret is yet to be made.
    pub fn without_webhook_secrets(mut self) -> Self {
        let is_secret = |key: &str| key == "webhook.secret" || key.ends_with(".webhook_secret");
        self.0.settings.retain(|key, _| !is_secret(key));
        self
    }

    pub fn admin(&self) -> Result<AdminConfig, ConfigError> {
        let mut reader = TableReader::new(&self.0);
        let admin = reader.table("admin");
        reader.finish(Some(admin))
    }

    /// A wrong value counts as `auto` here; [`Self::config`] reports it.
    pub fn log_format(&self) -> LogFormat {
        TableReader::new(&self.0).table::<LogConfig>("log").format
    }

    /// Every key that has a value, in the reference's order. Secrets are hidden, and so is
    /// whatever `mistakes` is about, which may be a secret in the wrong place.
    pub fn show(&self, mistakes: &[Mistake]) -> Vec<ShownSetting> {
        let wrong: HashSet<_> = mistakes.iter().map(|mistake| &mistake.key).collect();
        let set = self.0.settings.values().map(|setting| {
            let value = match setting.key.is_secret() && !setting.is_file_form {
                true => Some("<secret>".into()),
                false => setting.key.value_type.parse(&setting.items).ok(),
            };
            (setting.key, &setting.written_key, value, &*setting.origin)
        });
        let is_unset = |key: &&Key| !self.0.settings.contains_key(&key.pattern);
        let defaults = (KEYS.iter().filter(is_unset))
            .filter(|key| key.default.is_some())
            .map(|key| (key, &key.pattern, key.default.clone(), DEFAULT_ORIGIN));
        let mut lines: Vec<_> = set.chain(defaults).collect();
        // The keys of one agent or queue stay together.
        lines.sort_by_cached_key(|(key, name, ..)| {
            let list = key.pattern.split('#').next().unwrap_or_default();
            let position = |start: &str| KEYS.iter().position(|k| k.pattern.starts_with(start));
            let own_position = KEYS.iter().position(|other| other.pattern == key.pattern);
            (position(list), keys::index(name), own_position)
        });
        let shown = lines.into_iter().map(|(_, name, value, origin)| ShownSetting {
            key: name.clone(),
            value: value.filter(|_| !wrong.contains(name)).unwrap_or("<wrong>".into()),
            origin: origin.to_owned(),
        });
        shown.collect()
    }
}

impl BrokerConfig {
    /// The defaults for a broker URL and a prefix.
    pub fn from_url(url: &str, prefix: &str) -> Result<Self, String> {
        let flags = [
            Flag::new("--broker", "broker.url", url),
            Flag::new("--prefix", "broker.prefix", prefix),
        ];
        let broker = Settings::read(None, [], &flags).and_then(|settings| settings.broker());
        broker.map_err(|error| error.to_string())
    }
}

impl Config {
    /// The text over the defaults, whatever the environment holds.
    pub fn from_toml(text: &str) -> Result<Self, ConfigError> {
        Settings(toml::read("TOML", text)?).config()
    }
}

/// Keeps the secrets of `config`, and of its clones, equal to their files. Never resolves.
pub fn watch_secret_files(config: &Config) -> impl Future<Output = Infallible> + Send + use<> {
    rotation::watch(config.secret_files.clone())
}
