//! How to reach Relay and as which agents, from `relay.*`, `webhook.secret` and `[[agents]]`.

use std::collections::HashMap;

use secrecy::ExposeSecret;
use url::{Host, Url};

use super::key_definitions::{AgentTable, RelayTable};
use super::secret::Secret;
use super::table_reader::TableReader;
use crate::model::api::{ApiVersion, Transport};

const MAX_AGENTS: usize = 10_000;
const WEBHOOK_PATH: &str = "/webhooks/relay";

#[derive(Clone, Debug)]
pub struct RelayConfig {
    /// An origin: no path, query or credentials.
    pub url: Url,
    /// PEM certificates to trust besides the system's.
    pub ca: Option<Vec<u8>>,
}

#[derive(Clone, Debug)]
pub struct AgentConfig {
    pub name: String,
    pub token: Secret,
    /// One or more `whsec_` secrets, separated by white space.
    pub webhook_secrets: Option<Secret>,
    /// Where this agent's webhooks arrive, such as `/webhooks/relay`.
    pub webhook_path: String,
    /// `None`: detect it.
    pub api: Option<ApiVersion>,
    /// `None`: the API version's default. With a webhook secret, `auto` is already `Some(Webhook)`.
    pub transport: Option<Transport>,
}

/// Whether the webhook transport needs its secret. `webhook register` runs before there is one.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WebhookSecret {
    Required,
    Optional,
}

pub(super) fn read(
    reader: &mut TableReader,
    webhook_secret: Option<Secret>,
    need: WebhookSecret,
) -> (RelayConfig, Vec<AgentConfig>) {
    let relay: RelayTable = reader.table("relay");
    if relay.url.scheme() == "http" && !relay.allow_http && !is_loopback(&relay.url) {
        let fix = "use https, or set relay.allow_http on a trusted network";
        reader.refuse("relay.url", &format!("would send the token unencrypted; {fix}"));
    }
    let ca = reader.pem_file("relay.ca_file", relay.ca_file.as_deref(), "CERTIFICATE");
    let entries = reader.tables_in("agents");
    let agents = if entries.is_empty() {
        reader.require("relay.token", "set RELAY_AGENT_TOKEN, or list [[agents]]");
        let table = AgentTable {
            name: Some("default".to_owned()),
            token: relay.token.clone(),
            webhook_secret,
            ..AgentTable::default()
        };
        Vec::from_iter(agent(reader, &relay, None, table, need))
    } else if entries.len() > MAX_AGENTS {
        let why = format!("has more than {MAX_AGENTS} entries; use several prefixes");
        reader.refuse("agents", &why);
        Vec::new()
    } else {
        listed_agents(reader, &relay, &entries, need)
    };
    let (url, ca) = (relay.url, ca.map(String::into_bytes));
    (RelayConfig { url, ca }, agents)
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

fn listed_agents(
    reader: &mut TableReader,
    relay: &RelayTable,
    entries: &[String],
    need: WebhookSecret,
) -> Vec<AgentConfig> {
    for key in ["relay.token", "webhook.secret"] {
        if reader.is_set(key) {
            reader.refuse(key, "cannot be used with [[agents]], where each has its own");
        }
    }
    let (mut agents, mut first_use) = (Vec::new(), HashMap::new());
    for entry in entries {
        reader.require(&format!("{entry}.name"), "each agent needs one");
        reader.require(&format!("{entry}.token"), "each agent needs a token or a token_file");
        let table: AgentTable = reader.table(entry);
        let token = table.token.as_ref().map(|token| token.current().expose_secret().to_owned());
        for (field, value) in [("name", table.name.clone()), ("token", token)] {
            if let Some(other) = value.and_then(|value| first_use.insert((field, value), entry)) {
                let why = format!("is also the {field} of {other}");
                reader.refuse(&format!("{entry}.{field}"), &why);
            }
        }
        agents.extend(agent(reader, relay, Some(entry), table, need));
    }
    let tokens = agents.iter().map(|agent| agent.token.clone()).collect();
    for file in &mut reader.secret_files {
        file.keep_token_unique(&tokens);
    }
    agents
}

/// `entry` is the agent's table, such as `agents.0`, or `None` for the agent of `relay.token`.
fn agent(
    reader: &mut TableReader,
    relay: &RelayTable,
    entry: Option<&str>,
    table: AgentTable,
    need: WebhookSecret,
) -> Option<AgentConfig> {
    let api = table.api.unwrap_or(relay.api).chosen();
    let transport = table.transport.unwrap_or(relay.transport).chosen();
    let own_transport = entry.filter(|_| table.transport.is_some());
    let transport_key = format!("{}.transport", own_transport.unwrap_or("relay"));
    match (api, transport) {
        (Some(ApiVersion::Current), Some(Transport::Poll)) => {
            let why = "the current API has no poll; use websocket or webhook";
            reader.refuse(&transport_key, why);
        }
        (Some(ApiVersion::Cursor | ApiVersion::After), Some(Transport::Websocket)) => {
            let why = "only the current API has a socket; use poll or webhook";
            reader.refuse(&transport_key, why);
        }
        (_, Some(Transport::Webhook)) if need == WebhookSecret::Required => reader.require(
            &entry.map_or("webhook.secret".into(), |e| format!("{e}.webhook_secret")),
            "the webhook transport needs the secret that `relay-bridge webhook register` prints",
        ),
        _ => {}
    }
    let name = table.name?;
    Some(AgentConfig {
        webhook_path: entry.map_or(WEBHOOK_PATH.into(), |_| format!("{WEBHOOK_PATH}/{name}")),
        name,
        token: table.token?,
        api,
        transport: transport.or(table.webhook_secret.as_ref().map(|_| Transport::Webhook)),
        webhook_secrets: table.webhook_secret,
    })
}
