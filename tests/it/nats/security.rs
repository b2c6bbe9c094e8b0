//! Each way to log in works, and a wrong one says what to change.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use nkeys::KeyPair;
use relay_bridge::internals::broker;
use relay_bridge::internals::config::{BrokerConfig, Secret, TlsConfig};
use serde_json::{Value, json};

use crate::contract::testbed::*;
use crate::support::{Certificates, Kind, Options, Server};

pub async fn server_with(lines: &str) -> (Server, BrokerConfig) {
    let server = Server::start_with(Kind::Nats, Options::default().config(lines)).await;
    let config = BrokerConfig::from_url(&server.url(), "relay").unwrap();
    (server, config)
}

async fn works(config: &BrokerConfig) {
    fill(&open(config).await.unwrap(), &config.destinations.events, [1]).await;
}

async fn fails(config: &BrokerConfig, cause: &str, fix: &str) {
    let problem = setup_problem(broker::connect(config).await);
    assert!(problem.cause.contains(cause) && problem.fix.contains(fix), "{problem}");
    assert!(!problem.to_string().contains("hunter2"));
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_user_and_password_log_in() {
    let lines = r#"authorization { user: bridge, password: 'hunter2"$#@' }"#;
    let (_server, mut config) = server_with(lines).await;
    fails(&config, "refused the credentials", "broker.password").await;
    let password = Secret::new("hunter2");
    (config.username, config.password) = (Some("bridge".into()), Some(password.clone()));
    fails(&config, "refused the credentials", "broker.password").await;
    password.replace(r#"hunter2"$#@"#);
    works(&config).await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_token_logs_in() {
    let (_server, mut config) = server_with("authorization { token: right }").await;
    config.nats.token = Some(Secret::new("hunter2"));
    fails(&config, "refused the credentials", "nats.token").await;
    config.nats.token = Some(Secret::new("right"));
    works(&config).await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn an_nkey_logs_in() {
    let user = KeyPair::new_user();
    let lines = format!("authorization {{ users: [{{ nkey: {} }}] }}", user.public_key());
    let (_server, mut config) = server_with(&lines).await;
    config.nats.nkey = Some(Secret::new("hunter2"));
    fails(&config, "seed", "nats.nkey").await;
    config.nats.nkey = Some(Secret::new(KeyPair::new_user().seed().unwrap()));
    fails(&config, "refused the credentials", "nats.nkey").await;
    config.nats.nkey = Some(Secret::new(user.seed().unwrap()));
    works(&config).await;
}

fn jwt(issuer: &KeyPair, subject: &KeyPair, mut claims: Value) -> String {
    claims["version"] = 2.into();
    let (iss, sub) = (issuer.public_key(), subject.public_key());
    let parts = [
        json!({"typ": "JWT", "alg": "ed25519-nkey"}),
        json!({"iss": iss, "sub": sub, "iat": 1, "name": "test", "nats": claims}),
    ];
    let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let signature = BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap());
    format!("{signed}.{signature}")
}

fn credentials(account: &KeyPair) -> String {
    let user = KeyPair::new_user();
    let claims = json!({"type": "user", "subs": -1, "data": -1, "payload": -1});
    format!(
        "-----BEGIN NATS USER JWT-----\n{}\n------END NATS USER JWT------\n\n\
         -----BEGIN USER NKEY SEED-----\n{}\n------END USER NKEY SEED------\n",
        jwt(account, &user, claims),
        user.seed().unwrap()
    )
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_credentials_file_logs_in() {
    let operator = KeyPair::new_operator();
    let [system, account] = [(); 2].map(|()| KeyPair::new_account());
    let preload = |account: &KeyPair, disk: i32| {
        let limits = json!({"subs": -1, "data": -1, "payload": -1, "conn": -1, "imports": -1,
            "exports": -1, "wildcards": true, "disk_storage": disk});
        let jwt = jwt(&operator, account, json!({"type": "account", "limits": limits}));
        format!("{}: {jwt:?}", account.public_key())
    };
    let lines = format!(
        "operator: {:?}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{ {}, {} }}",
        jwt(&operator, &operator, json!({"type": "operator"})),
        system.public_key(),
        preload(&system, 0),
        preload(&account, -1),
    );
    let (server, mut config) = server_with(&lines).await;
    let file = server.dir().join("bridge.creds");
    config.nats.credentials_file = Some(file.clone());
    let save = |content: String| std::fs::write(&file, content).unwrap();

    fails(&config, "bridge.creds", "nats.credentials_file").await;
    save("hunter2".into());
    fails(&config, "bridge.creds", "nats.credentials_file").await;
    save(credentials(&KeyPair::new_account()));
    fails(&config, "refused the credentials", "nats.credentials_file").await;
    save(credentials(&account));
    works(&config).await;
    save(format!("\u{feff}{}", credentials(&account).replace('\n', "\r\n")));
    works(&config).await;
}

async fn tls_server(certificates: &Certificates, verify: bool) -> (Server, BrokerConfig) {
    let Certificates { ca, server, .. } = certificates;
    let (cert, key) = (&server.cert, &server.key);
    let files = format!("ca_file: {ca:?}, cert_file: {cert:?}, key_file: {key:?}");
    server_with(&format!("tls {{ {files}, verify: {verify}, timeout: 30 }}")).await
}

fn trusting(certificates: &Certificates) -> TlsConfig {
    TlsConfig { ca_file: Some(certificates.ca.clone()), ..TlsConfig::default() }
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn tls_needs_the_servers_authority() {
    let (ours, theirs) = (Certificates::generate(), Certificates::generate());
    let (_server, mut config) = tls_server(&ours, false).await;
    for wrong in [None, Some(TlsConfig::default()), Some(trusting(&theirs))] {
        config.tls = wrong;
        fails(&config, "TLS", "broker.tls.ca_file").await;
    }
    config.tls = Some(trusting(&ours));
    works(&config).await;

    let (_server, mut plain) = server_with("").await;
    plain.tls = config.tls;
    fails(&plain, "does not offer", "tls://").await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn mutual_tls_needs_the_clients_certificate() {
    let certificates = Certificates::generate();
    let (_server, mut config) = tls_server(&certificates, true).await;
    config.tls = Some(trusting(&certificates));
    fails(&config, "TLS", "broker.tls.cert_file").await;
    config.tls = Some(TlsConfig {
        cert_file: Some(certificates.client.cert.clone()),
        key_file: Some(certificates.client.key.clone()),
        ..trusting(&certificates)
    });
    works(&config).await;
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn jetstream_turned_off_is_named() {
    let for_the_account = "accounts { A { users: [{ user: a, password: a }] } }\nno_auth_user: a";
    for lines in ["jetstream: false", for_the_account] {
        let (_server, config) = server_with(lines).await;
        fails(&config, "JetStream is turned off", "-js").await;
    }
}
