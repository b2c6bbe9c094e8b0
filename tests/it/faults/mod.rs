//! The fault suite: two replicas of the real binary under load, struck by seeded faults.
//! `docs/guarantees.md` has the commands for the long run and for a replay.

mod checker;
mod fault;
mod world;

use std::time::Instant;

use self::checker::Verdict;
use self::fault::Deck;
use self::world::{Servers, Transport, World};
use crate::support::{Kind, on_every_broker};

on_every_broker!(nothing_is_lost_doubled_or_reordered);

/// What one transport goes through.
struct Leg {
    transport: Transport,
    faults: usize,
    events_per_fault: usize,
    commands_per_fault: usize,
}

fn setting(name: &str) -> Option<u64> {
    let value = std::env::var(name).ok()?;
    Some(
        value
            .parse()
            .unwrap_or_else(|_| panic!("{name} is not a number")),
    )
}

async fn nothing_is_lost_doubled_or_reordered(kind: Kind) {
    let (long, seed) = (
        setting("FAULTS_LONG") == Some(1),
        setting("FAULTS_SEED").unwrap_or(1),
    );
    let (faults, events_per_fault, commands_per_fault) = match long {
        true => ([50, 30, 20], 10_000, 1000),
        false if kind == Kind::Sqlite => ([4, 3, 3], 400, 100),
        false => ([2, 2, 1], 400, 100),
    };
    let faults = setting("FAULTS_PER_TRANSPORT").map_or(faults, |count| [count as usize; 3]);
    let transports = [Transport::Socket, Transport::Poll, Transport::Webhook];
    let legs = transports
        .into_iter()
        .zip(faults)
        .map(|(transport, faults)| Leg {
            transport,
            faults,
            events_per_fault,
            commands_per_fault,
        });

    // Three nodes of NATS cost little, so even the short run has them.
    let mut servers = Servers::start(kind, long || kind == Kind::Nats).await;
    let mut deck = Deck::new(seed, &servers);
    let (started, mut total) = (Instant::now(), Verdict::default());
    for leg in legs {
        let verdict = run(&leg, &mut servers, &mut deck).await;
        println!(
            "{kind:?}, seed {seed}, {:?}, {} faults: {verdict}",
            leg.transport, leg.faults
        );
        total += verdict;
    }
    println!(
        "{kind:?}, seed {seed}, in {:.0?}: {total}\n{}",
        started.elapsed(),
        deck.dealt()
    );
    total.assert_promises_kept(kind, faults.iter().sum());
}

async fn run(leg: &Leg, servers: &mut Servers, deck: &mut Deck) -> Verdict {
    let mut world = World::start(servers, leg.transport).await;
    for number in 0..leg.faults {
        let (fault, mut random) = deck.deal(number);
        println!(
            "{:?} {:?} {number}: {fault:?}",
            world.broker.kind, leg.transport
        );
        // Most of the load is on its way when the fault strikes. The rest comes while it lasts.
        let (early, late) = (leg.events_per_fault * 9 / 10, leg.events_per_fault / 10);
        world.command(leg.commands_per_fault).await;
        world.say_and_reach(early, random.usize(..early / 2)).await;
        fault
            .strike(&mut world, &mut random, |world| world.say(late))
            .await;
        world.settle().await;
    }
    world.judge().await
}
