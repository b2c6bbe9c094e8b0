//! The rules for `relay.*` and the agents.

use std::collections::HashMap;

use secrecy::ExposeSecret;
use url::{Host, Url};

use super::reader::Reader;
use super::{AgentConfig, ApiVersion, RelayConfig, Transport, credential};

const MAX_AGENTS: usize = 10_000;
const MAX_AGENT_NAME: usize = 64;
const WEBHOOK_PATH: &str = "/webhooks/relay";

pub(super) fn relay(reader: &mut Reader) -> Option<RelayConfig> {
    let allow_http = reader.boolean("relay.allow_http").unwrap_or(true);
    let url = reader.parse("relay.url", |text| origin(text, allow_http));
    let ca = reader.pem_file("relay.ca_file", "CERTIFICATE");
    Some(RelayConfig {
        url: url?,
        ca: ca.map(|(_, pem)| pem.into_bytes()),
    })
}

fn origin(text: &str, allow_http: bool) -> Result<Url, String> {
    let url = Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or("must be a URL such as https://api.relayapp.im")?;
    let domain = url.domain().unwrap_or_default().trim_end_matches('.');
    let why = if !url.username().is_empty() || url.password().is_some() {
        "may not hold credentials; the token goes in relay.token"
    } else if url.path() != "/" || url.query().is_some() || url.fragment().is_some() {
        "must be an origin, with no path such as /v1 and no query"
    } else if domain == "workers.dev" || domain.ends_with(".workers.dev") {
        "may not be a workers.dev origin; use https://api.relayapp.im"
    } else if url.scheme() == "http" && !allow_http && !is_loopback(&url) {
        "would send the token unencrypted; use https, or set relay.allow_http on a trusted network"
    } else {
        return Ok(url);
    };
    Err(why.to_owned())
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// The keys that describe one agent.
struct AgentKeys {
    token: String,
    secret: String,
    transport: String,
}

fn agent_keys(reader: &Reader, member: Option<&str>) -> AgentKeys {
    let own_transport = member.map(|member| format!("{member}.transport"));
    AgentKeys {
        token: member.map_or("relay.token".into(), |member| format!("{member}.token")),
        secret: member.map_or("webhook.secret".into(), |member| {
            format!("{member}.webhook_secret")
        }),
        transport: own_transport
            .filter(|key| reader.is_set(key))
            .unwrap_or("relay.transport".into()),
    }
}

pub(super) fn agents(reader: &mut Reader) -> Option<Vec<AgentConfig>> {
    let shared = (reader.choice("relay.api"), reader.choice("relay.transport"));
    let members = reader.members("agents.");
    if members.is_empty() {
        reader.require("relay.token", "set RELAY_AGENT_TOKEN, or list [[agents]]");
        let keys = agent_keys(reader, None);
        return Some(vec![agent(reader, &keys, shared)?]);
    }
    if members.len() > MAX_AGENTS {
        reader.refuse(
            "agents",
            format!("has more than {MAX_AGENTS} entries; use several prefixes"),
        );
        return None;
    }
    for key in ["relay.token", "webhook.secret"] {
        if reader.is_set(key) {
            reader.refuse(
                key,
                "cannot be used with [[agents]], where each has its own",
            );
        }
    }
    let (mut names, mut tokens) = (HashMap::new(), HashMap::new());
    let agents = members.iter().filter_map(|member| {
        let (name_key, keys) = (format!("{member}.name"), agent_keys(reader, Some(member)));
        reader.require(&name_key, "each agent needs one");
        reader.require(&keys.token, "each agent needs a token or a token_file");
        let name = reader.parse(&name_key, |text| {
            match names.insert(text.to_owned(), member) {
                Some(other) => Err(format!("is also the name of {other}")),
                None => agent_name(text),
            }
        });
        let api = reader.choice(&format!("{member}.api")).or(shared.0);
        let transport = reader.choice(&format!("{member}.transport")).or(shared.1);
        let agent = agent(reader, &keys, (api, transport))?;
        if let Some(other) = tokens.insert(agent.token.current().expose_secret().to_owned(), member)
        {
            reader.refuse(&keys.token, format!("is also the token of {other}"));
        }
        let name = name?;
        Some(AgentConfig {
            webhook_path: format!("{WEBHOOK_PATH}/{name}"),
            name,
            ..agent
        })
    });
    let agents: Vec<_> = agents.collect();
    let tokens = agents.iter().map(|agent| agent.token.clone()).collect();
    reader
        .secret_files
        .iter_mut()
        .for_each(|file| file.keep_apart(&tokens));
    Some(agents)
}

fn agent_name(text: &str) -> Result<String, String> {
    let legal = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-');
    match text.len() <= MAX_AGENT_NAME && text.bytes().all(legal) {
        true => Ok(text.to_owned()),
        false => Err(format!(
            "must be at most {MAX_AGENT_NAME} of a-z, 0-9, _ and -"
        )),
    }
}

fn agent(
    reader: &mut Reader,
    keys: &AgentKeys,
    (api, transport): (Option<&str>, Option<&str>),
) -> Option<AgentConfig> {
    let token = reader.secret(&keys.token, credential::token);
    let webhook_secrets = reader.secret(&keys.secret, credential::webhook_secrets);
    let generations = [ApiVersion::Current, ApiVersion::Cursor, ApiVersion::After];
    let api = generations
        .into_iter()
        .find(|known| Some(known.name()) == api);
    let transports = [Transport::Websocket, Transport::Poll, Transport::Webhook];
    let transport = transports
        .into_iter()
        .find(|known| Some(known.name()) == transport);
    match (api, transport) {
        (Some(ApiVersion::Current), Some(Transport::Poll)) => {
            reader.refuse(
                &keys.transport,
                "the current API has no poll; use websocket or webhook",
            );
        }
        (Some(ApiVersion::Cursor | ApiVersion::After), Some(Transport::Websocket)) => {
            reader.refuse(
                &keys.transport,
                "only the current API has a socket; use poll or webhook",
            );
        }
        _ => {}
    }
    Some(AgentConfig {
        name: "default".to_owned(),
        token: token?,
        transport: transport.or(webhook_secrets.as_ref().map(|_| Transport::Webhook)),
        webhook_secrets,
        webhook_path: WEBHOOK_PATH.to_owned(),
        api,
    })
}

/// Apart from [`agents`], because `webhook register` runs before there is a secret.
pub(super) fn require_webhook_secrets(reader: &mut Reader) {
    let members = reader.members("agents.");
    let listed = members.iter().map(|member| Some(member.as_str()));
    for member in listed.chain(members.is_empty().then_some(None)) {
        let keys = agent_keys(reader, member);
        if reader.parse(&keys.transport, |text| {
            Ok(text.eq_ignore_ascii_case("webhook"))
        }) == Some(true)
        {
            let how = "the webhook transport needs the secret that `relay-bridge webhook register` prints";
            reader.require(&keys.secret, how);
        }
    }
}
