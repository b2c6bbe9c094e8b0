//! Tests `webhook register`, `list` and `delete`.

use relay_bridge::sim::{Generation, Options, Via};

use crate::support::command::run;
use crate::support::{Kind, TEST_TIMEOUT, TestBroker, Testbed};

async fn testbed(api_version: Generation, single_webhook: bool) -> Testbed {
    let options = Options { single_webhook, ..Options::quiet(api_version) };
    Testbed::new(options, TestBroker::shared(Kind::Sqlite).await)
}

#[tokio::test]
async fn a_webhook_is_registered_used_listed_and_deleted_on_every_api_version() {
    for (api_version, single) in [
        (Generation::Current, false),
        (Generation::Cursor, false),
        (Generation::After, false),
        (Generation::After, true),
    ] {
        let bed = testbed(api_version, single).await;
        let file = bed.write_secret("webhook", "whsec_c3RhbmQtaW4gdW50aWwgcmVnaXN0ZXJlZA==");
        let setup = bed.setup.clone().set("webhook.secret_file", file.display());
        let bridge = setup.lead().await;

        let register = format!("webhook register http://127.0.0.1:{} -y", bridge.webhook_port);
        let registered = run(&setup, &register).await.exits(0);
        let secret = registered.stdout.trim_end();
        assert!(secret.starts_with("whsec_") && !secret.contains(char::is_whitespace));
        assert!(!registered.stderr.contains(secret));
        bed.write_secret("webhook", secret);
        let agent = bed.sim.agent();
        agent.conversation("ana").say("hi");
        agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap();
        assert!(matches!(agent.events()[0].acknowledged, Some((_, Via::Webhook))));

        let listed = run(&setup, "webhook list --json").await.exits(0);
        assert!(!listed.stdout.contains(secret));
        let listed = &listed.json_lines()[0];
        assert_eq!(listed["url"], bridge.webhook_url());
        let delete = format!("webhook delete {}", listed["id"].as_str().unwrap());
        run(&setup, &delete).await.exits(0);
        assert_eq!(run(&setup, "webhook list").await.exits(0).stdout, "");
        (run(&setup, &delete).await.exits(1)).has_line(&["0 subscriptions"]);
    }
}

#[tokio::test]
async fn taking_events_from_a_socket_or_poll_needs_a_yes() {
    let register = "webhook register https://bridge.example";
    for api_version in [Generation::Current, Generation::Cursor] {
        let bed = testbed(api_version, false).await;
        (run(&bed.setup, register).await.exits(2))
            .has_line(&["warning:", "socket or poll"])
            .has_line(&["--yes"]);
        assert!(bed.sim.requests().iter().all(|it| it.method == "GET"));
    }
    let beside_the_poll = testbed(Generation::After, false).await;
    run(&beside_the_poll.setup, register).await.exits(0);
}

#[tokio::test]
async fn replacing_the_only_receiver_needs_a_yes_and_keeps_its_secret() {
    let bed = testbed(Generation::After, true).await;
    let register = async |rest| run(&bed.setup, &format!("webhook register {rest}")).await;
    register("https://old.example").await.exits(0);
    (register("https://new.example").await.exits(2)).has_line(&["replaces https://old.example"]);
    let moved = register("https://new.example --yes").await.exits(0);
    assert_eq!(moved.has_line(&["keeps the signing secret"]).stdout, "");
}

#[tokio::test]
async fn of_several_agents_one_is_named_and_its_secret_file_may_still_be_empty() {
    let bed = Testbed::on_sqlite().await.with_agents(2);
    let file = bed.write_secret("webhook", "");
    let setup = bed.setup.set("agents.1.webhook_secret_file", file.display());
    let register = async |rest| run(&setup, &format!("webhook register -y {rest}")).await;
    (register("https://bridge.example").await.exits(2)).has_line(&["--agent", "agent-2"]);
    (register("http://bridge.example --agent agent-2").await.exits(1)).has_line(&["public HTTPS"]);
    register("https://bridge.example --agent Agent-2").await.exits(0);
    let listed = run(&setup, "webhook list").await.exits(0);
    assert_eq!(listed.stdout.lines().count(), 1);
    listed.has_line(&["agent-2", "https://bridge.example/webhooks/relay/agent-2"]);
}
