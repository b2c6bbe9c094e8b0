//! Forty agents over SCRAM and TLS, on a Kafka with ACLs and topics that someone else makes.

use relay_bridge::sim::{Generation, Options};

use super::status_of;
use crate::admin::page::rendered;
use crate::kafka::secured_server::SecuredKafka;
use crate::support::command::{lines_with, run};
use crate::support::{Kind, TEST_TIMEOUT, TestBroker, Testbed, Topic, eventually};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Kafka and Chromium"]
async fn a_revoked_token_is_named_everywhere_stops_no_other_and_heals_from_its_file() {
    let kafka = SecuredKafka::start().await;
    let port = kafka.server.port();
    // The test's own clients use the listener that the server's tools use.
    let inside = TestBroker::at(Kind::Kafka, Kind::Kafka.url([port + 1]));
    let bed = Testbed::new(Options::quiet(Generation::Current), inside).with_agents(40);
    let password = bed.write_secret("kafka", SecuredKafka::PASSWORD);
    let setup = bed
        .setup
        .clone()
        .env("RUST_LOG", "trace")
        .set("broker.url", format!("kafkas://127.0.0.1:{port}"))
        .set("broker.tls.ca_file", kafka.certificates.ca.display())
        .set("broker.username", SecuredKafka::USER)
        .set("broker.password_file", password.display())
        .set("broker.create", false)
        .set("kafka.sasl_mechanism", "SCRAM-SHA-512");

    let distrusting = setup.clone().set("broker.tls.ca_file", "");
    (run(&distrusting, "check").await.exits(1)).has_line(&["fix:", "broker.tls.ca_file"]);
    (run(&setup, "check").await.exits(1))
        .has_line(&["FAIL", ".events", "ACLs"])
        .has_line(&["fix:", "check --requirements"]);
    let requirements = run(&setup, "check --requirements").await.exits(0);
    kafka.run_script(&requirements.stdout).await;
    eventually("check to pass", TEST_TIMEOUT, async || match run(&setup, "check").await {
        passed if passed.status == 0 => Ok(()),
        failed => Err(failed),
    })
    .await;

    let (mut bridge, mut others) = (setup.lead().await, bed.sim.agents());
    for agent in &others {
        agent.wait_until(TEST_TIMEOUT, |counts| counts.sockets == 1).await.unwrap();
    }
    let revoked = others.remove(16);
    let next_token = revoked.rotate_token();
    revoked.conversation("ana").say("is anyone there?");
    bridge.wait_agent_state("agent-17", "blocked").await;
    (status_of(&setup, &bridge).await.exits(0)).has_line(&["agent-17", "blocked"]);
    let page = rendered(&format!("127.0.0.1:{}", bridge.admin_port)).await;
    assert!(page.contains("Agent agent-17") && page.contains("39 of 40 agents working"), "{page}");

    let answers = others.iter().map(|agent| {
        let person = agent.conversation("ana");
        person.say("hello");
        serde_json::json!({"agent": agent.handle(), "conversation_id": person.id(), "text": "hi"})
    });
    let answers: Vec<_> = answers.collect();
    Topic::open(&bed.broker, "outbound").await.publish(&answers).await;
    for agent in &others {
        agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap();
        agent.wait_sent(1, TEST_TIMEOUT).await.unwrap();
    }

    // The socket's close and the refused retry give different causes. The log must still report
    // one outage, so wait for both.
    let retried = async || bridge.status().await.to_string().contains("answered 401");
    eventually("a refused retry", TEST_TIMEOUT, retried).await;
    bed.write_secret("agent-17", &next_token);
    bridge.wait_metric(r#"events_published_total{agent="agent-17"}"#, 1).await;
    bridge.wait_agent_state("agent-17", "working").await;
    bed.round_trip(&revoked).await;
    assert!(bridge.terminate().await.success());
    assert_eq!(Topic::open(&bed.broker, "events").await.all().await.len(), 41);
    let log = bridge.log();
    for news in ["receiving has stopped", "receiving has recovered"] {
        assert_eq!(lines_with(&log, &[news, "agent-17"]), 1, "{log}");
    }
    assert!(!log.contains(SecuredKafka::PASSWORD) && !log.contains(&next_token));
}
