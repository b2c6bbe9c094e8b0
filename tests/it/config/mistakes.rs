//! What a wrong configuration is told.

use super::{BROKER, TOKEN, load};

#[test]
fn every_mistake_is_reported_at_once_with_its_origin() {
    let toml = "[relay]\napi = 'newest'\n\n[outbound]\nwindw = 5\nwindow = 0";
    let variables = [("RELAY_BRIDGE_ADMIN__LISTEN", "9464"), ("RELAY_BRIDGE_BROKER__PREFX", "x")];
    let error = load(toml, &variables).unwrap_err();
    let places = error.0.iter().map(|mistake| {
        let origin = mistake.origin.as_deref().unwrap_or_default();
        (&*mistake.key, origin.rsplit('/').next().unwrap())
    });
    assert_eq!(
        places.collect::<Vec<_>>(),
        [
            ("outbound.windw", "bridge.toml:5"),
            ("broker.prefx", "RELAY_BRIDGE_BROKER__PREFX"),
            ("relay.api", "bridge.toml:2"),
            ("relay.token", ""),
            ("broker.url", ""),
            ("outbound.window", "bridge.toml:6"),
            ("admin.listen", "RELAY_BRIDGE_ADMIN__LISTEN"),
        ]
    );
    assert!(error.0[1].message.ends_with("RELAY_BRIDGE_BROKER__PREFIX?"));
}

#[test]
fn an_unknown_key_names_the_nearest() {
    for (written, meant) in [
        ("relay.tokn", "relay.token"),
        ("token", "relay.token"),
        ("broker", "broker.url"),
        ("Broker.URL", "broker.url"),
        ("relay.token-file", "relay.token_file"),
        ("webhook.secrets", "webhook.secret"),
        ("broker.sasl_mechanism", "kafka.sasl_mechanism"),
        ("broker.ca_file", "broker.tls.ca_file"),
        ("agents.3.webhook.secret", "agents.3.webhook_secret"),
        ("agents.token", "agents.0.token"),
        ("broker.user", "broker.username"),
        ("relay.allowHttp", "relay.allow_http"),
        ("events.exclud", "events.exclude"),
    ] {
        let error = load(&format!("{written} = 'x'"), &[TOKEN, BROKER]).unwrap_err();
        assert_eq!(error.0[0].message, format!("unknown key; did you mean {meant}?"));
    }
}

fn assert_no_suggestion(key: &str) {
    let error = load(&format!("{key} = 'x'"), &[TOKEN, BROKER]).unwrap_err();
    let expected = "unknown key; `relay-bridge config schema` lists every key";
    assert_eq!(error.0[0].message, expected, "{key}");
}

#[test]
fn events_include_is_not_taken_for_its_opposite() {
    assert_no_suggestion("events.include");
}

#[test]
fn an_unknown_key_that_is_close_to_none_gets_no_suggestion() {
    for key in ["events.partitions", "log.level", "kafka.url", "relay.key"] {
        assert_no_suggestion(key);
    }
}

#[test]
fn each_wrong_entry_of_a_list_and_each_wrong_key_of_a_table_is_reported() {
    let toml = "outbound = { allow = ['a', 'GET /v1/chats', 'b'], pace = 'x', window = -1 }";
    let error = load(toml, &[TOKEN, BROKER]).unwrap_err();
    let starts = ["entry 1 ", "entry 3 ", "must be true", "must be a whole"];
    assert_eq!(error.0.len(), starts.len(), "{error}");
    for (mistake, start) in error.0.iter().zip(starts) {
        assert!(mistake.message.starts_with(start), "{error}");
    }
}

/// A file, the key at fault, and words of the message. No message may hold `hunter2`.
#[rustfmt::skip]
const WRONG: &[(&str, &str, &str)] = &[
    ("relay.token = \"hunter2", "", "not valid TOML"),
    ("relay.token = hunter2", "", "not valid TOML"),
    ("relay.token = \"hunter2\\q\"", "", "not valid TOML"),
    ("relay.token = “hunter2”", "", "curly quote"),
    ("relay.token =\u{a0}'hunter2'", "", "no-break"),
    ("# old Mac\rrelay.token = 'hunter2'\r", "", "CR alone"),
    ("```toml\nrelay.token = 'hunter2'\n```", "", "Markdown"),
    ("relay.token = ['hunter2']", "relay.token", "not a list"),
    ("relay.token = 'Bearer hunter2'", "relay.token", "white space"),
    ("relay.token = 'hunter2…'", "relay.token", "HTTP header"),
    ("relay.token = '\"hunter2\"'", "relay.token", "quotes"),
    ("relay.token_file = 'hunter2'", "relay.token_file", "cannot read"),
    ("relay.token = 'hunter2'\nrelay.token_file = '/a'", "relay.token", "keep one"),
    ("relay.url = 'http://relay.example'", "relay.url", "unencrypted"),
    ("relay.url = 'http://localhost.example'", "relay.url", "unencrypted"),
    ("relay.url = 'https://a.b.Workers.dev.'", "relay.url", "workers.dev"),
    ("relay.url = 'https://relay.example/v1'", "relay.url", "no path"),
    ("relay.url = 'https://u:hunter2@relay.example'", "relay.url", "credentials"),
    ("relay.transport = 'webhook'", "webhook.secret", "is missing"),
    ("relay = { api = 'current', transport = 'poll' }", "relay.transport", "no poll"),
    ("webhook.secret = ''", "webhook.secret", "is empty"),
    ("webhook.secret = []", "webhook.secret", "is empty"),
    ("webhook.secret = 'whsec_'", "webhook.secret", "nothing after"),
    ("webhook.secret = 'whsec_AAAA whsec_hunter2!'", "webhook.secret", "secret 2 is not"),
    ("webhook = { secret = 'AAAA', listen = 'localhost:9464' }", "admin.listen", "own port"),
    ("webhook.retry_window = 30", "webhook.retry_window", "such as 30m"),
    ("broker.url = 'amqp://u:hunter2'", "broker.url", "HOST:PORT"),
    ("broker.url = 'kafka://u@h'", "broker.password", "is missing"),
    ("broker = { url = 'amqp://u:p@h', password = 'hunter2' }", "broker.password", "keep one"),
    ("broker.prefix = 'a b'", "broker.prefix", "only letters"),
    ("broker.prefix = 'relay.'", "broker.prefix", "dot"),
    ("broker = { url = 'amqp://h', prefix = 'amq' }", "broker.prefix", "reserves"),
    ("broker.names.results = 'relay.outbound'", "broker.names.results", "overlaps"),
    ("broker = { url = 'nats://h', names.events = 'relay' }", "broker.names.events", "overlaps"),
    ("broker.names.backlog = 'relay.outbound'", "broker.names.backlog", "overlaps"),
    ("broker.names = { state = 'a', inbox = 'a.backlog' }", "broker.names.backlog", "its default"),
    ("broker.tls.ca_file = '/a'", "broker.tls.ca_file", "needs TLS"),
    ("kafka.sasl_mechanism = 'plain'", "kafka.sasl_mechanism", "needs broker.username"),
    ("kafka.sasl_mechanism = 'oauthbearer'", "kafka.oauth_token", "is missing"),
    ("kafka.properties.acks = 1", "kafka.properties.acks", "cannot be set"),
    ("nats.nkey = 'hunter2'", "nats.nkey", "starts with SU"),
    ("nats = { token = 'hunter2', nkey = 'SUA' }", "nats.nkey", "keep one"),
    ("rabbitmq.queues = [{ name = 'a' }]", "rabbitmq.queues.0.bindings", "at least one"),
    ("rabbitmq.queues = [{ name = 'a', bindings = ['message*'] }]", "rabbitmq.queues.0.bindings", "between dots"),
    ("rabbitmq.queues = [{ name = 'relay.outbound', bindings = '#' }]", "rabbitmq.queues.0.name", "another queue"),
    ("events.exclude = ['a', 'chat.#']", "events.exclude", "entry 2"),
    ("outbound.allow = ['/v1/chats']", "outbound.allow", "a method and a path"),
    ("outbound.allow = ['GET /v1/chats/../events']", "outbound.allow", "a method and a path"),
    ("outbound.allow = ['GET /v1/Events']", "outbound.allow", "only the bridge"),
    ("outbound.allow = ['GET /v1/*']", "outbound.allow", "only the bridge"),
    ("outbound.allow = ['GET /v1/websocket']", "outbound.allow", "only the bridge"),
    ("outbound.allow = ['post /v1/webhook-subscriptions']", "outbound.allow", "only the bridge"),
    ("outbound.pace = 'hunter2'", "outbound.pace", "true or false"),
    ("log.format = 'hunter2'", "log.format", "auto, text, json"),
    ("[[agents]]", "agents.0", "empty table"),
    ("agents = [{ name = 'a' }]", "agents.0.token", "is missing"),
    ("agents = [{ name = 'A/b', token = 'hunter2' }]", "agents.0.name", "a-z"),
    ("agents = [{ name = 'a', token = 't', transport = 'webhook' }]", "agents.0.webhook_secret", "is missing"),
    ("agents = [{ name = 'a', token = '1' }, { name = 'a', token = '2' }]", "agents.1.name", "agents.0"),
    ("agents = [{ name = 'a', token = 'hunter2' }, { name = 'b', token = 'hunter2' }]", "agents.1.token", "agents.0"),
    ("relay.token = '1'\nagents = [{ name = 'a', token = '2' }]", "relay.token", "[[agents]]"),
];

#[test]
fn each_mistake_names_its_key_and_cause_and_quotes_no_value() {
    for (toml, key, words) in WRONG {
        let token = (!toml.contains("relay.token") && !toml.contains("agents")).then_some(TOKEN);
        let broker = (!toml.contains("broker.url") && !toml.contains("{ url")).then_some(BROKER);
        let error = load(toml, &Vec::from_iter(token.into_iter().chain(broker))).expect_err(toml);
        let first = &error.0[0];
        assert!(first.key == *key && first.message.contains(words), "{toml}\n{error}");
        assert!(!format!("{error} {error:?}").contains("hunter2"), "{error}");
    }
}

#[test]
fn plain_http_is_for_loopback_or_by_permission() {
    for relay in [
        "url = 'http://127.0.0.1:1/'",
        "url = 'HTTP://LOCALHOST'",
        "url = 'http://[::1]:1'",
        "url = 'http://sim:1'\nallow_http = true",
    ] {
        let config = load(&format!("[relay]\n{relay}"), &[TOKEN, BROKER]).unwrap();
        assert_eq!(config.relay.url.scheme(), "http");
    }
}

#[test]
fn a_secret_file_that_is_too_large_or_not_utf8_is_named_as_such() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (bytes, words) in [(vec![b'a'; 65 << 10], "64 KiB"), (b"\xff\xfea\0".to_vec(), "UTF-8")] {
        std::fs::write(&file, bytes).unwrap();
        let error = load(&format!("relay.token_file = {:?}", file.path()), &[BROKER]).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}
