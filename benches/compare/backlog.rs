//! What a long backlog costs, and how long a reply takes beside it. All settings are the defaults.

use std::time::{Duration, Instant};

use relay_bridge::sim::{Agent, Conversation, Effect, Fault, Generation, Options, Route};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::harness::Harness;
use crate::measure::{peak_mib, quantile};
use crate::support::{Bridge, Kind, Record, TEST_TIMEOUT, Testbed, Topic, eventually};

const COLUMNS: [&str; 7] = [
    "Case",
    "Read per second",
    "Reply ms, median",
    "Reply ms, worst",
    "Restart s",
    "Cancel s",
    "Peak MiB",
];
/// More than Relay's rate lets a case reach. A broadcast's other conversations do not exist.
const REAL_CONVERSATIONS: usize = 20_000;
/// Fewer than the room that the bridge leaves for replies in Relay's window.
const REPLIES: usize = 25;
const REPLY_EVERY: Duration = Duration::from_millis(100);
/// A slower step is given up, and shown with how far it came.
const LONGEST_STEP: Duration = Duration::from_secs(60);
const PUBLISH_AT_ONCE_BYTES: usize = 8 << 20;
const BATCH: &str = "sale";

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    /// One command for each conversation, as a batch.
    Batch,
    Broadcast,
    /// All for one conversation.
    Loop,
    /// A broadcast of large commands, which Relay never answers.
    Large,
}

struct Case {
    name: &'static str,
    shape: Shape,
    same_agent_replies: bool,
    /// Whether commands have a `message_id` on RabbitMQ.
    has_ids: bool,
}

#[rustfmt::skip]
const CASES: [Case; 4] = [
    Case { name: "a batch, and another agent's replies", shape: Shape::Batch, same_agent_replies: false, has_ids: true },
    Case { name: "a broadcast, and the same agent's replies", shape: Shape::Broadcast, same_agent_replies: true, has_ids: false },
    Case { name: "a loop, and replies in other conversations", shape: Shape::Loop, same_agent_replies: true, has_ids: false },
    Case { name: "200 kB each, behind a hanging Relay", shape: Shape::Large, same_agent_replies: false, has_ids: true },
];

struct Backlog {
    bed: Testbed,
    agent: Agent,
    commands: Topic,
    count: usize,
}

pub async fn measure(harness: &Harness<'_>) {
    harness.heading("Backlogs", &COLUMNS);
    for case in CASES.iter().filter(|case| harness.wants(case.name)) {
        measure_case(harness, case).await;
    }
}

async fn measure_case(harness: &Harness<'_>, case: &Case) {
    let has_ids = case.has_ids && harness.kind == Kind::RabbitMq;
    let mut backlog = Backlog::publish(harness, case.shape, has_ids).await;
    let mut bridge = backlog.bed.setup.start();
    let leads = |status: &Value| Some((status["role"] == "leader").into());
    watch(&bridge, leads, |leads| leads == 1).await;
    let (read, took) = backlog.wait_read(&bridge, 0).await;
    let read_rate = read as f64 / took.as_secs_f64();

    let replying = backlog.bed.sim.agents().remove(usize::from(!case.same_agent_replies));
    let mut delays = backlog.reply(&replying).await;
    let (median, worst) = (quantile(&mut delays, 0.5), quantile(&mut delays, 1.0));
    let first_peak = peak_mib(&bridge.process);
    assert_eq!(bridge.status().await["totals"]["commands_failed"], 0);

    assert!(bridge.terminate().await.success());
    let restarted = Instant::now();
    bridge.restart();
    let (read, _) =
        backlog.wait_read(&bridge, REPLIES * usize::from(case.same_agent_replies)).await;
    let restart = seconds(restarted.elapsed(), backlog.count.saturating_sub(read));

    let cancel = match case.shape {
        Shape::Batch => backlog.cancel(&bridge, "batch", BATCH).await,
        Shape::Loop => {
            let conversation = backlog.agent.conversation("person-0");
            backlog.cancel(&bridge, "conversation_id", conversation.id()).await
        }
        Shape::Broadcast | Shape::Large => "".into(),
    };
    let peak = first_peak.max(peak_mib(&bridge.process));
    let ids = match (harness.kind, has_ids) {
        (Kind::RabbitMq, true) => ", with `message_id`",
        (Kind::RabbitMq, false) => ", without `message_id`",
        _ => "",
    };
    println!(
        "| {}: {}{ids} | {read_rate:.0} | {median:.1} | {worst:.1} | {restart} | {cancel} | {peak:.0} |",
        backlog.count, case.name
    );
}

impl Backlog {
    /// No bridge is running yet.
    async fn publish(harness: &Harness<'_>, shape: Shape, has_ids: bool) -> Self {
        let options =
            Options { rate_limits: true, frugal: true, ..Options::quiet(Generation::Current) };
        let bed = Testbed::new(options, harness.new_prefix().await).with_agents(2);
        let (agent, mut commands) = (bed.sim.agent(), Topic::open(&bed.broker, "outbound").await);
        let (count, bytes) = match shape {
            Shape::Large => (harness.arguments.waiting.div_ceil(60), 200_000),
            _ => (harness.arguments.waiting, 80),
        };
        if shape == Shape::Large {
            bed.sim.inject(Fault::new(Route::Send, Effect::Hang).agent(&agent));
        }
        let (text, batch) = ("x".repeat(bytes), (shape == Shape::Batch).then_some(BATCH));
        let record = |number: usize| {
            let id = match if shape == Shape::Loop { 0 } else { number } {
                person @ ..REAL_CONVERSATIONS => {
                    agent.conversation(&format!("person-{person}")).id().into()
                }
                person => format!("00000000-0000-7000-8000-{person:012}"),
            };
            let command = json!({"agent": agent.handle(), "conversation_id": id, "text": text, "batch": batch});
            Record { id: has_ids.then(|| number.to_string()), ..Record::from(&command) }
        };
        let at_once = PUBLISH_AT_ONCE_BYTES / (bytes + 200);
        for first in (0..count).step_by(at_once) {
            commands.publish((first..count.min(first + at_once)).map(record)).await;
        }
        Self { bed, agent, commands, count }
    }

    /// Waits until each command is sent or counted as waiting. Relay has also had `replies` from
    /// the agent. Returns how many the bridge has read, and in what time.
    async fn wait_read(&self, bridge: &Bridge, replies: usize) -> (usize, Duration) {
        let read = |status: &Value| Some(waiting(status)? + self.agent.counts().sent - replies);
        watch(bridge, read, |read| read >= self.count).await
    }

    /// Answers people who have just written. Returns each delay from publish to Relay, in ms.
    async fn reply(&mut self, agent: &Agent) -> Vec<f64> {
        let people = (0..REPLIES).map(|number| agent.conversation(&format!("writer-{number}")));
        let (people, mut published) = (Vec::from_iter(people), Vec::new());
        for person in &people {
            person.say("Hello");
            agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap();
            let reply =
                json!({"agent": agent.handle(), "conversation_id": person.id(), "text": "Hi"});
            published.push(Instant::now());
            self.commands.publish([&reply]).await;
            sleep(REPLY_EVERY).await;
        }
        let mut delays = Vec::new();
        for (person, published) in people.iter().zip(published) {
            delays.push((first_send_to(person).await - published).as_secs_f64() * 1000.0);
        }
        delays
    }

    /// The time until every command has its result, but for one that has started.
    async fn cancel(&mut self, bridge: &Bridge, field: &str, value: &str) -> String {
        let cancel = json!({"action": "cancel", "agent": self.agent.handle(), field: value});
        self.commands.publish([&cancel]).await;
        let left =
            |status: &Value| Some((status["commands_parked"].as_u64()? as usize).saturating_sub(1));
        let (left, took) = watch(bridge, left, |left| left == 0).await;
        seconds(took, left)
    }
}

async fn first_send_to(person: &Conversation) -> Instant {
    let received = async || person.transcript().first().map(|sent| sent.received);
    eventually("a reply", TEST_TIMEOUT, received).await
}

fn waiting(status: &Value) -> Option<usize> {
    Some(status["commands_waiting"].as_u64()? as usize)
}

/// Reads a figure from `/status` until it is as wanted, or [`LONGEST_STEP`] is over.
async fn watch(
    bridge: &Bridge,
    figure: impl Fn(&Value) -> Option<usize>,
    is_wanted: impl Fn(usize) -> bool,
) -> (usize, Duration) {
    let started = Instant::now();
    loop {
        let (found, took) = (figure(&bridge.status().await), started.elapsed());
        if found.is_some_and(&is_wanted) || took > LONGEST_STEP {
            return (found.expect("the bridge does not answer"), took);
        }
        sleep(Duration::from_millis(20)).await;
    }
}

fn seconds(took: Duration, left: usize) -> String {
    match left {
        0 => format!("{:.1}", took.as_secs_f64()),
        _ => format!("over {}, with {left} left", took.as_secs()),
    }
}
