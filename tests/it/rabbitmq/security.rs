//! TLS, logins, virtual hosts and permissions, on one server that demands them.

use relay_bridge::internals::broker::{self, BrokerError, ReplyTo};
use relay_bridge::internals::config::{BrokerConfig, Secret, TlsConfig};
use serde_json::{Value, json};

use super::blobs::{assert_has, put};
use super::client::*;
use super::exchanges::{declare_exchange, delete_exchange};
use crate::contract::testbed::*;
use crate::support::diagnostics::{inspect, prepare};
use crate::support::{Certificates, Kind, Options, Server, TEST_TIMEOUT, eventually};

const PASSWORD: &str = "p\"a$s#s@w:o/r%d ü";
const VHOST: &str = "team/a b";

fn login(server: &Server, user: &str, vhost: &str) -> BrokerConfig {
    let mut config = BrokerConfig::from_url(&server.url(), "relay").unwrap();
    config.username = Some(user.into());
    config.password = Some(Secret::new(PASSWORD));
    config.path = vhost.into();
    config.create = false;
    config
}

async fn import(server: &Server, definitions: &str) {
    let file = server.dir().join("definitions.json");
    std::fs::write(&file, definitions).unwrap();
    server.rabbitmqctl(&["import_definitions", file.to_str().unwrap()]).await;
}

fn accounts() -> Value {
    let user = |name| json!({"name": name, "password": PASSWORD, "tags": []});
    let grant = |user, vhost, pattern| json!({"user": user, "vhost": vhost, "configure": pattern, "write": pattern, "read": pattern});
    let certified = Certificates::CLIENT_NAME;
    json!({
        "vhosts": [{"name": VHOST}],
        "users": [user("least"), user("narrow"), user("powerless"), user(certified)],
        "permissions": [grant("guest", VHOST, ".*"), grant("powerless", VHOST, "^$"), grant(certified, "/", ".*")],
    })
}

fn tls_options(certificates: &Certificates) -> Options {
    let Certificates { ca, server, .. } = certificates;
    Options::default()
        .config("listeners.ssl.1 = 127.0.0.1:{spare_port}")
        .config(format!("ssl_options.cacertfile = {}", ca.display()))
        .config(format!("ssl_options.certfile = {}", server.cert.display()))
        .config(format!("ssl_options.keyfile = {}", server.key.display()))
}

fn over_tls(server: &Server, certificates: &Certificates) -> BrokerConfig {
    let mut config = BrokerConfig::from_url(&server.url(), "relay").unwrap();
    config.servers = vec![format!("localhost:{}", server.spare_port())];
    config.tls = Some(TlsConfig { ca_file: Some(certificates.ca.clone()), ..TlsConfig::default() });
    config
}

async fn refused(config: &BrokerConfig, cause: &str, fix: &str) {
    // A server's first handshake can outlast the adapter's connect timeout.
    let answer = eventually("a verdict", TEST_TIMEOUT, async || match open(config).await {
        Err(BrokerError::Unavailable(why)) => Err(why),
        answer => Ok(answer),
    });
    let problem = setup_problem(answer.await);
    assert!(problem.cause.contains(cause) && problem.fix.contains(fix), "{problem}");
    assert!(!problem.to_string().contains(PASSWORD));
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn tls_logins_and_permissions_work_or_say_what_is_wrong() {
    let certificates = Certificates::generate();
    let server = Server::start_with(Kind::RabbitMq, tls_options(&certificates)).await;
    import(&server, &accounts().to_string()).await;
    the_printed_requirements_suffice(&server).await;
    a_backlog_that_cannot_be_used_is_a_setup_error(&server).await;
    markers_need_only_the_oldest_permissions(&server).await;
    wrong_logins_are_named(&server).await;
    missing_permissions_are_named(&server).await;

    let mut config = over_tls(&server, &certificates);
    fill(&open(&config).await.unwrap(), &config.destinations.events, [1]).await;
    let strangers = Certificates::generate();
    refused(&over_tls(&server, &strangers), "certificate", "ca_file").await;
    config.tls = None;
    refused(&config, "not AMQP", "amqps://").await;
    config.tls = Some(TlsConfig::default());
    config.servers = vec![format!("localhost:{}", server.port())];
    refused(&config, "TLS", "port").await;
}

async fn the_printed_requirements_suffice(server: &Server) {
    let config = login(server, "least", VHOST);
    let names = &config.destinations;
    import(server, &broker::requirements(&config, &names.all()).unwrap()).await;
    let session = eventually("the import", TEST_TIMEOUT, async || open(&config).await).await;
    for check in inspect(&config).await {
        assert!(check.outcome.is_ok(), "{check:?}");
    }
    let mut lease = session.lease("a").await.unwrap();
    soon(lease.acquire()).await.unwrap();
    session.save_state("origin", "x".into()).await.unwrap();

    let watched = [session.watch(&names.events).await, session.watch(&names.results).await];
    for destination in &names.all() {
        fill(&session, destination, [1]).await;
    }
    for copies in watched {
        assert_eq!(number(&next(&mut copies.unwrap()).await), 1);
    }
    for destination in [&names.commands, &names.inbox] {
        let mut subscription = session.consume(destination, 10).await.unwrap();
        let delivery = next(&mut subscription.deliveries).await;
        ack(&subscription, &delivery);
        subscription.acks.commit().await.unwrap();
    }
    let store = session.open_blobs(&names.backlog).await.unwrap();
    put(&*store, [2]).await;
    assert_has(&*store, [1, 2]).await;
    fill(&session, &names.dead_letters, [2]).await;
    assert!(session.count_dead_letters(&names.dead_letters).await.unwrap() > 0);
    let mut browser = session.browse_dead_letters(&names.dead_letters).await.unwrap();
    let (tag, _) = browser.next().await.unwrap().unwrap();
    browser.remove(&[tag]).await.unwrap();

    let sender = connect(&format!("{}/team%2Fa%20b", server.url())).await;
    declare(&sender, "sender", &[]).await;
    let to = ReplyTo { address: "sender".into(), correlation_id: None };
    session.reply(&to, message(3)).await;
    eventually("the reply", TEST_TIMEOUT, async || bodies(&sender, "sender").await == ["3"]).await;
    lease.release().await.unwrap();

    // What was imported is what the bridge would have made.
    let mut owner = BrokerConfig::from_url(&server.url(), "relay").unwrap();
    owner.path = VHOST.into();
    assert_eq!(prepare(&owner).await.warnings, []);

    // This user cannot see an exchange's type, and still finds one that drops commands.
    session.close().await;
    delete_exchange(&sender, "relay.outbound").await;
    declare_exchange(&sender, "relay.outbound", "direct", true).await;
    eventually("the refusal", TEST_TIMEOUT, async || {
        (open(&config).await).is_err_and(|error| error.to_string().contains("drops commands"))
    })
    .await;
    delete_exchange(&sender, "relay.outbound").await;
    open(&owner).await.unwrap();
}

/// A user with the least permissions for a bridge without a backlog, one of which may be changed.
async fn narrow_login(server: &Server, change: Option<(&str, &str)>) -> BrokerConfig {
    let config = login(server, "narrow", VHOST);
    let printed = broker::requirements(&config, &config.destinations.required()).unwrap();
    let mut printed: Value = serde_json::from_str(&printed).unwrap();
    let rights = &mut printed["permissions"][0];
    if let Some((right, pattern)) = change {
        rights[right] = pattern.into();
    }
    let [configure, write, read] =
        ["configure", "write", "read"].map(|right| rights[right].as_str().unwrap());
    server.rabbitmqctl(&["set_permissions", "-p", VHOST, "narrow", configure, write, read]).await;
    config
}

async fn a_backlog_that_cannot_be_used_is_a_setup_error(server: &Server) {
    for (right, refused_for) in [("read", "exchange"), ("write", "queue")] {
        let config = narrow_login(server, Some((right, ".*"))).await;
        refused(&config, &format!("{refused_for} 'relay.backlog'"), "permissions").await;
    }
    let owner = connect(&format!("{}/team%2Fa%20b", server.url())).await;
    let (backlog, config) = (|| "relay.backlog".into(), login(server, "least", VHOST));
    owner.queue_purge(backlog(), Default::default()).await.unwrap();
    owner.queue_unbind(backlog(), backlog(), "#".into(), Default::default()).await.unwrap();
    refused(&config, "`relay.backlog` drops", "binding").await;
    owner.queue_delete(backlog(), Default::default()).await.unwrap();
    refused(&config, "`relay.backlog` does not exist", "--requirements").await;

    let mut config = BrokerConfig::from_url(&server.url(), "relay").unwrap();
    config.path = VHOST.into();
    server.rabbitmqctl(&["set_vhost_limits", "-p", VHOST, r#"{"max-queues": 1}"#]).await;
    refused(&config, "queue limit", "Raise the limit").await;
    server.rabbitmqctl(&["clear_vhost_limits", "-p", VHOST]).await;
    open(&config).await.unwrap();
}

async fn markers_need_only_the_oldest_permissions(server: &Server) {
    for (turn, change, kept) in [(1, Some(("configure", "^$")), None), (2, None, Some(2))] {
        let config = narrow_login(server, change).await;
        let (names, connection) = (&config.destinations, broker::connect(&config).await.unwrap());
        let session = soon(connection.prepare(&names.required())).await.unwrap().broker;
        fill(&session, &names.commands, [turn]).await;
        let mut commands = session.consume(&names.commands, 10).await.unwrap();
        let delivery = next(&mut commands.deliveries).await;
        assert_eq!(number(&delivery.stored), turn);
        commands.acks.ack_with_marker(&[delivery.tag], turn.into()).await.unwrap();
        commands.acks.commit().await.unwrap();
        assert_eq!(commands.acks.last_marker().await.unwrap(), kept);
    }
}

async fn wrong_logins_are_named(server: &Server) {
    refused(&login(server, "nobody", VHOST), "Login was refused", "broker.password").await;
    refused(&login(server, "least", "nowhere"), "nowhere", "Create the virtual host").await;
    refused(&login(server, "least", "/"), "access to vhost", "permissions").await;
}

async fn missing_permissions_are_named(server: &Server) {
    let mut config = login(server, "powerless", VHOST);
    let checks = inspect(&config).await;
    for subject in ["exchange relay.events", "queue relay.outbound"] {
        let check = checks.iter().find(|check| check.subject == subject).unwrap();
        assert!(check.outcome.as_ref().unwrap_err().cause.contains("refused"));
    }
    let publish =
        async { open(&config).await?.publish(&config.destinations.events, event(1)).await };
    assert!(setup_problem(soon(publish).await).fix.contains("permissions"));
    config.create = true;
    refused(&config, "refused for user 'powerless'", "permissions").await;
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_client_certificate_is_accepted_and_can_be_the_login() {
    let certificates = Certificates::generate();
    let options = tls_options(&certificates)
        .config("ssl_options.verify = verify_peer")
        .config("ssl_options.fail_if_no_peer_cert = true")
        .config("ssl_cert_login_from = common_name")
        .config("auth_mechanisms.1 = PLAIN\nauth_mechanisms.2 = EXTERNAL")
        .file("enabled_plugins", "[rabbitmq_auth_mechanism_ssl].");
    let server = Server::start_with(Kind::RabbitMq, options).await;
    import(&server, &accounts().to_string()).await;

    let mut config = over_tls(&server, &certificates);
    refused(&config, "TLS", "cert_file").await;
    let tls = config.tls.as_mut().unwrap();
    tls.cert_file = Some(certificates.client.cert.clone());
    tls.key_file = Some(certificates.client.key.clone());
    fill(&open(&config).await.unwrap(), &config.destinations.events, [1]).await;

    (config.username, config.password) = (None, None);
    let session = eventually("the import", TEST_TIMEOUT, async || open(&config).await).await;
    fill(&session, &config.destinations.events, [2]).await;
    assert!(server.log().contains("user 'relay-bridge' authenticated"));
}
