//! What `check --requirements` prints is enough, and what is lacking is named.

use std::process::Command;

use futures_util::TryStreamExt;
use relay_bridge::internals::broker::{self, Detail, Offsets, ReplyTo, SeekPosition};
use relay_bridge::internals::config::{BrokerConfig, Secret};
use relay_bridge::internals::model::{Destination, Destinations};

use super::security::server_with;
use crate::contract::blobs::use_backlog;
use crate::contract::optional_backlog::{assert_runs_without_backlog, testbed};
use crate::contract::testbed::*;
use crate::support::diagnostics::{failed_checks, prepare};
use crate::support::tools::{installed, run_blocking, stdout_of};
use crate::support::{Kind, Server};

/// A server with the printed permissions, less the lines in `withheld`, and the printed streams.
async fn provisioned(create: bool, withheld: &[&str]) -> (Server, BrokerConfig) {
    provisioned_for(&Destinations::under("relay").all(), create, withheld).await
}

async fn provisioned_for(
    destinations: &[Destination],
    create: bool,
    withheld: &[&str],
) -> (Server, BrokerConfig) {
    let mut config = BrokerConfig::from_url("nats://127.0.0.1", "relay").unwrap();
    config.create = create;
    let script = broker::requirements(&config, destinations).unwrap();
    let permissions = script.lines().filter_map(|line| line.strip_prefix("#   "));
    let permissions = permissions.filter(|line| !withheld.contains(&line.trim().trim_matches('"')));
    let (server, addressed) = server_with(&format!(
        "authorization {{ users: [\n{{ user: admin, password: admin }}\n\
         {{ user: bridge, password: bridge\n{}\n}} ] }}",
        Vec::from_iter(permissions).join("\n")
    ))
    .await;
    config.servers = addressed.servers;
    (config.username, config.password) = (Some("bridge".into()), Some(Secret::new("bridge")));

    if !create {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-ec", &script]).env_clear();
        shell.env("HOME", server.dir()).env("NATS_URL", server.url());
        shell.envs([("NATS_USER", "admin"), ("NATS_PASSWORD", "admin"), ("REPLICAS", "1")]);
        run_blocking(move || stdout_of(shell.env("PATH", installed("nats-cli")))).await;
    }
    (server, config)
}

async fn check_failures(config: &BrokerConfig) -> Vec<String> {
    let problems = failed_checks(config).await.into_iter();
    problems.map(|problem| problem.cause).collect()
}

#[tokio::test]
#[ignore = "needs NATS and its command-line tool"]
async fn the_printed_requirements_suffice() {
    for create in [false, true] {
        let (_server, config) = provisioned(create, &[]).await;
        let names = &config.destinations;
        assert_eq!(check_failures(&config).await, [""; 0]);
        let prepared = prepare(&config).await;
        assert_eq!(prepared.warnings, []);
        let session = prepared.broker;

        let mut lease = session.lease("holder").await.unwrap();
        lease.acquire().await.unwrap();
        session.save_state("key", "value".into()).await.unwrap();
        assert_eq!(session.load_state().await.unwrap().values.len(), 1);
        for destination in &names.required() {
            fill(&session, destination, 0..2).await;
        }
        for queue in [&names.commands, &names.inbox] {
            let mut subscription = session.consume(queue, 10).await.unwrap();
            let delivery = next(&mut subscription.deliveries).await;
            ack(&subscription, &delivery);
            subscription.acks.commit().await.unwrap();
        }
        for destination in [&names.events, &names.results] {
            let mut watcher = session.watch(destination).await.unwrap();
            fill(&session, destination, [2]).await;
            let position = SeekPosition::At(next(&mut watcher).await.time.unwrap());
            let log = session.log().unwrap();
            let (from, until) =
                (log.offsets(destination, position).await.unwrap(), Offsets::single(9));
            let found = log.read(destination, &from, &until, Detail::Whole).await.unwrap();
            assert_eq!(numbers(&found.try_collect::<Vec<_>>().await.unwrap()), [2]);
        }
        let mut letters = session.browse_dead_letters(&names.dead_letters).await.unwrap();
        let (tag, _) = letters.next().await.unwrap().unwrap();
        letters.remove(&[tag, tag]).await.unwrap();
        assert_eq!(session.count_dead_letters(&names.dead_letters).await.unwrap(), 1);
        use_backlog(&session, &names.backlog).await;
        lease.release().await.unwrap();
        assert!(waits(session.failed()).await);
    }
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_missing_permission_is_named() {
    let (_server, config) = provisioned(true, &["relay.dead-letters"]).await;
    let session = open(&config).await.unwrap();
    let expected = "the NATS user may not publish to `relay.dead-letters`";
    assert_eq!(check_failures(&config).await, [expected]);
    let denied =
        setup_problem(soon(session.publish(&config.destinations.dead_letters, message(1))).await);
    assert!(denied.cause.contains("relay.dead-letters"), "{denied}");
    assert!(denied.fix.contains("--requirements"));

    for subject in ["$JS.API.STREAM.CREATE.RELAY_INBOX", "$JS.API.INFO", "_INBOX.>"] {
        let (_server, config) = provisioned(true, &[subject]).await;
        let denied = setup_problem(open(&config).await);
        assert!(denied.cause.contains(subject.trim_end_matches('>')), "{denied}");
    }
}

#[tokio::test]
#[ignore = "needs NATS and its command-line tool"]
async fn a_user_who_may_not_use_the_backlog_runs_without_it() {
    let names = Destinations::under("relay");
    let (before, all) = (names.required(), names.all());
    for (destinations, create, lacking) in [
        (&before, false, "relay.backlog"),
        (&before, true, "$JS.API.STREAM.CREATE.RELAY_BACKLOG"),
        (&all, false, "relay.backlog"),
        (&all, false, "$JS.API.STREAM.INFO.RELAY_BACKLOG"),
        (&all, false, "$JS.API.STREAM.MSG.GET.RELAY_BACKLOG"),
        (&all, false, "$JS.API.STREAM.MSG.DELETE.RELAY_BACKLOG"),
    ] {
        let (server, _) = provisioned_for(destinations, create, &[lacking]).await;
        let url = format!("nats://bridge:bridge@127.0.0.1:{}", server.port());
        let mut bed = testbed(Kind::Nats, &url, "relay");
        bed.setup = bed.setup.set("broker.create", create);
        assert_runs_without_backlog(&bed, lacking).await;
    }
}

#[tokio::test]
#[ignore = "needs NATS"]
async fn a_reply_that_is_not_permitted_costs_nothing_else() {
    let user = r#"{ user: a, password: a, permissions { publish { deny: "_INBOX.>" } } }"#;
    let lines = format!("authorization {{ users: [{user}] }}\nno_auth_user: a");
    let (_server, config) = server_with(&lines).await;
    let session = open(&config).await.unwrap();
    let sender = ReplyTo { address: "_INBOX.sender".into(), correlation_id: None };
    session.reply(&sender, message(1)).await;
    fill(&session, &config.destinations.results, [1]).await;
    assert!(waits(session.failed()).await);
}
