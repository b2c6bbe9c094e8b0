//! The backlog topic: compaction, and users who may not use it.

use rdkafka::Message as _;
use relay_bridge::internals::broker;

use super::client::Client;
use super::secured_server::SecuredKafka;
use crate::contract::blobs::{assert_holds, open_store, put};
use crate::contract::optional_backlog::{assert_runs_without_backlog, testbed};
use crate::contract::testbed::*;
use crate::support::{Kind, Options, Server, TEST_TIMEOUT, eventually};

#[tokio::test]
#[ignore = "needs a private Kafka"]
async fn compaction_frees_removed_blobs_and_keeps_the_others_at_their_offsets() {
    let eager = Options::default().config("log.cleaner.backoff.ms=100");
    let server = Server::start_with(Kind::Kafka, eager).await;
    let bed = ContractTestbed::on(server.broker());
    let (backlog, client) = (&bed.config.destinations.backlog, Client::of(&bed.config));
    let settings = [("cleanup.policy", "compact"), ("max.compaction.lag.ms", "100")];
    client.create(backlog.name(), 1, &settings).await;
    let session = bed.session().await;
    let store = open_store(&session, backlog).await;
    let (removed, kept) = (put(&store, 1000).await.0, put(&store, 1000).await);
    soon(store.remove(&removed)).await.unwrap();

    eventually("compaction", TEST_TIMEOUT, async || {
        // Each new session writes a tombstone, which starts a new segment.
        bed.session().await.close().await;
        let oldest = client.read(backlog.name(), 2).await;
        oldest.iter().all(|record| record.offset().unsigned_abs() != removed.offset)
    })
    .await;
    assert_eq!(soon(store.get(&removed)).await.unwrap(), None);
    assert_holds(&store, &kept).await;
}

pub async fn permissions_from_before_the_backlog_suffice(kafka: &SecuredKafka) {
    let config = kafka.config_as(SecuredKafka::USER, "before");
    let required = config.destinations.required();
    kafka.run_script(&broker::requirements(&config, &required).unwrap()).await;
    let url = format!("kafkas://127.0.0.1:{}", kafka.server.port());
    let mut bed = testbed(Kind::Kafka, &url, &config.prefix);
    bed.setup = (bed.setup.set("broker.username", SecuredKafka::USER))
        .set("broker.password", SecuredKafka::PASSWORD)
        .set("broker.tls.ca_file", kafka.certificates.ca.display())
        .set("kafka.sasl_mechanism", "SCRAM-SHA-512");
    let wait_for_acls = async |cause: &str| {
        eventually("the ACLs to apply", TEST_TIMEOUT, async || {
            broker::connect(&config).await.unwrap().prepare(&required).await.is_ok()
                && open(&config).await.is_err_and(|error| error.to_string().contains(cause))
        })
        .await;
    };
    wait_for_acls("describe topic before.backlog").await;
    assert_runs_without_backlog(&bed, "describe topic before.backlog").await;

    let admin = Client::of(&kafka.config_at(kafka.server.port() + 1, &config.prefix));
    admin.create("before.backlog", 1, &[("cleanup.policy", "compact")]).await;
    let acl = |change: &str, operations: &str| {
        let user = SecuredKafka::USER;
        format!(
            "kafka-acls.sh - - {change} --allow-principal User:{user} {operations} --topic before.backlog\n"
        )
    };
    for (script, cause) in [
        (
            acl("--add", "--operation DescribeConfigs --operation Read"),
            "write to topic before.backlog",
        ),
        (
            acl("--remove --force", "--operation Read") + &acl("--add", "--operation Write"),
            "read topic before.backlog",
        ),
    ] {
        kafka.run_script(&script).await;
        wait_for_acls(cause).await;
        assert_runs_without_backlog(&bed, cause).await;
    }
}
