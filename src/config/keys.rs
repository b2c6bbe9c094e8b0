//! Every key there is. The loader, the JSON Schema and the reference page all read this table.

/// What a key holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Text,
    Integer {
        min: usize,
        max: usize,
    },
    Boolean,
    Choice(&'static [&'static str]),
    List,
    /// Never printed, and has a `_file` form.
    Secret,
    /// A secret that may also be written as a list.
    Secrets,
}

impl Kind {
    pub fn is_secret(self) -> bool {
        matches!(self, Self::Secret | Self::Secrets)
    }

    /// A valid value as JSON of this kind.
    pub fn to_json(self, items: &[impl AsRef<str>]) -> serde_json::Value {
        let items = items.iter().map(|item| item.as_ref().trim());
        let text: String = items.clone().collect();
        match self {
            Self::List => items.collect(),
            Self::Boolean => parse_boolean(&text).into(),
            Self::Integer { .. } => parse_integer(&text).into(),
            Self::Choice(choices) => parse_choice(choices, &text).into(),
            Self::Text | Self::Secret | Self::Secrets => text.into(),
        }
    }

    pub fn takes_list(self) -> bool {
        matches!(self, Self::List | Self::Secrets)
    }
}

pub(super) fn parse_boolean(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

pub(super) fn parse_integer(text: &str) -> Option<usize> {
    text.replace('_', "").parse().ok()
}

pub(super) fn parse_choice(choices: &[&'static str], text: &str) -> Option<&'static str> {
    let plain = |text: &str| text.to_lowercase().replace('-', "_");
    choices
        .iter()
        .copied()
        .find(|choice| plain(choice) == plain(text))
}

#[derive(Debug)]
pub(super) struct Key {
    /// `#` stands for an index, and a final `*` for any name.
    pub name: &'static str,
    pub kind: Kind,
    pub default: &'static [&'static str],
    pub short_variable: Option<&'static str>,
    pub help: &'static str,
}

const fn key(name: &'static str, kind: Kind, help: &'static str) -> Key {
    Key {
        name,
        kind,
        default: &[],
        short_variable: None,
        help,
    }
}

impl Key {
    const fn or(self, default: &'static [&'static str]) -> Self {
        Self { default, ..self }
    }

    const fn short(self, variable: &'static str) -> Self {
        Self {
            short_variable: Some(variable),
            ..self
        }
    }
}

const APIS: Kind = Kind::Choice(&["auto", "current", "cursor", "after"]);
const TRANSPORTS: Kind = Kind::Choice(&["auto", "websocket", "poll", "webhook"]);
const MECHANISMS: Kind = Kind::Choice(&["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"]);
const READING_ROUTES: &[&str] = &[
    "GET /v1/chats",
    "GET /v1/chats/*",
    "GET /v1/chats/*/messages",
    "GET /v1/conversations",
    "GET /v1/conversations/*",
    "GET /v1/conversations/*/messages",
    "GET /v1/messages/*",
    "GET /v1/attachments/*",
    "POST /v1/attachments",
];

#[rustfmt::skip]
pub(super) const KEYS: &[Key] = &[
    key("relay.token", Kind::Secret, "The Agent Token.").short("RELAY_AGENT_TOKEN"),
    key("relay.url", Kind::Text, "Relay's origin.").or(&["https://api.relayapp.im"]).short("RELAY_API_URL"),
    key("relay.allow_http", Kind::Boolean, "Allow plain HTTP to a host that is not loopback.").or(&["false"]),
    key("relay.ca_file", Kind::Text, "PEM certificates to trust for Relay, besides the system's."),
    key("relay.api", APIS, "The generation of Relay's API; `auto` detects it.").or(&["auto"]),
    key("relay.transport", TRANSPORTS, "How events arrive. `auto` is `webhook` if there is a webhook secret, else the generation's own.").or(&["auto"]),
    key("webhook.secret", Kind::Secrets, "One or more `whsec_` signing secrets. Setting it opens the listener.").short("RELAY_WEBHOOK_SECRET"),
    key("webhook.listen", Kind::Text, "Where webhooks arrive, at `/webhooks/relay`.").or(&["0.0.0.0:8080"]),
    key("webhook.retry_window", Kind::Text, "How long Relay retries a webhook. A message that has not come by then is backfilled.").or(&["30m"]),
    key("broker.url", Kind::Secret, "The broker: `kafka://`, `nats://`, `amqp://`, their TLS forms, or `sqlite:PATH`."),
    key("broker.prefix", Kind::Text, "What the destinations' names start with. One leader runs per prefix.").or(&["relay"]),
    key("broker.create", Kind::Boolean, "Create missing destinations; `false` only checks them.").or(&["true"]),
    key("broker.username", Kind::Text, "The user, if the URL names none."),
    key("broker.password", Kind::Secret, "The password, if the URL holds none."),
    key("broker.tls.ca_file", Kind::Text, "PEM certificates to trust for the broker."),
    key("broker.tls.cert_file", Kind::Text, "The client certificate (PEM), for mutual TLS."),
    key("broker.tls.key_file", Kind::Text, "The client certificate's private key (PEM)."),
    key("broker.names.events", Kind::Text, "Replaces `<prefix>.events`."),
    key("broker.names.outbound", Kind::Text, "Replaces `<prefix>.outbound`."),
    key("broker.names.results", Kind::Text, "Replaces `<prefix>.results`."),
    key("broker.names.dead_letters", Kind::Text, "Replaces `<prefix>.dead-letters`."),
    key("broker.names.inbox", Kind::Text, "Replaces `<prefix>.inbox`."),
    key("broker.names.state", Kind::Text, "Replaces `<prefix>.state`."),
    key("kafka.key", Kind::Choice(&["event_id", "conversation"]), "An event's record key. The partition is the conversation's either way.").or(&["event_id"]),
    key("kafka.sasl_mechanism", MECHANISMS, "Unset, a username means `PLAIN` and a token `OAUTHBEARER`."),
    key("kafka.oauth_token", Kind::Secret, "The bearer token for `OAUTHBEARER`."),
    key("kafka.properties.*", Kind::Secret, "Passed to librdkafka. One that would break a guarantee is refused."),
    key("nats.token", Kind::Secret, "A NATS authentication token."),
    key("nats.nkey", Kind::Secret, "An NKey seed."),
    key("nats.credentials_file", Kind::Text, "A `.creds` file with a JWT and its seed."),
    key("rabbitmq.queues.#.name", Kind::Text, "A queue for events. Listing any replaces the default one."),
    key("rabbitmq.queues.#.bindings", Kind::List, "Its topic patterns, such as `message.*`. Types that no queue binds count as excluded."),
    key("events.exclude", Kind::List, "Event types to acknowledge without publishing, such as `chat.typing_indicator.*`."),
    key("outbound.window", Kind::Integer { min: 1, max: 1_000_000 }, "How many commands may wait in the bridge at once.").or(&["10000"]),
    key("outbound.allow", Kind::List, "The routes that a `request` command may call; `*` is one path segment.").or(READING_ROUTES),
    key("outbound.pace", Kind::Boolean, "Stay under Relay's rate limits.").or(&["true"]),
    key("admin.listen", Kind::Text, "Where health, metrics and the status page are served.").or(&["127.0.0.1:9464"]),
    key("agents.#.name", Kind::Text, "The agent's name in commands, headers, metrics and its webhook path: `a-z`, `0-9`, `_` and `-`."),
    key("agents.#.token", Kind::Secret, "Its Agent Token."),
    key("agents.#.webhook_secret", Kind::Secrets, "Its signing secrets, for `/webhooks/relay/<name>`."),
    key("agents.#.api", APIS, "Replaces `relay.api` for this agent."),
    key("agents.#.transport", TRANSPORTS, "Replaces `relay.transport` for this agent."),
    key("log.format", Kind::Choice(&["auto", "text", "json"]), "`auto` is text on a terminal, else JSON.").or(&["auto"]),
];

pub(super) const KAFKA_PROPERTIES: &str = "kafka.properties.";

/// The name with its indexes as `#`, as the table has it.
fn pattern(name: &str) -> String {
    if name.starts_with(KAFKA_PROPERTIES) {
        return format!("{KAFKA_PROPERTIES}*");
    }
    let is_index = |part: &str| part.parse::<usize>().is_ok_and(|n| n.to_string() == part);
    let parts = name.split('.').map(|part| match part {
        "#" => "?",
        index if is_index(index) => "#",
        other => other,
    });
    parts.collect::<Vec<_>>().join(".")
}

pub(super) fn find(name: &str) -> Option<&'static Key> {
    let pattern = pattern(name);
    KEYS.iter().find(|key| key.name == pattern)
}

/// Whether keys lie below this name.
pub(super) fn is_table(name: &str) -> bool {
    let start = format!("{}.", pattern(name));
    KEYS.iter().any(|key| key.name.starts_with(&start))
}

/// The key that was most likely meant: a misspelling, or the right name in the wrong table.
pub(super) fn nearest(name: &str) -> String {
    let index = name.split('.').find(|part| part.parse::<usize>().is_ok());
    let name: String = name.to_lowercase().chars().take(100).collect();
    let last = |name: &str| name.rsplit('.').next().unwrap_or_default().to_owned();
    let likeness = |candidate: &String| {
        strsim::normalized_damerau_levenshtein(&name, candidate)
            + strsim::jaro_winkler(&last(&name), &last(candidate)) / 2.0
    };
    let candidates = KEYS.iter().flat_map(|key| {
        let plain = key.name.replace('#', index.unwrap_or("0"));
        let file = key.kind.is_secret().then(|| format!("{plain}_file"));
        [Some(plain), file].into_iter().flatten()
    });
    let (start, end) = (format!("{name}."), format!(".{name}"));
    let completed = candidates
        .clone()
        .find(|key| key.starts_with(&start) || key.ends_with(&end));
    let best = candidates.max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    completed.or(best).unwrap_or_default()
}

pub(super) const VARIABLE_PREFIX: &str = "RELAY_BRIDGE_";

pub(super) fn variable(name: &str) -> String {
    format!(
        "{VARIABLE_PREFIX}{}",
        name.to_uppercase().replace('.', "__")
    )
}

/// Sorts names as the table does, with the keys of one agent or queue together.
pub(super) fn order(name: &str) -> impl Ord + Copy + use<> {
    let pattern = pattern(name);
    let group = pattern.split('#').next().unwrap_or_default();
    (
        KEYS.iter().position(|key| key.name.starts_with(group)),
        name.split('.').find_map(|part| part.parse::<usize>().ok()),
        KEYS.iter().position(|key| key.name == pattern),
    )
}
