use futures_util::FutureExt;
use proptest::prelude::*;

use super::*;
use crate::bridge::outbound::command_record::CommandRecord;

fn add(
    schedule: &mut Schedule,
    number: u64,
    (agent, conversation): (&str, u64),
    batch: Option<&str>,
) {
    let queue = schedule.key(agent, QueueId::of_conversation(conversation, batch.is_some()));
    let command =
        QueuedCommand::new(number, &CommandRecord::with_body(""), ActionKind::Send, batch);
    schedule.add(&queue, command);
}

#[test]
fn a_backlog_starts_only_a_few_commands_and_holds_up_no_other_lane() {
    let writers = RecentWriters::default();
    let mut schedule = Schedule::new(&writers);
    (1..=1000).for_each(|number| add(&mut schedule, number, ("a", number), None));
    add(&mut schedule, 1001, ("a", 1001), Some("sale"));
    add(&mut schedule, 1002, ("b", 1), None);
    let tickets = Vec::from_iter(std::iter::from_fn(|| schedule.next()));
    let mut started = Vec::from_iter(tickets.iter().map(|ticket| ticket.number));
    started.sort();
    assert_eq!(started, Vec::from_iter((1..=32).chain([1001, 1002])));
}

#[test]
fn large_commands_that_hang_leave_memory_for_other_lanes() {
    let writers = RecentWriters::default();
    let mut schedule = Schedule::new(&writers);
    let record = CommandRecord::with_body(vec![0; 1 << 20]);
    let mut run = |agent, numbers: std::ops::Range<u64>| {
        for number in numbers {
            let queue = schedule.key(agent, QueueId::alone(number, false));
            schedule.add(&queue, QueuedCommand::new(number, &record, ActionKind::Send, None));
        }
        let started = std::iter::from_fn(|| {
            schedule.line_moved().now_or_never();
            schedule.next().inspect(|ticket| ticket.turn.leave_line())
        });
        started.count()
    };
    assert_eq!((run("a", 0..100), run("b", 100..200)), (11, 6));
    add(&mut schedule, 200, ("a", 1), None);
    assert_eq!(schedule.next().map(|small| small.number), Some(200));
}

#[test]
fn the_backlogs_of_many_agents_leave_memory_for_conversations_that_retry() {
    let writers = RecentWriters::default();
    let mut schedule = Schedule::new(&writers);
    for number in 0..100_000 {
        add(&mut schedule, number, (&(number / 100).to_string(), number), None);
    }
    let mut retrying = 0;
    while let Some(ticket) = schedule.next() {
        if &*ticket.queue.agent == "0" {
            retrying += 1;
            ticket.turn.leave_line();
            schedule.line_moved().now_or_never();
        }
    }
    assert_eq!(retrying, 100);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn each_command_runs_once_in_its_queues_order_or_is_cancelled(steps: Vec<(u8, u8)>) {
        let writers = RecentWriters::default();
        let mut schedule = Schedule::new(&writers);
        let (mut added, mut started, mut cancelled) = (Vec::new(), Vec::new(), Vec::new());
        let mut running: Vec<Ticket> = Vec::new();
        let drain = steps.iter().map(|_| (7, 0));
        for (number, (step, choice)) in (1..).zip(steps.iter().copied().chain(drain)) {
            let (conversation, batch) = (u64::from(choice % 12), (choice > 128).then_some("sale"));
            match step % 8 {
                0..4 => {
                    add(&mut schedule, number, ("a", conversation), batch);
                    added.push(number);
                }
                4 => {
                    let selection = Selection {
                        conversation: Some(conversation).filter(|_| choice % 5 > 0),
                        batch: batch.map(BatchId::of),
                        before: number,
                    };
                    schedule.cancel(&"a".into(), selection, |number| {
                        let may = running.iter().all(|ticket| ticket.number != number);
                        cancelled.extend(may.then_some(number));
                        may
                    });
                }
                _ if running.is_empty() => {}
                _ => schedule.finish(running.remove(usize::from(choice) % running.len())),
            }
            schedule.line_moved().now_or_never();
            while let Some(ticket) = schedule.next() {
                prop_assert!(running.iter().all(|other| other.queue != ticket.queue));
                started.push((ticket.queue.id, ticket.number));
                running.push(ticket);
            }
        }
        started.sort_by_key(|&(queue, _)| queue);
        prop_assert!(started.is_sorted());
        cancelled.extend(started.iter().map(|&(_, number)| number));
        cancelled.sort();
        prop_assert_eq!(cancelled, added);
        prop_assert!(schedule.agents().is_empty() && schedule.turns.is_empty());
    }
}
