//! Single faults, placed by hand: the engine's answer to each, and the broker's own behaviour.

use std::time::Duration;

use relay_bridge::internals::broker::memory::{Flavor, MemoryBroker, WriteFault, WriteKind};
use relay_bridge::internals::broker::{BrokerError, Connector, LONGEST_WRITE, with_deadline};
use relay_bridge::internals::model::{Destination, DestinationKind, Message};
use tokio::time::{sleep, timeout};

use super::replica::Replica;
use super::runner::simulate;
use super::testbed::{CONVERSATIONS, DAY, FLAVORS, PARKED_WITHIN, Scenario, SimulatedTestbed};
use crate::support::{TEST_TIMEOUT, eventually};

const JUST_IN_TIME: Duration = LONGEST_WRITE.saturating_sub(Duration::from_millis(10));

#[tokio::test(start_paused = true)]
async fn each_write_fault_does_what_it_says() {
    let events = [Destination::new(DestinationKind::Events, "events")];
    for (fault, answer, stored, session_goes_on) in [
        (WriteFault::Delay(LONGEST_WRITE * 2), "confirmed", 1, true),
        (WriteFault::Refuse, "refused", 0, true),
        (WriteFault::Fail, "in doubt", 0, false),
        (WriteFault::LoseRequest, "in doubt", 0, true),
        (WriteFault::LoseConfirmation, "in doubt", 1, true),
        (WriteFault::LandLate(JUST_IN_TIME), "in doubt", 1, false),
        (WriteFault::LandLate(LONGEST_WRITE), "in doubt", 0, false),
    ] {
        let broker = MemoryBroker::new(Flavor::Stream);
        let client = broker.client();
        let connection = client.connect().await.unwrap();
        let session = connection.prepare(&events).await.unwrap().broker;
        client.link.inject(WriteKind::Publish(DestinationKind::Events), fault);
        let publish = || with_deadline(session.publish(&events[0], Message::default()));
        let answered = match publish().await {
            Ok(_) => "confirmed",
            Err(BrokerError::Refused(_)) => "refused",
            Err(_) => "in doubt",
        };
        sleep(LONGEST_WRITE * 2).await;
        let found = broker.messages(&events[0]).len();
        assert_eq!(
            (answered, found, publish().await.is_ok()),
            (answer, stored, session_goes_on),
            "{fault:?}"
        );
    }
}

#[test]
fn one_write_in_doubt_loses_and_doubles_nothing() {
    let writes = [
        WriteKind::Publish(DestinationKind::Events),
        WriteKind::Publish(DestinationKind::Results),
        WriteKind::Publish(DestinationKind::Backlog),
        WriteKind::RemoveBlob,
        WriteKind::Acknowledge,
        WriteKind::SaveState,
        WriteKind::Lease,
    ];
    let faults =
        [WriteFault::LoseRequest, WriteFault::LoseConfirmation, WriteFault::LandLate(JUST_IN_TIME)];
    for (flavor, window) in FLAVORS.into_iter().flat_map(|flavor| [(flavor, 8), (flavor, 100)]) {
        for (write, fault) in writes.iter().flat_map(|&write| faults.map(|fault| (write, fault))) {
            println!("{flavor:?}, {window}, {write:?}: {fault:?}");
            simulate(0, async {
                let scenario = Scenario { window, ..Scenario::usual(flavor) };
                let mut testbed = SimulatedTestbed::start(scenario).await;
                let leader = testbed.leader();
                testbed.replicas[leader].link().inject(write, fault);
                testbed.traffic.say(CONVERSATIONS * 2);
                testbed.command_to(0..CONVERSATIONS, None);
                testbed.judge().await;
            });
        }
    }
}

#[test]
fn a_refused_event_becomes_a_dead_letter_and_the_others_go_on() {
    simulate(0, async {
        let mut testbed = SimulatedTestbed::start(Scenario::usual(Flavor::PartitionedLog)).await;
        let leader = testbed.leader();
        let publish = WriteKind::Publish(DestinationKind::Events);
        (testbed.replicas[leader].link()).inject(publish, WriteFault::Refuse);
        let refused = testbed.traffic.people[0].conversation.say("Too large");
        testbed.settle().await;
        testbed.traffic.say(CONVERSATIONS);

        let letters = testbed.broker.messages(&testbed.destinations().dead_letters);
        let bodies = Vec::from_iter(letters.into_iter().map(|letter| letter.message.body));
        assert_eq!(bodies, [refused.body]);
        testbed.expected_dead_letters = 1;
        // The checker has not heard of the refused event, so it would count a copy as altered.
        testbed.judge().await;
    });
}

/// The successor is given commands whose bodies and order are those of the journal's last batch.
#[test]
fn keyless_commands_that_repeat_a_batch_just_acknowledged_are_sent() {
    for (seed, count) in (0..6).zip([1, 2, 3].into_iter().cycle()) {
        simulate(seed, async {
            let latency = Duration::from_millis(50);
            let scenario = Scenario { latency, ..Scenario::usual(Flavor::Queue) };
            let mut testbed = SimulatedTestbed::start(scenario).await;
            let (leader, agent) = (testbed.leader(), testbed.traffic.sim.agent());
            let repeat = |testbed: &mut SimulatedTestbed| {
                let copy = testbed.traffic.repeat_command().unwrap();
                testbed.publish(copy);
            };
            let first = testbed.traffic.write_command(0, None, true);
            testbed.publish(first);
            (1..count).for_each(|_| repeat(&mut testbed));
            let acknowledged = async {
                while testbed.broker.count_unacknowledged(&testbed.destinations().commands) > 0 {
                    sleep(Duration::from_millis(1)).await;
                }
            };
            timeout(TEST_TIMEOUT, acknowledged).await.unwrap();

            // The confirmation is on its way, and from now on the leader can save nothing.
            let link = testbed.replicas[leader].link();
            (0..100).for_each(|_| link.inject(WriteKind::SaveState, WriteFault::LoseRequest));
            (0..count).for_each(|_| repeat(&mut testbed));
            sleep(latency * 6).await;
            testbed.replicas[leader].crash();
            assert_eq!(agent.counts().sent, count);

            testbed.repair().await;
            testbed.judge().await;
            assert_eq!(agent.counts().sent, count * 2);
        });
    }
}

/// Were it left in a log, the commands after it would come again once their results had expired.
#[test]
fn a_command_that_waits_long_is_parked_and_sent_once_days_later() {
    for flavor in FLAVORS {
        simulate(0, async {
            let mut testbed = SimulatedTestbed::start(Scenario::usual(flavor)).await;
            testbed.stall(0, 3600);
            testbed.command_to(0..CONVERSATIONS, None);
            sleep(PARKED_WITHIN).await;
            assert_eq!(testbed.leader_metrics().commands_parked.get(), 1, "{flavor:?}");
            let commands = &testbed.destinations().commands;
            let is_taken = async || testbed.broker.count_unacknowledged(commands) == 0;
            eventually("the acknowledgement", Duration::from_secs(5), is_taken).await;

            testbed.replicas.iter().for_each(Replica::crash);
            sleep(DAY * 10).await;
            testbed.repair().await;
            let outcome = testbed.judge().await;
            assert_eq!((outcome.repeated_sends, outcome.verdict.results.doubled), (0, 0));
        });
    }
}
