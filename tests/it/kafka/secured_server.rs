//! A private Kafka that demands TLS and credentials, and enforces ACLs.

use std::fs;
use std::process::Command;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use relay_bridge::internals::broker;
use relay_bridge::internals::config::{BrokerConfig, SaslMechanism, Secret, TlsConfig};

use crate::support::tools::{run_blocking, stdout_of};
use crate::support::{Certificates, Kind, Options, Server};

/// `server.port()` speaks SASL (PLAIN, SCRAM and OAUTHBEARER) over TLS.
pub struct SecuredKafka {
    pub server: Server,
    pub certificates: Certificates,
}

impl SecuredKafka {
    /// May do nothing until [`Self::provision`].
    pub const USER: &str = "bridge";
    /// May do anything, as may the client certificate.
    pub const ADMIN: &str = "admin";
    /// Of both users.
    pub const PASSWORD: &str = "pa$$#w@rd";

    pub async fn start() -> Self {
        let certificates = Certificates::generate();
        let (user, admin, password) = (Self::USER, Self::ADMIN, Self::PASSWORD);
        let mut options = Options::default();
        for (bits, name) in [(256, admin), (512, admin), (512, user)] {
            let credential = format!("SCRAM-SHA-{bits}=[name={name},password={password}]");
            options = options.arg("--add-scram").arg(credential);
        }
        let server = Server::stopped(Kind::Kafka, options);
        let mut kafka = Self { server, certificates };

        let port = kafka.server.port();
        let clients = format!(
            "CLIENT://127.0.0.1:{port},INTERNAL://127.0.0.1:{},TLS://127.0.0.1:{},MUTUAL://127.0.0.1:{}",
            port + 1,
            kafka.tls_port(),
            kafka.mutual_tls_port(),
        );
        let security = "org.apache.kafka.common.security";
        let settings = format!(
            r#"listeners={clients},CONTROLLER://127.0.0.1:{controller}
advertised.listeners={clients}
listener.security.protocol.map=CLIENT:SASL_SSL,TLS:SSL,MUTUAL:SSL,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
ssl.keystore.type=PEM
ssl.keystore.location={identity}
ssl.truststore.type=PEM
ssl.truststore.location={ca}
listener.name.mutual.ssl.client.auth=required
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER
listener.name.client.plain.sasl.jaas.config={security}.plain.PlainLoginModule required user_{admin}="{password}";
listener.name.client.scram-sha-256.sasl.jaas.config={security}.scram.ScramLoginModule required;
listener.name.client.scram-sha-512.sasl.jaas.config={security}.scram.ScramLoginModule required;
listener.name.client.oauthbearer.sasl.jaas.config={security}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="{admin}";
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS;User:{admin};User:CN={client}
"#,
            controller = port + 2,
            identity = kafka.certificates.server.key_and_cert.display(),
            ca = kafka.certificates.ca.display(),
            client = Certificates::CLIENT_NAME,
        );
        fs::write(kafka.server.dir().join("extra.conf"), settings).unwrap();
        kafka.server.restart().await;
        kafka
    }

    /// TLS without credentials.
    pub fn tls_port(&self) -> u16 {
        self.server.spare_port()
    }

    pub fn mutual_tls_port(&self) -> u16 {
        self.server.spare_port() + 1
    }

    /// Trusts the server, and has no credentials.
    pub fn config_at(&self, port: u16, prefix: &str) -> BrokerConfig {
        let mut config = BrokerConfig::from_url(&Kind::Kafka.url([port]), prefix).unwrap();
        config.tls =
            Some(TlsConfig { ca_file: Some(self.certificates.ca.clone()), ..TlsConfig::default() });
        config
    }

    /// Logs in with SCRAM-SHA-512.
    pub fn config_as(&self, user: &str, prefix: &str) -> BrokerConfig {
        let mut config = self.config_at(self.server.port(), prefix);
        config.username = Some(user.into());
        config.password = Some(Secret::new(Self::PASSWORD));
        config.kafka.sasl_mechanism = Some(SaslMechanism::ScramSha512);
        config
    }

    /// An unsigned token, which is what the server's built-in validator takes.
    pub fn token(user: &str, valid_for_seconds: i64) -> String {
        let expiry = jiff::Timestamp::now().as_second() + valid_for_seconds;
        let claims = serde_json::json!({"sub": user, "exp": expiry}).to_string();
        let [header, claims] =
            [r#"{"alg":"none"}"#, &claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part));
        format!("{header}.{claims}.")
    }

    /// Creates the topics of `prefix`, and gives [`Self::USER`] exactly the required permissions.
    pub async fn provision(&self, prefix: &str) {
        let config = self.config_as(Self::USER, prefix);
        let script = broker::requirements(&config, &config.destinations.all());
        self.run_script(&script.unwrap()).await;
    }

    /// Runs what `check --requirements` prints, adapted to one node as its comment says.
    pub async fn run_script(&self, requirements: &str) {
        let tool = self.server.tool("unused");
        let mut script = String::new();
        for (name, class) in
            [("topics", "TopicCommand"), ("acls", "AclCommand"), ("configs", "ConfigCommand")]
        {
            // The tool's wrapper script supplies its own --bootstrap-server.
            script += &format!(
                "kafka-{name}.sh() {{ \"$0\" tool org.apache.kafka.tools.{class} \"${{@:3}}\"; }}\n"
            );
        }
        script += &requirements
            .replace("--replication-factor 3", "--replication-factor 1")
            .replace("min.insync.replicas=2", "min.insync.replicas=1");
        let mut bash = Command::new("bash");
        bash.args(["-ec", &script]).arg(tool.get_program());
        bash.envs(tool.get_envs().filter_map(|(name, value)| Some((name, value?))));
        run_blocking(move || stdout_of(&mut bash)).await;
    }
}
