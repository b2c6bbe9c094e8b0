//! The forms of `broker.url`.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use relay_bridge::internals::config::BrokerConfig;

use super::exposed;

fn parse(url: &str) -> Result<BrokerConfig, String> {
    BrokerConfig::from_url(url, "relay")
}

#[test]
fn every_form_gives_its_broker_servers_and_path() {
    for (url, expected) in [
        ("kafka://a, b:1/", "kafka a:9092,b:1 /"),
        ("kafkas://a", "kafka+tls a:9093 /"),
        ("kafka+ssl://[::1],[::1]:5", "kafka+tls [::1]:9093,[::1]:5 /"),
        ("nats://u:p@a,nats://u:p@b:1", "nats a:4222,b:1 /"),
        ("tls://my_host", "nats+tls my_host:4222 /"),
        ("nats+tls://a", "nats+tls a:4222 /"),
        ("amqp://a/%2F", "rabbitmq a:5672 /"),
        ("amqps://a,b/my%20bots", "rabbitmq+tls a:5671,b:5671 my bots"),
        ("sqlite:data/a@b.db", "sqlite  data/a@b.db"),
        ("sqlite:///data/relay.db", "sqlite  /data/relay.db"),
    ] {
        let BrokerConfig { kind, tls, servers, path, .. } = parse(url).unwrap();
        let tls = tls.map_or("", |_| "+tls");
        assert_eq!(format!("{}{tls} {} {path}", kind.name(), servers.join(",")), expected);
    }
}

#[test]
fn a_malformed_url_is_refused() {
    for url in [
        "localhost:9092",
        "http://a",
        "kafka:a",
        "kafka://",
        "kafka://a,",
        "kafka://a:0",
        "kafka://a:70000",
        "kafka://a/topic",
        "amqp://a?heartbeat=5",
        "nats://a,tls://b",
        "nats://u:p@a,tls://u:p@b",
        "nats://u:p@a,nats://v:q@b",
        "sqlite:",
        "sqlite::memory:",
    ] {
        assert!(parse(url).is_err(), "{url}");
    }
}

#[test]
fn a_nats_user_without_a_password_is_a_token() {
    let config = parse("nats://s3cret@a").unwrap();
    assert_eq!((config.username, exposed(&config.nats.token.unwrap())), (None, "s3cret".into()));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_password_survives_with_or_without_escapes(password in "[ -$&-~é]{1,20}") {
        let escaped = utf8_percent_encode(&password, NON_ALPHANUMERIC).to_string();
        for written in [&password, &escaped] {
            let config = parse(&format!("amqp://u%40x:{written}@h/v")).unwrap();
            prop_assert_eq!(&exposed(&config.password.unwrap()), &password);
            prop_assert_eq!(config.username.unwrap(), "u@x");
            prop_assert_eq!(config.servers, ["h:5672"]);
        }
    }

    #[test]
    fn no_password_shows_in_a_result_or_an_error(rest in r"[a1:/@,%?#\[\] é]{0,12}") {
        let result = parse(&format!("amqp://u:hunter2@{rest}"));
        let shown = format!("{result:?}");
        prop_assert!(!shown.contains("hunter2"));
    }
}
