//! The rules for the bridge's own keys, and the whole put together.

use std::net::SocketAddr;
use std::time::Duration;

use http::Method;
use wildmatch::WildMatch;

use super::reader::Reader;
use super::{
    AdminConfig, AllowedRoute, Config, EventsConfig, LogFormat, OutboundConfig, WebhookConfig,
    read_broker, read_relay,
};

pub(super) fn config(reader: &mut Reader) -> Option<Config> {
    let relay = read_relay::relay(reader);
    let agents = read_relay::agents(reader);
    read_relay::require_webhook_secrets(reader);
    let webhook = reader.parse("webhook.listen", address);
    let retry_window = reader.parse("webhook.retry_window", retry_window);
    let broker = read_broker::broker(reader);
    let exclude = reader.list("events.exclude", event_pattern);
    let window = reader.integer("outbound.window");
    let allow = reader.list("outbound.allow", route);
    let pace = reader.boolean("outbound.pace");
    let admin = admin(reader);
    log_format(reader);

    let (agents, webhook, admin) = (agents?, webhook?, admin?);
    let listens = agents.iter().any(|agent| agent.webhook_secrets.is_some());
    if listens && webhook == admin.listen && webhook.port() != 0 {
        reader.refuse(
            "admin.listen",
            "is also webhook.listen; each needs its own port",
        );
    }
    Some(Config {
        relay: relay?,
        agents,
        webhook: WebhookConfig {
            listen: webhook,
            retry_window: retry_window?,
        },
        broker: broker?,
        events: EventsConfig { exclude },
        outbound: OutboundConfig {
            window: window?,
            allow,
            pace: pace?,
        },
        admin,
        secret_files: std::mem::take(&mut reader.secret_files),
    })
}

pub(super) fn admin(reader: &mut Reader) -> Option<AdminConfig> {
    Some(AdminConfig {
        listen: reader.parse("admin.listen", address)?,
    })
}

pub(super) fn log_format(reader: &mut Reader) -> LogFormat {
    match reader.choice("log.format") {
        Some("text") => LogFormat::Text,
        Some("json") => LogFormat::Json,
        _ => LogFormat::Auto,
    }
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let address = match text.to_lowercase().split_once(':') {
        Some(("", port)) => format!("0.0.0.0:{port}").parse(),
        Some(("localhost", port)) => format!("127.0.0.1:{port}").parse(),
        _ => text.parse(),
    };
    address.map_err(|_| "must be an IP address and a port, such as 127.0.0.1:8080".to_owned())
}

fn retry_window(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(12 * 3600);
    let window = humantime::parse_duration(&text.to_lowercase()).ok();
    (window.filter(|window| allowed.contains(window)))
        .ok_or_else(|| "must be a time from 1s to 12h, such as 30m".to_owned())
}

fn event_pattern(text: &str) -> Result<WildMatch, String> {
    let legal = |c: char| c.is_ascii_alphanumeric() || "._-*".contains(c);
    match (1..=255).contains(&text.len()) && text.chars().all(legal) {
        true => Ok(WildMatch::new(&text.to_lowercase())),
        false => Err("must be an event type, with * for any text".to_owned()),
    }
}

fn route(text: &str) -> Result<AllowedRoute, String> {
    const FORM: &str = "must be a method and a path, such as GET /v1/chats/*/messages";
    let (method, path) = text.split_once(char::is_whitespace).ok_or(FORM)?;
    let methods = [
        Method::GET,
        Method::POST,
        Method::PUT,
        Method::PATCH,
        Method::DELETE,
    ];
    let method = methods
        .into_iter()
        .find(|known| known.as_str().eq_ignore_ascii_case(method));
    let path = path
        .trim_start()
        .strip_prefix('/')
        .ok_or(FORM)?
        .trim_end_matches('/');
    let segments: Vec<_> = path.split('/').map(str::to_owned).collect();

    let plain = |segment: &str| {
        segment
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
    };
    if !segments
        .iter()
        .all(|segment| segment == "*" || (!segment.is_empty() && plain(segment)))
    {
        return Err(FORM.to_owned());
    }
    // A bot that reached these could take or acknowledge the bridge's events.
    let reserved = segments
        .iter()
        .map(|segment| segment.to_lowercase())
        .any(|segment| {
            ["events", "websocket", "webhook"]
                .iter()
                .any(|word| segment.starts_with(word))
        });
    if reserved || segments.iter().take(2).any(|segment| segment == "*") {
        return Err(
            "would open event, socket or webhook routes, which only the bridge may use".into(),
        );
    }
    Ok(AllowedRoute {
        method: method.ok_or(FORM)?,
        segments,
    })
}
