//! Rotating a webhook secret while the bridge runs.

use relay_bridge::sim::WEBHOOK_SECRET;

use crate::support::command::lines_with;
use crate::support::{TEST_TIMEOUT, Testbed, eventually};

const NEXT_SECRET: &str = "whsec_dGhlIHNlY3JldCB0aGF0IGNvbWVzIG5leHQgaW4gbGluZQ==";

#[tokio::test]
async fn a_webhook_secret_is_rotated_through_its_file_and_costs_no_event() {
    let bed = Testbed::on_sqlite().await;
    let file = bed.write_secret("webhook", WEBHOOK_SECRET);
    let setup = bed.setup.clone().set("webhook.secret_file", file.display());
    let (bridge, agent) = (setup.lead().await, bed.sim.agent());
    let webhook = agent.add_webhook(&bridge.webhook_url(), WEBHOOK_SECRET).unwrap();
    bed.round_trip(&agent).await;

    let refused = r#"webhook_signatures_refused_total{agent="default"}"#;
    webhook.set_secrets(&[NEXT_SECRET]).unwrap();
    agent.conversation("ana").say("signed before the bridge knows how");
    bridge.wait_metric(refused, 1).await;
    bed.write_secret("webhook", NEXT_SECRET);
    assert_eq!(agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap().lost, 0);

    let failures = agent.counts().webhook_failures;
    webhook.set_secrets(&[WEBHOOK_SECRET]).unwrap();
    let stale = agent.conversation("ana").say("signed with the retired secret");
    eventually("a refusal", TEST_TIMEOUT, async || agent.counts().webhook_failures > failures)
        .await;
    assert!(!agent.is_acknowledged(&stale));
    assert_eq!(lines_with(&bridge.log(), &["webhooks are accepted again"]), 1);
}
