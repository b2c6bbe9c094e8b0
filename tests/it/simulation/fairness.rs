//! Who waits for whom, with default settings and Relay's rate limits. The clock is paused, so the
//! times are the scheduler's own.

use std::iter::repeat_n;
use std::ops::Range;
use std::time::Duration;

use relay_bridge::internals::broker::memory::Flavor;
use relay_bridge::internals::model::Message;
use relay_bridge::sim::{Agent, Effect, Fault, Route};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::runner::simulate;
use super::testbed::{FLAVORS, Scenario, SimulatedTestbed};
use crate::faults::traffic::Selection;
use crate::support::{TEST_TIMEOUT, eventually};

const AT_ONCE: Duration = Duration::from_millis(100);
/// The span of Relay's limits.
const SPAN: Duration = Duration::from_secs(10);
const SALE: &str = "sale";
/// Of the testbed's people, these two write to the agent that has the backlog. All of the
/// testbed's people have just written.
const ANA: usize = 0;
const BO: usize = 3;
/// This one writes to another agent.
const CY: usize = 1;

struct Bot {
    testbed: SimulatedTestbed,
    /// The one that has the backlog.
    agent: Agent,
    queued: usize,
}

/// Runs `test`, which must not meet Relay's rate limits.
fn run(flavor: Flavor, test: impl AsyncFnOnce(Bot)) {
    println!("{flavor:?}");
    simulate(0, async {
        let testbed = SimulatedTestbed::start(Scenario::usual(flavor)).await;
        let agent = testbed.traffic.sim.agent();
        test(Bot { testbed, agent: agent.clone(), queued: 0 }).await;
        assert_eq!(agent.counts().rate_limited, 0, "429s");
    });
}

impl Bot {
    /// New people of the busy agent, who have not written.
    fn strangers(&mut self, count: usize) -> Range<usize> {
        let first = self.testbed.traffic.people.len();
        (0..count).for_each(|_| _ = self.testbed.traffic.add_person(&self.agent));
        first..first + count
    }

    fn send(&mut self, person: usize, batch: Option<&'static str>) -> usize {
        let command = self.testbed.traffic.write_command(person, batch, true);
        let number = command.number;
        self.testbed.publish(command);
        number
    }

    /// Publishes a command to each of the busy agent's `people`, and waits until all are read.
    async fn queue(&mut self, people: impl Iterator<Item = usize>, batch: Option<&'static str>) {
        self.queued += people.map(|person| self.send(person, batch)).count();
        self.wait_read(self.queued).await;
    }

    /// How many of the busy agent's commands the leader has sent, or counts as waiting.
    fn read(&mut self) -> usize {
        let metrics = &self.testbed.leader_metrics().agents()[self.agent.handle()];
        metrics.commands_waiting.get() as usize + metrics.commands_sent.get() as usize
    }

    async fn wait_read(&mut self, count: usize) {
        eventually("the bridge to read ahead", SPAN, async || match self.read() {
            read if read >= count => Ok(()),
            read => Err(read),
        })
        .await;
    }

    async fn write_as(&mut self, person: usize) {
        self.testbed.traffic.say_as(person);
        self.agent.wait_acknowledged(SPAN).await.unwrap();
    }

    /// How long after `since` Relay gets the command.
    async fn delay_of(&self, person: usize, number: usize, since: Instant) -> Duration {
        let conversation = &self.testbed.traffic.people[person].conversation;
        let sent = eventually("a send", TEST_TIMEOUT, async || {
            conversation.transcript().into_iter().find(|sent| sent.text == number.to_string())
        });
        sent.await.received - since.into_std()
    }

    async fn assert_sent_at_once(&mut self, person: usize) {
        let (published, number) = (Instant::now(), self.send(person, None));
        let delay = self.delay_of(person, number, published).await;
        assert!(delay <= AT_ONCE, "a reply took {delay:?}");
    }

    /// Tries at many points of Relay's window.
    async fn assert_replies_go_at_once(&mut self, person: usize) {
        for _ in 0..12 {
            self.assert_sent_at_once(person).await;
            sleep(Duration::from_millis(1300)).await;
        }
    }

    fn sent_to(&self, people: Range<usize>) -> usize {
        let people = self.testbed.traffic.people[people].iter();
        people.map(|person| person.conversation.transcript().len()).sum()
    }

    /// Sends a second to each group of people, over three of Relay's spans. It begins once the
    /// first burst has evened out, and far from the edge of a span.
    async fn rates<const N: usize>(&self, groups: [Range<usize>; N]) -> [f64; N] {
        sleep(SPAN * 7 / 2).await;
        let before = groups.map(|people| (self.sent_to(people.clone()), people));
        sleep(SPAN * 3).await;
        before.map(|(sent, people)| (self.sent_to(people) - sent) as f64 / (SPAN * 3).as_secs_f64())
    }

    /// Publishes a command that the checker does not know.
    fn publish_unchecked(&self, command: &Value) {
        let message = Message { body: command.to_string().into(), ..Message::default() };
        self.testbed.broker.append(&self.testbed.destinations().commands, message);
    }

    async fn result_of(&self, correlation_id: &str) -> Value {
        let label = format!(r#""correlation_id":"{correlation_id}""#);
        eventually("a result", SPAN, async || {
            let results = self.testbed.broker.messages(&self.testbed.destinations().results);
            let mut bodies = results.iter().map(|it| str::from_utf8(&it.message.body).unwrap());
            bodies.find(|body| body.contains(&label)).map(|it| serde_json::from_str(it).unwrap())
        })
        .await
    }

    /// Cancels all `queued` commands that are unsent, and lets the checker judge.
    async fn cancel_and_judge(mut self, person: usize, selection: Selection, queued: usize) {
        let cancel = self.testbed.traffic.write_cancel(person, selection);
        let number = cancel.number.to_string();
        self.testbed.publish(cancel);
        let result = self.result_of(&number).await;
        let sent = self.agent.counts().sent;
        assert_eq!(result["response"]["cancelled"], queued - sent);
        let outcome = self.testbed.judge().await;
        assert_eq!(outcome.verdict.cancels.cancelled, queued - sent);
        assert_eq!(self.agent.counts().sent, sent);
    }
}

#[test]
fn a_broadcast_of_30_000_delays_no_other_agent() {
    run(Flavor::PartitionedLog, async |mut bot| {
        let people = bot.strangers(30_000);
        bot.queue(people, None).await;
        bot.assert_replies_go_at_once(CY).await;
    });
}

#[test]
fn a_broadcast_of_9_000_delays_no_reply_and_gets_the_rate_that_is_left() {
    for (flavor, batch) in [(Flavor::Stream, None), (Flavor::Queue, Some(SALE))] {
        run(flavor, async |mut bot| {
            let people = bot.strangers(9_000);
            bot.queue(people.clone(), batch).await;
            let newcomer = bot.strangers(1).start;
            bot.write_as(newcomer).await;
            bot.assert_replies_go_at_once(newcomer).await;
            let [rate] = bot.rates([people]).await;
            assert!((26.0..=27.5).contains(&rate), "{rate} a second");
        });
    }
}

#[test]
fn a_loop_of_12_000_delays_no_other_conversation_and_a_cancel_ends_it() {
    run(Flavor::Queue, async |mut bot| {
        bot.queue(repeat_n(ANA, 12_000), None).await;
        let stranger = bot.strangers(1).start;
        bot.assert_replies_go_at_once(BO).await;
        bot.assert_replies_go_at_once(stranger).await;
        let queued = 12_000 + bot.sent_to(BO..BO + 1) + bot.sent_to(stranger..stranger + 1);
        bot.cancel_and_judge(ANA, Selection::Conversation, queued).await;
    });
}

#[test]
fn large_commands_behind_a_hanging_relay_delay_no_other_agent() {
    run(Flavor::Queue, async |mut bot| {
        let hang = Fault::new(Route::Send, Effect::Hang).agent(&bot.agent);
        bot.testbed.traffic.sim.inject(hang);
        let parts = json!([{"type": "text", "value": "x".repeat(200_000)}]);
        for person in bot.strangers(100) {
            let id = bot.testbed.traffic.people[person].conversation.id();
            let agent = bot.agent.handle();
            bot.publish_unchecked(&json!({"agent": agent, "conversation_id": id, "parts": parts}));
        }
        bot.wait_read(100).await;
        bot.assert_replies_go_at_once(CY).await;
        assert!(bot.testbed.leader_metrics().commands_parked.get() > 0);
    });
}

#[test]
fn a_cancel_ends_a_batch_that_waits_for_the_rate() {
    for flavor in FLAVORS {
        run(flavor, async |mut bot| {
            let people = bot.strangers(3_000);
            bot.queue(people, Some(SALE)).await;
            sleep(SPAN / 2).await;
            bot.cancel_and_judge(ANA, Selection::Batch(SALE), 3_000).await;
        });
    }
}

/// The successor must know who has written, and that Relay still counts the last leader's sends.
fn replies_go_first_after(lose_leader: impl AsyncFn(&SimulatedTestbed, usize)) {
    for (flavor, batch) in FLAVORS.into_iter().zip([None, Some(SALE), None]) {
        run(flavor, async |mut bot| {
            let people = bot.strangers(3_000);
            bot.queue(people, batch).await;
            let newcomer = bot.strangers(1).start;
            sleep(SPAN).await;
            bot.write_as(newcomer).await;
            sleep(Duration::from_millis(2500)).await;
            let leader = bot.testbed.leader();
            lose_leader(&bot.testbed, leader).await;
            let has_read = async || bot.testbed.leader() != leader && bot.read() > 2_000;
            eventually("the takeover", SPAN * 2, has_read).await;
            sleep(Duration::from_secs(1)).await;
            bot.assert_replies_go_at_once(newcomer).await;
        });
    }
}

#[test]
fn replies_go_first_after_a_crash() {
    replies_go_first_after(async |testbed, leader| testbed.replicas[leader].crash());
}

#[test]
fn replies_go_first_after_a_handover() {
    replies_go_first_after(async |testbed, leader| testbed.replicas[leader].stop().await);
}

#[test]
fn a_person_who_writes_gets_what_waits_for_them_unless_it_is_a_batch() {
    run(Flavor::Stream, async |mut bot| {
        let people = bot.strangers(3_000);
        bot.queue(people, None).await;
        let last = bot.strangers(1).start;
        let [_, unmarked] = [Some(SALE), None].map(|batch| bot.send(last, batch));
        sleep(SPAN).await;
        assert_eq!(bot.sent_to(last..last + 1), 0);

        let wrote = Instant::now();
        bot.write_as(last).await;
        let delay = bot.delay_of(last, unmarked, wrote).await;
        assert!(delay <= AT_ONCE * 3, "{delay:?}");
        sleep(SPAN).await;
        assert_eq!(bot.sent_to(last..last + 1), 1);
    });
}

#[test]
fn replies_that_could_take_the_whole_rate_leave_a_tenth() {
    for batch in [None, Some(SALE)] {
        run(Flavor::Stream, async |mut bot| {
            let (silent, waiting) = (bot.strangers(1_000), bot.strangers(100));
            for person in waiting.clone() {
                bot.write_as(person).await;
            }
            bot.queue(silent.clone(), batch).await;
            bot.queue(waiting.clone().cycle().take(2_500), None).await;
            let [broadcast, replies] = bot.rates([silent, waiting]).await;
            assert!(broadcast >= 2.5 && replies >= 24.0, "{broadcast} and {replies} a second");
        });
    }
}

#[test]
fn a_backlog_for_people_who_have_all_just_written_delays_no_new_reply() {
    for (conversations, each) in [(2_000, 1), (40, 50)] {
        run(Flavor::Stream, async |mut bot| {
            let people = bot.strangers(conversations);
            people.clone().for_each(|person| bot.testbed.traffic.say_as(person));
            bot.agent.wait_acknowledged(SPAN).await.unwrap();
            bot.queue(people.flat_map(|person| repeat_n(person, each)), None).await;
            sleep(Duration::from_secs(1)).await;
            for newcomer in bot.strangers(12) {
                bot.write_as(newcomer).await;
                bot.assert_sent_at_once(newcomer).await;
                sleep(Duration::from_millis(1300)).await;
            }
        });
    }
}

#[test]
fn a_cancel_ends_all_of_a_batch_that_a_revoked_token_has_held_up() {
    run(Flavor::Stream, async |mut bot| {
        bot.agent.revoke_token();
        let people = bot.strangers(1_000);
        bot.queue(people, Some(SALE)).await;
        sleep(SPAN * 3).await;
        let agent = bot.agent.handle();
        let cancel =
            json!({"action": "cancel", "agent": agent, "batch": SALE, "correlation_id": "c"});
        bot.publish_unchecked(&cancel);
        // One may be in flight just then.
        let cancelled = bot.result_of("c").await["response"]["cancelled"].as_u64().unwrap();
        assert!(cancelled >= 999, "{cancelled}");
        bot.agent.restore_token();
        sleep(SPAN * 9).await;
        assert_eq!(bot.agent.counts().sent as u64, 1_000 - cancelled);
    });
}

#[test]
fn conversations_take_turns_and_a_batch_waits_for_them() {
    run(Flavor::Stream, async |mut bot| {
        let (bulk, early, late) = (bot.strangers(1_000), bot.strangers(100), bot.strangers(100));
        bot.queue(bulk.clone(), Some(SALE)).await;
        bot.queue(early.clone().flat_map(|person| repeat_n(person, 20)), None).await;
        bot.queue(late.clone().cycle().take(1_000), None).await;
        let [bulk, early, late] = bot.rates([bulk, early, late]).await;
        assert!(bulk <= 3.0 && early.min(late) >= 10.0, "{bulk}, {early} and {late} a second");
    });
}

#[test]
fn an_unmarked_command_overtakes_a_batch_in_its_conversation() {
    for flavor in FLAVORS {
        run(flavor, async |mut bot| {
            bot.queue(repeat_n(ANA, 40), Some(SALE)).await;
            for _ in 0..3 {
                sleep(SPAN + Duration::from_millis(700)).await;
                bot.assert_sent_at_once(ANA).await;
            }
            assert!((25..40).contains(&bot.sent_to(ANA..ANA + 1)));
            bot.testbed.judge().await;
        });
    }
}

#[test]
fn a_request_does_not_wait_for_a_broadcast() {
    run(Flavor::Stream, async |mut bot| {
        let people = bot.strangers(3_000);
        bot.queue(people, None).await;
        sleep(SPAN).await;
        let (agent, asked) = (bot.agent.handle(), Instant::now());
        let path = "/v1/chats?limit=1";
        let request =
            json!({"action": "request", "agent": agent, "path": path, "correlation_id": "r"});
        bot.publish_unchecked(&request);
        assert_eq!(bot.result_of("r").await["status"], "sent");
        assert!(asked.elapsed() <= AT_ONCE * 2, "{:?}", asked.elapsed());
    });
}

#[test]
fn a_revoked_token_holds_up_no_other_agent() {
    run(Flavor::Stream, async |mut bot| {
        bot.agent.revoke_token();
        let people = bot.strangers(1_000);
        bot.queue(people.cycle().take(11_000), None).await;
        bot.assert_replies_go_at_once(CY).await;
        assert_eq!(bot.agent.counts().sent, 0);
        bot.agent.restore_token();
        bot.agent.wait_until(TEST_TIMEOUT, |counts| counts.sent >= 500).await.unwrap();
    });
}

/// More conversations wait than Relay's window has room for.
#[test]
fn a_retry_after_of_an_hour_holds_up_no_other_conversation() {
    run(Flavor::PartitionedLog, async |mut bot| {
        let refuse = Fault::new(Route::Send, Effect::retry_after(429, 3600));
        let refused = bot.testbed.traffic.sim.inject(refuse);
        let people = bot.strangers(600);
        bot.queue(people.cycle().take(11_000), None).await;
        eventually("each first attempt", SPAN * 4, async || refused.hits() == 600).await;
        refused.clear();
        let stranger = bot.strangers(1).start;
        bot.assert_replies_go_at_once(ANA).await;
        bot.assert_replies_go_at_once(stranger).await;
    });
}
