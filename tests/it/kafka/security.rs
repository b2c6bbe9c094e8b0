//! TLS, SASL and ACLs. One test, because one server serves them all.

use relay_bridge::internals::broker::{self, Detail, Offsets, SeekPosition};
use relay_bridge::internals::config::{BrokerConfig, SaslMechanism, Secret};

use super::backlog::permissions_from_before_the_backlog_suffice;
use super::client::Client;
use super::fence::{commands_for_unfenced, create_unfenced};
use super::secured_server::SecuredKafka;
use crate::contract::blobs::use_backlog;
use crate::contract::testbed::*;
use crate::support::diagnostics::{advice, failed_checks};
use crate::support::{Certificates, TEST_TIMEOUT, eventually};

#[tokio::test]
#[ignore = "needs a private Kafka"]
async fn a_secured_kafka_lets_the_right_clients_in_and_tells_the_others_why_not() {
    let kafka = SecuredKafka::start().await;
    every_way_of_logging_in_works(&kafka).await;
    a_wrong_login_is_a_setup_error(&kafka).await;
    the_printed_permissions_are_enough(&kafka).await;
    a_missing_permission_is_named(&kafka).await;
    topics_that_the_user_may_not_alter_are_named(&kafka).await;
    permissions_from_before_the_backlog_suffice(&kafka).await;
}

async fn every_way_of_logging_in_works(kafka: &SecuredKafka) {
    use_every_method(&kafka.config_at(kafka.tls_port(), "tls")).await;

    let mut mutual = kafka.config_at(kafka.mutual_tls_port(), "mutual");
    let (tls, identity) = (mutual.tls.as_mut().unwrap(), &kafka.certificates.client);
    (tls.cert_file, tls.key_file) = (Some(identity.cert.clone()), Some(identity.key.clone()));
    use_every_method(&mutual).await;

    for (prefix, mechanism) in [("plain", None), ("scram", Some(SaslMechanism::ScramSha256))] {
        let mut config = kafka.config_as(SecuredKafka::ADMIN, prefix);
        config.kafka.sasl_mechanism = mechanism;
        use_every_method(&config).await;
    }

    let token = SecuredKafka::token(SecuredKafka::ADMIN, 3600);
    let missing = setup_problem(open(&with_token(kafka, &token)).await);
    assert!(missing.cause.contains("OAUTHBEARER"), "{missing}");
    open(&kafka.config_as(SecuredKafka::ADMIN, "oauth")).await.unwrap();
    use_every_method(&with_token(kafka, &token)).await;
}

fn with_token(kafka: &SecuredKafka, token: &str) -> BrokerConfig {
    let mut config = kafka.config_at(kafka.server.port(), "oauth");
    config.kafka.sasl_mechanism = Some(SaslMechanism::OauthBearer);
    config.kafka.oauth_token = Some(Secret::new(token));
    config
}

async fn a_wrong_login_is_a_setup_error(kafka: &SecuredKafka) {
    let refusal =
        async |config: BrokerConfig| setup_problem(broker::connect(&config).await).to_string();
    for mechanism in [SaslMechanism::Plain, SaslMechanism::ScramSha512] {
        let mut config = kafka.config_as(SecuredKafka::ADMIN, "wrong");
        config.kafka.sasl_mechanism = Some(mechanism);
        config.password = Some(Secret::new("hunter2"));
        let text = refusal(config).await;
        assert!(text.contains("broker.password") && !text.contains("hunter2"), "{text}");
    }

    let expired = SecuredKafka::token(SecuredKafka::ADMIN, -3600);
    let text = refusal(with_token(kafka, &expired)).await;
    assert!(text.contains("kafka.oauth_token") && !text.contains(&expired), "{text}");

    let strangers = Certificates::generate();
    let mut distrustful = kafka.config_at(kafka.tls_port(), "wrong");
    distrustful.tls.as_mut().unwrap().ca_file = Some(strangers.ca.clone());
    assert!(refusal(distrustful).await.contains("broker.tls.ca_file"));

    let anonymous = kafka.config_at(kafka.mutual_tls_port(), "wrong");
    assert!(refusal(anonymous).await.contains("broker.tls.cert_file"));
}

fn restricted(kafka: &SecuredKafka) -> BrokerConfig {
    BrokerConfig { create: false, ..kafka.config_as(SecuredKafka::USER, "acl") }
}

async fn the_printed_permissions_are_enough(kafka: &SecuredKafka) {
    let config = restricted(kafka);
    assert!(setup_problem(open(&config).await).cause.contains("ACLs"));
    kafka.provision(&config.prefix).await;
    eventually("the ACLs to apply", TEST_TIMEOUT, async || failed_checks(&config).await.is_empty())
        .await;
    use_every_method(&config).await;
}

async fn a_missing_permission_is_named(kafka: &SecuredKafka) {
    let config = restricted(kafka);
    let revoke = |what: &str| {
        format!(
            "kafka-acls.sh - - --remove --force --allow-principal User:{} {what}\n",
            SecuredKafka::USER
        )
    };
    let revocations = [
        "--operation Write --topic acl.events",
        "--operation Read --topic acl.results --group acl.bridge",
        "--operation Delete --topic acl.inbox",
    ];
    kafka.run_script(&revocations.map(revoke).concat()).await;

    let session = open(&config).await.unwrap();
    let (topics, all) = (&config.destinations, config.destinations.all());
    let ends = async || {
        let ends = all.iter().map(|of| session.log().unwrap().offsets(of, SeekPosition::End));
        futures_util::future::try_join_all(ends).await.unwrap()
    };
    let before = ends().await;
    let causes: Vec<_> =
        failed_checks(&config).await.into_iter().map(|problem| problem.cause).collect();
    let denied = [
        "write to topic acl.events",
        "read topic acl.outbound as group acl.bridge",
        "read topic acl.results",
        "delete finished records of topic acl.inbox",
    ]
    .map(|action| format!("Kafka's ACLs do not allow this user to {action}"));
    assert_eq!(causes, denied);
    assert_eq!(ends().await, before, "inspecting writes nothing");

    assert_eq!(setup_problem(session.consume(&topics.commands, 1).await).cause, denied[1]);
    assert_eq!(
        setup_problem(soon(session.publish(&topics.events, event(2))).await).cause,
        denied[0]
    );
    assert!(soon(session.publish(&topics.results, message(2))).await.is_err());

    kafka.run_script(&revoke("--operation DescribeConfigs --topic acl.state")).await;
    assert!(setup_problem(open(&config).await).cause.contains("DescribeConfigs"));
}

async fn topics_that_the_user_may_not_alter_are_named(kafka: &SecuredKafka) {
    let config = kafka.config_as(SecuredKafka::USER, "earlier");
    let admin = Client::of(&kafka.config_at(kafka.server.port() + 1, "earlier"));
    create_unfenced(&admin, &config, &[]).await;
    let operations =
        "--operation Read --operation Write --operation DescribeConfigs --operation Delete";
    let resources = "--resource-pattern-type prefixed --topic earlier";
    let allow = format!("kafka-acls.sh - - --add --allow-principal User:{}", SecuredKafka::USER);
    kafka
        .run_script(&format!(
            "{allow} {operations} {resources}\n{allow} --operation Read --group earlier.bridge"
        ))
        .await;
    eventually("the ACLs to apply", TEST_TIMEOUT, async || failed_checks(&config).await.len() == 4)
        .await;
    assert_eq!(advice(&config).await, commands_for_unfenced(&config));
}

async fn use_every_method(config: &BrokerConfig) {
    let topics = &config.destinations;
    let connection = broker::connect(config).await.unwrap();
    let prepared = connection.prepare(&topics.all()).await.unwrap();
    assert_eq!(prepared.warnings, []);
    let session = prepared.broker;
    let mut lease = session.lease("holder").await.unwrap();
    soon(lease.acquire()).await.unwrap();
    session.save_state("key", "value".into()).await.unwrap();
    assert_eq!(session.load_state().await.unwrap().values["key"], "value");

    let log = session.log().unwrap();
    for to in [&topics.events, &topics.results] {
        let mut watched = session.watch(to).await.unwrap();
        fill(&session, to, [1]).await;
        assert_eq!(number(&next(&mut watched).await), 1);
        let from = log.offsets(to, SeekPosition::At(jiff::Timestamp::UNIX_EPOCH)).await.unwrap();
        let until = log.offsets(to, SeekPosition::End).await.unwrap();
        let mut read = log.read(to, &from, &until, Detail::Whole).await.unwrap();
        assert_eq!(number(&next(&mut read).await), 1);
    }
    for to in [&topics.commands, &topics.inbox] {
        fill(&session, to, [1]).await;
        let mut subscription = session.consume(to, 1).await.unwrap();
        let delivery = next(&mut subscription.deliveries).await;
        ack(&subscription, &delivery);
        assert_eq!(subscription.acks.commit().await.unwrap(), Offsets::single(1));
    }
    fill(&session, &topics.dead_letters, [1]).await;
    let mut letters = session.browse_dead_letters(&topics.dead_letters).await.unwrap();
    let (tag, _) = letters.next().await.unwrap().unwrap();
    letters.remove(&[tag]).await.unwrap();
    assert_eq!(session.count_dead_letters(&topics.dead_letters).await.unwrap(), 0);
    use_backlog(&session, &topics.backlog).await;

    lease.renew().await.unwrap();
    step_down((session, lease)).await;
}
