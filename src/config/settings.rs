//! All sources merged, from which each command takes the part that it needs.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use figment::Figment;
use figment::providers::Serialized;
use serde::Serialize;

use super::keys::{self, Kind};
use super::layer::{Layer, Setting};
use super::reader::Reader;
use super::{
    AdminConfig, AgentConfig, BrokerConfig, Config, ConfigError, LogFormat, Mistake, RelayConfig,
    file, read_broker, read_relay, read_service,
};

/// A key that was set on the command line.
pub struct Flag {
    pub name: &'static str,
    pub key: &'static str,
    pub value: String,
}

impl Flag {
    pub fn new(name: &'static str, key: &'static str, value: &str) -> Self {
        Self {
            name,
            key,
            value: value.to_owned(),
        }
    }
}

/// Flags over variables over a file over defaults. Only the part that is asked for is validated,
/// but an unknown key is a mistake for every part.
pub struct Settings {
    pub(super) values: BTreeMap<String, Setting>,
    pub(super) mistakes: Vec<Mistake>,
}

/// A line of `config show`.
#[derive(Debug, Serialize)]
pub struct Shown {
    pub key: String,
    pub value: serde_json::Value,
    pub origin: String,
}

impl Settings {
    pub fn read(
        file: Option<&Path>,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
        flags: &[Flag],
    ) -> Result<Self, ConfigError> {
        let variables: Vec<_> = variables.into_iter().collect();
        let from_file = file.map(|path| {
            let name = path.display().to_string();
            let text = file::read_text(path, file::CONFIG_LIMIT).map_err(|message| Mistake {
                key: String::new(),
                origin: Some(name.clone()),
                message,
            })?;
            Layer::toml(&name, &text)
        });
        let from_file = from_file
            .transpose()
            .map_err(|mistake| ConfigError(vec![mistake]))?;
        Self::merge([
            from_file.unwrap_or_default(),
            Layer::short_variables(&variables),
            Layer::long_variables(&variables),
            Layer::flags(flags),
        ])
    }

    /// The text over the defaults, whatever the environment holds.
    pub fn from_toml(text: &str) -> Result<Self, ConfigError> {
        Self::merge([Layer::toml("TOML", text).map_err(|mistake| ConfigError(vec![mistake]))?])
    }

    fn merge(layers: impl IntoIterator<Item = Layer>) -> Result<Self, ConfigError> {
        let mut figment = Figment::from(Serialized::defaults(Layer::defaults().settings));
        let mut mistakes = Vec::new();
        for layer in layers {
            figment = figment.merge(Serialized::defaults(layer.settings));
            mistakes.extend(layer.mistakes);
        }
        let values = figment.extract().map_err(|error| {
            ConfigError(vec![Mistake {
                key: error.path.join("."),
                origin: None,
                message: "cannot be merged with the other sources".to_owned(),
            }])
        })?;
        Ok(Self { values, mistakes })
    }

    pub fn config(&self) -> Result<Config, ConfigError> {
        Reader::run(self, read_service::config)
    }

    /// Needs no token.
    pub fn broker(&self) -> Result<BrokerConfig, ConfigError> {
        Reader::run(self, read_broker::broker)
    }

    /// Needs no broker, and no webhook secret: registering is how one gets it.
    pub fn relay(&self) -> Result<(RelayConfig, Vec<AgentConfig>), ConfigError> {
        Reader::run(self, |reader| {
            read_relay::relay(reader).zip(read_relay::agents(reader))
        })
    }

    /// For commands that must work while a webhook secret is yet to be made.
    pub fn without_webhook_secrets(mut self) -> Self {
        (self.values).retain(|key, _| key != "webhook.secret" && !key.ends_with(".webhook_secret"));
        self
    }

    pub fn admin(&self) -> Result<AdminConfig, ConfigError> {
        Reader::run(self, read_service::admin)
    }

    /// A wrong value counts as `auto` here; [`Self::config`] reports it.
    pub fn log_format(&self) -> LogFormat {
        read_service::log_format(&mut Reader::new(self))
    }

    /// Every key that has a value, in the reference's order. Secrets are hidden, and so is
    /// whatever `mistakes` is about, which may be a secret in the wrong place.
    pub fn show(&self, mistakes: &[Mistake]) -> Vec<Shown> {
        let wrong: std::collections::HashSet<_> = mistakes.iter().map(|m| &m.key).collect();
        let mut shown: Vec<_> = self
            .values
            .iter()
            .map(|(name, setting)| {
                let key = setting.written_key(name);
                let kind = keys::find(name).map_or(Kind::Secret, |key| key.kind);
                let value = if wrong.contains(&key) {
                    "<wrong>".into()
                } else if kind.is_secret() && !setting.names_file {
                    "<secret>".into()
                } else {
                    kind.to_json(&setting.items)
                };
                let origin = setting.origin.clone();
                (keys::order(name), Shown { key, value, origin })
            })
            .collect();
        shown.sort_by_key(|(order, _)| *order);
        shown.into_iter().map(|(_, line)| line).collect()
    }
}

impl Setting {
    pub fn written_key(&self, name: &str) -> String {
        format!("{name}{}", if self.names_file { "_file" } else { "" })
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
        Settings::from_toml(text)?.config()
    }
}
