//! The flags that commands share. Each overrides one configuration key.

use std::path::PathBuf;

use tracing::Level;

use crate::config::{ConfigError, Flag, Settings};
use crate::telemetry::logging;

// The values are plain strings, because clap would stop at the first wrong one and quote it, and
// it may be a secret. `config` validates them with all other settings.
#[derive(Default, clap::Args)]
#[command(next_help_heading = "Configuration")]
pub struct ConfigFlags {
    /// A TOML file; variables and flags override it [env: RELAY_BRIDGE_CONFIG]
    #[arg(short, long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// kafka://HOST, nats://HOST, amqp://HOST, their TLS forms (kafkas, tls, amqps) or sqlite:PATH
    #[arg(short, long, value_name = "URL")]
    pub broker: Option<String>,
    /// What the destinations' names start with [default: relay]
    #[arg(long, value_name = "NAME")]
    pub prefix: Option<String>,
    /// A file with the Agent Token, in place of RELAY_AGENT_TOKEN
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<String>,
    /// Relay's origin [default: https://api.relayapp.im]
    #[arg(long, value_name = "URL")]
    pub relay_url: Option<String>,
    /// auto, current, cursor or after [default: auto]
    #[arg(long, value_name = "VERSION")]
    pub api: Option<String>,
    /// auto, websocket, poll or webhook [default: auto]
    #[arg(long, value_name = "NAME")]
    pub transport: Option<String>,
    /// Where webhooks arrive [default: 0.0.0.0:8080]
    #[arg(long, value_name = "ADDRESS")]
    pub webhook_listen: Option<String>,
    /// Where health, metrics and the status page are served [default: 127.0.0.1:9464]
    #[arg(long, value_name = "ADDRESS")]
    pub admin_listen: Option<String>,
    /// auto, text or json [default: auto]
    #[arg(long, value_name = "FORMAT")]
    pub log_format: Option<String>,
}

impl ConfigFlags {
    /// Reads every source of settings, and starts logging in the format that they name.
    pub fn load(&self) -> Result<Settings, ConfigError> {
        let flags = [
            ("--broker", "broker.url", &self.broker),
            ("--prefix", "broker.prefix", &self.prefix),
            ("--token-file", "relay.token_file", &self.token_file),
            ("--relay-url", "relay.url", &self.relay_url),
            ("--api", "relay.api", &self.api),
            ("--transport", "relay.transport", &self.transport),
            ("--webhook-listen", "webhook.listen", &self.webhook_listen),
            ("--admin-listen", "admin.listen", &self.admin_listen),
            ("--log-format", "log.format", &self.log_format),
        ];
        let flags = flags.into_iter();
        let flags =
            flags.filter_map(|(name, key, value)| Some(Flag::new(name, key, value.as_ref()?)));
        let flags: Vec<_> = flags.collect();
        // Read by hand, because clap refuses a variable that is set but empty.
        let from_env = std::env::var_os("RELAY_BRIDGE_CONFIG").filter(|path| !path.is_empty());
        let file = self.config.clone().or(from_env.map(PathBuf::from));
        let settings = Settings::read(file.as_deref(), std::env::vars_os(), &flags)?;
        logging::init(settings.log_format(), Level::INFO);
        Ok(settings)
    }
}
