//! Files, variables and flags, and which overrides which.

use relay_bridge::internals::config::{Config, Flag, SaslMechanism, signing_keys};
use relay_bridge::internals::model::{ApiVersion, Transport};

use super::{BROKER, TOKEN, WHSEC, exposed, load, settings};
use crate::support::Certificates;

#[test]
fn a_token_and_a_broker_are_all_that_is_needed() {
    let config = load("", &[TOKEN, BROKER, ("RELAY_BRIDGE_PORT", "tcp://10.0.0.1:80")]).unwrap();
    assert_eq!(config.relay.url.as_str(), "https://api.relayapp.im/");
    let [agent] = &config.agents[..] else { panic!("not one agent") };
    assert_eq!((&*agent.name, &*agent.webhook_path), ("default", "/webhooks/relay"));
    assert_eq!((agent.api, agent.transport), (None, None));
    assert_eq!(config.broker.destinations.dead_letters.name(), "relay.dead-letters");
    assert!(config.broker.create && config.outbound.pace && !config.broker.several_agents);
    assert_eq!((config.outbound.window, config.outbound.allow.len()), (10_000, 9));
    assert_eq!(config.outbound.allow[2].segments, ["v1", "chats", "*", "messages"]);
    assert_eq!(config.admin.listen.to_string(), "127.0.0.1:9464");
}

#[test]
fn the_backlog_goes_with_the_state_and_takes_no_name_that_is_in_use() {
    for (toml, expected) in [
        ("", "relay.backlog"),
        ("broker.prefix = 'shop'", "shop.backlog"),
        ("broker.names.state = 'eu'", "eu.backlog"),
        ("broker.names = { state = 'eu', backlog = 'parked' }", "parked"),
        ("broker.names.outbound = 'relay_backlog'", "relay.state.backlog"),
        ("rabbitmq.queues = [{ name = 'relay.backlog', bindings = ['#'] }]", "relay.state.backlog"),
    ] {
        let config = load(toml, &[TOKEN, BROKER]).unwrap();
        assert_eq!(config.broker.destinations.backlog.name(), expected, "{toml}");
    }
}

#[test]
fn flags_override_variables_which_override_the_file() {
    let prefix = |variables: &[_], flags: &[_]| {
        let toml = "[broker]\nurl = 'nats://h'\nprefix = 'file'";
        settings(toml, variables, flags).unwrap().broker().unwrap().prefix
    };
    let variable = [("RELAY_BRIDGE_BROKER__PREFIX", "variable")];
    assert_eq!(prefix(&[], &[]), "file");
    assert_eq!(prefix(&[("RELAY_BRIDGE_BROKER__PREFIX", "")], &[]), "file");
    assert_eq!(prefix(&variable, &[]), "variable");
    assert_eq!(prefix(&variable, &[Flag::new("--prefix", "broker.prefix", "flag")]), "flag");
}

#[test]
fn a_secret_and_its_file_form_override_each_other() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}from-file\r\n").unwrap();
    let variable = ("RELAY_AGENT_TOKEN_FILE", file.path().to_str().unwrap());
    let config = load("relay.token = 'inline'", &[variable, BROKER]).unwrap();
    assert_eq!(exposed(&config.agents[0].token), "from-file");
    let config = load("relay.token_file = '/missing'", &[TOKEN, BROKER]).unwrap();
    assert_eq!(exposed(&config.agents[0].token), "token-1");
}

#[test]
fn a_password_stays_as_it_was_typed() {
    let password = |toml: &str, variable| {
        let toml = format!("broker.username = 'u'\n{toml}");
        let variables = [TOKEN, BROKER, ("RELAY_BRIDGE_BROKER__PASSWORD", variable)];
        exposed(&load(&toml, &variables).unwrap().broker.password.unwrap())
    };
    for text in ["007", "1.50", "true", "[a, b]", "{x=1}", "\"quoted\"", " a\"$#@%41 "] {
        assert_eq!(password("", text), text);
    }
    for text in ["1.50", "0x1F", "1_000", "1e3", "2024-01-01"] {
        assert_eq!(password(&format!("broker.password = {text}"), ""), text);
    }
}

#[test]
fn a_byte_order_mark_crlf_and_letter_case_change_nothing() {
    let toml =
        "\u{feff}[relay]\r\napi = 'Cursor'\r\n[kafka]\r\nsasl_mechanism = 'scram_sha_256'\r\n";
    let variables = [
        ("RELAY_AGENT_TOKEN", "token-1\r"),
        ("RELAY_BRIDGE_BROKER__URL", "KAFKA://u:p@h\r"),
        ("RELAY_BRIDGE_RELAY__TRANSPORT", "POLL\r"),
        ("RELAY_BRIDGE_BROKER__CREATE", "False"),
    ];
    let Config { agents, broker, .. } = load(toml, &variables).unwrap();
    assert_eq!(exposed(&agents[0].token), "token-1");
    assert_eq!(agents[0].api, Some(ApiVersion::Cursor));
    assert_eq!(agents[0].transport, Some(Transport::Poll));
    assert_eq!(broker.kafka.sasl_mechanism, Some(SaslMechanism::ScramSha256));
    assert!(!broker.create);
}

#[test]
fn variables_set_lists_tables_and_kafka_properties() {
    let variables = [
        BROKER,
        ("RELAY_BRIDGE_EVENTS__EXCLUDE", "chat.*, reaction.added"),
        ("RELAY_BRIDGE_OUTBOUND__ALLOW", ""),
        ("RELAY_BRIDGE_RABBITMQ__QUEUES__0__NAME", "bot"),
        ("RELAY_BRIDGE_RABBITMQ__QUEUES__0__BINDINGS", r##"["message.*", "#"]"##),
        ("RELAY_BRIDGE_KAFKA__PROPERTIES__CLIENT_RACK", "7"),
        ("RELAY_BRIDGE_AGENTS__0__TOKEN", "a"),
        ("RELAY_BRIDGE_AGENTS__10__NAME", "sales"),
        ("RELAY_BRIDGE_AGENTS__10__TOKEN", "b"),
        ("RELAY_BRIDGE_AGENTS__10__WEBHOOK_SECRET", WHSEC),
    ];
    let toml = "relay.api = 'after'\nkafka.properties.client.id = 'x'\n\
                [[agents]]\nname = 'support'\napi = 'auto'";
    let Config { agents, broker, events, outbound, .. } = load(toml, &variables).unwrap();
    assert!(
        events.exclude[0].matches("chat.created") && events.exclude[1].matches("reaction.added")
    );
    assert!(outbound.allow.is_empty() && broker.several_agents);
    assert_eq!(broker.rabbitmq.queues[0].bindings, ["message.*", "#"]);
    assert_eq!(exposed(&broker.kafka.properties["client.rack"]), "7");
    assert_eq!(exposed(&broker.kafka.properties["client.id"]), "x");
    let seen: Vec<_> = agents.iter().map(|a| (&*a.webhook_path, a.api, a.transport)).collect();
    let sales = ("/webhooks/relay/sales", Some(ApiVersion::After), Some(Transport::Webhook));
    assert_eq!(seen, [("/webhooks/relay/support", None, None), sales]);
}

#[test]
fn webhook_secrets_are_read_however_they_are_pasted() {
    let keys = vec![(0..32).collect::<Vec<u8>>(), b"other".to_vec()];
    for written in [
        format!("['{WHSEC}', 'whsec_b3RoZXI=']"),
        format!("'v1,{WHSEC},v1,whsec_b3RoZXI='"),
        format!("'''\n{WHSEC}\r\n  b3RoZXI\n'''"),
    ] {
        let config = load(&format!("webhook.secret = {written}"), &[TOKEN, BROKER]).unwrap();
        let secrets = exposed(config.agents[0].webhook_secrets.as_ref().unwrap());
        assert_eq!(signing_keys(&secrets).unwrap(), keys, "{written}");
    }
}

#[test]
fn each_command_needs_only_its_own_part() {
    assert!(settings("", &[BROKER], &[]).unwrap().broker().is_ok());
    assert!(settings("relay.transport = 'webhook'", &[TOKEN], &[]).unwrap().relay().is_ok());
    assert!(settings("relay.token_file = '/missing'", &[], &[]).unwrap().admin().is_ok());
    assert!(settings("admin.lisen = ':1'", &[], &[]).unwrap().admin().is_err());
}

#[test]
fn certificate_files_are_checked_for_what_they_hold() {
    let certificates = Certificates::generate();
    let (ca, client) = (&certificates.ca, &certificates.client);
    let with_key = |key| {
        let toml = format!(
            "relay.ca_file = {ca:?}\n[broker]\nurl = 'amqps://h'\n\
             tls = {{ ca_file = {ca:?}, cert_file = {:?}, key_file = {key:?} }}",
            client.cert
        );
        load(&toml, &[TOKEN])
    };
    let config = with_key(&client.key).unwrap();
    assert_eq!(config.relay.ca, std::fs::read(ca).ok());
    assert_eq!(config.broker.tls.unwrap().key_file.as_ref(), Some(&client.key));
    assert!(with_key(ca).unwrap_err().to_string().contains("no PRIVATE KEY"));
}

#[test]
fn a_thousand_agents_keep_their_order() {
    let agents = (0..1000).map(|n| format!("[[agents]]\nname = 'a{n}'\ntoken = 't{n}'\n"));
    let config = load(&agents.collect::<String>(), &[BROKER]).unwrap();
    let names: Vec<_> = config.agents.into_iter().map(|agent| agent.name).collect();
    assert_eq!(names, (0..1000).map(|n| format!("a{n}")).collect::<Vec<_>>());
}
