//! Rolls the last release to this build under load. Both binaries are driven only as users do.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::join_all;
use relay_bridge::sim::{Effect, Fault, Route};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::faults::deployment::{Deployment, leader_of};
use crate::faults::traffic::Transport;
use crate::support::tools::{installed, run_blocking};
use crate::support::{
    Bridge, BridgeSetup, Kind, TEST_TIMEOUT, TestBroker, eventually, on_every_broker,
};

/// Indexes of people who get no commands from the steady load. Relay refuses the commands to the first, is
/// unavailable for the second, and performs those to the third but loses its answer.
const REFUSED: usize = 100;
const UNAVAILABLE: usize = 101;
const UNCONFIRMED: usize = 102;
const COMMANDS_EACH: usize = 10;

on_every_broker!(a_rolling_upgrade_loses_and_doubles_nothing);

async fn a_rolling_upgrade_loses_and_doubles_nothing(kind: Kind) {
    let released = match std::env::var_os("TEST_RELEASED_BINARY") {
        Some(path) => PathBuf::from(path),
        None => run_blocking(|| installed("released").join("relay-bridge")).await,
    };
    join_all(Transport::ALL.map(|transport| upgrade(kind, transport, &released))).await;
}

async fn upgrade(kind: Kind, transport: Transport, released: &Path) {
    let mut deployment = Deployment::new(TestBroker::shared(kind).await, transport);
    // The release sends a command once on RabbitMQ only if it has an id.
    deployment.traffic.anonymous_commands = kind != Kind::RabbitMq;
    let (old, new) = (deployment.setup().binary(released), deployment.current_setup());
    // The release does not see parked commands, so the leaders that park come last.
    let parking = new.clone().set("outbound.window", COMMANDS_EACH);
    let mut replicas = [old.lead().await, old.start()];
    deployment.deliver_to(&replicas);

    let letters = leave_dead_letters(&mut deployment, &old).await;
    fail_commands_to(UNAVAILABLE, Effect::status(503), &mut deployment).await;
    fail_commands_to(UNCONFIRMED, Effect::LoseResponse, &mut deployment).await;

    let rolled = CancellationToken::new();
    let load = async {
        while !rolled.is_cancelled() {
            // A backlog without end would starve a small machine's broker, and cost the lease.
            if deployment.traffic.sim.agent().counts().pending() < 30 {
                deployment.traffic.say(60);
                deployment.command(10).await;
            }
            sleep(Duration::from_millis(250)).await;
        }
    };
    let roll = async {
        // The lead goes from old to new, back to old as it may among three replicas, and to new.
        for (replica, setup) in [(1, &new), (0, &old), (1, &parking), (0, &parking)] {
            replace(&mut replicas, replica, setup).await;
        }
        rolled.cancel();
    };
    tokio::join!(load, roll);

    eventually("the release's commands to be parked", TEST_TIMEOUT, async || {
        let leader = leader_of(&replicas).await.ok()?;
        let parked = replicas[leader].status().await["commands_parked"].as_u64()?;
        (parked >= COMMANDS_EACH as u64).then_some(())
    })
    .await;
    deployment.traffic.sim.clear_faults();
    assert_eq!(new.dead_letter_ids().await, letters);
    new.output_of(&["dead-letters", "redrive", "--all"]).await;
    let verdict = deployment.judge(&mut replicas).await;
    println!("{kind:?}, {transport:?}: {verdict}");
    verdict.assert_guarantees_hold(0);
}

/// Stops a replica with SIGTERM, starts `setup` in its place, and lets the two work for a while.
async fn replace(replicas: &mut [Bridge; 2], replica: usize, setup: &BridgeSetup) {
    assert!(replicas[replica].terminate().await.success());
    replicas[1 - replica].wait_role("leader").await;
    replicas[replica].restart_with(setup);
    let ready = async || leader_of(replicas).await;
    eventually("both replicas", TEST_TIMEOUT, ready).await;
    sleep(Duration::from_secs(2)).await;
}

/// Returns the commands' numbers, once Relay has had one of them.
async fn fail_commands_to(
    person: usize,
    effect: Effect,
    deployment: &mut Deployment,
) -> Vec<usize> {
    let fault = Fault::new(Route::Send, effect)
        .conversation(&deployment.traffic.people[person].conversation);
    let fault = deployment.traffic.sim.inject(fault);
    let commands = std::iter::repeat_n(person, COMMANDS_EACH);
    let numbers = deployment.command_to(commands, None).await;
    eventually("a failed send", TEST_TIMEOUT, async || fault.hits() > 0).await;
    numbers
}

/// Returns their ids.
async fn leave_dead_letters(deployment: &mut Deployment, setup: &BridgeSetup) -> Vec<String> {
    for command in fail_commands_to(REFUSED, Effect::status(403), deployment).await {
        deployment.traffic.checker.commands.refused(command);
    }
    let count = deployment.traffic.checker.commands.least_sends();
    eventually("the dead letters", TEST_TIMEOUT, async || {
        Some(setup.dead_letter_ids().await).filter(|ids| ids.len() == count)
    })
    .await
}
