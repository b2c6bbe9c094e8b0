//! Single faults, placed by hand: the engine's answer to each, and the broker's own behaviour.

use std::time::Duration;

use relay_bridge::internals::broker::memory::{Flavor, MemoryBroker, WriteFault, WriteKind};
use relay_bridge::internals::broker::{BrokerError, Connector, LONGEST_WRITE, with_deadline};
use relay_bridge::internals::model::{Destination, DestinationKind, Message};
use tokio::time::sleep;

use super::runner::simulate;
use super::testbed::{CONVERSATIONS, Scenario, SimulatedTestbed};
use crate::faults::traffic::Transport;

const JUST_IN_TIME: Duration = LONGEST_WRITE.saturating_sub(Duration::from_millis(10));

fn scenario(flavor: Flavor) -> Scenario {
    Scenario {
        flavor,
        transport: Transport::Socket,
        latency: Duration::from_millis(2),
        window: 100,
    }
}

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
        WriteKind::Acknowledge,
        WriteKind::SaveState,
        WriteKind::Lease,
    ];
    let faults =
        [WriteFault::LoseRequest, WriteFault::LoseConfirmation, WriteFault::LandLate(JUST_IN_TIME)];
    for flavor in [Flavor::PartitionedLog, Flavor::Stream] {
        for (write, fault) in writes.iter().flat_map(|&write| faults.map(|fault| (write, fault))) {
            println!("{flavor:?}, {write:?}: {fault:?}");
            simulate(0, async {
                let mut testbed = SimulatedTestbed::start(scenario(flavor)).await;
                let leader = testbed.leader();
                testbed.replicas[leader].link().inject(write, fault);
                testbed.traffic.say(CONVERSATIONS * 2);
                testbed.command_to(0..CONVERSATIONS);
                testbed.judge().await.verdict.assert_guarantees_hold(0);
            });
        }
    }
}

#[test]
fn a_refused_event_becomes_a_dead_letter_and_the_others_go_on() {
    simulate(0, async {
        let mut testbed = SimulatedTestbed::start(scenario(Flavor::PartitionedLog)).await;
        let leader = testbed.leader();
        let publish = WriteKind::Publish(DestinationKind::Events);
        (testbed.replicas[leader].link()).inject(publish, WriteFault::Refuse);
        let refused = testbed.traffic.people[0].conversation.say("Too large");
        testbed.settle().await;
        testbed.traffic.say(CONVERSATIONS);

        let letters = testbed.broker.messages(&testbed.destinations().dead_letters);
        let bodies = Vec::from_iter(letters.into_iter().map(|letter| letter.message.body));
        assert_eq!(bodies, [refused.body]);
        // The checker has not heard of the refused event, so it would count a copy as altered.
        testbed.judge().await.verdict.assert_guarantees_hold(0);
    });
}
