//! A simulator, a broker and a leading bridge, with clients for commands and results.

use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use relay_bridge::sim::{
    Agent, Conversation, Effect, Fault, Generation, Injected, Options, Route, Sim,
};
use serde_json::{Value, json};
use url::Url;

use crate::support::{
    Bridge, BridgeSetup, Kind, Proxy, Record, TEST_TIMEOUT, TestBroker, Topic, eventually,
};

/// Relay performs the request, and no answer comes.
pub const UNANSWERED: Effect = Effect::Delay(Duration::from_secs(600));

pub struct OutboundTestbed {
    pub bridge: Bridge,
    pub sim: Sim,
    pub agent: Agent,
    pub broker: TestBroker,
    pub setup: BridgeSetup,
    pub commands: Topic,
    /// Which numbers `publish_numbered` gives a `message_id` on RabbitMQ.
    pub has_id: fn(usize) -> bool,
    results: Topic,
    results_read: Vec<Value>,
}

impl OutboundTestbed {
    pub async fn start(kind: Kind) -> Self {
        Self::on(TestBroker::shared(kind).await).await
    }

    pub async fn on(broker: TestBroker) -> Self {
        Self::new(broker, Options::quiet(Generation::Current), |_, setup| setup).await
    }

    pub async fn with_window(broker: TestBroker, window: usize) -> Self {
        let options = Options::quiet(Generation::Current);
        Self::new(broker, options, |_, setup| setup.set("outbound.window", window)).await
    }

    /// On the shared RabbitMQ, through a link that the test can break.
    pub async fn behind_a_proxy() -> (Self, Proxy) {
        let broker = TestBroker::shared(Kind::RabbitMq).await;
        let mut url: Url = broker.url.parse().unwrap();
        let proxy = Proxy::to(url.port().unwrap()).await;
        url.set_port(Some(proxy.port())).unwrap();
        let through_proxy = |_: &Sim, setup: BridgeSetup| setup.set("broker.url", url);
        let options = Options::quiet(Generation::Current);
        (Self::new(broker, options, through_proxy).await, proxy)
    }

    pub async fn against(options: Options) -> Self {
        Self::new(TestBroker::shared(Kind::Sqlite).await, options, |_, setup| setup).await
    }

    /// The bridge paces itself only if the simulator has rate limits.
    pub async fn new(
        broker: TestBroker,
        options: Options,
        adjust: impl FnOnce(&Sim, BridgeSetup) -> BridgeSetup,
    ) -> Self {
        let pace = options.rate_limits;
        let sim = Sim::start(options).unwrap();
        let setup = adjust(&sim, BridgeSetup::new(&sim, &broker).set("outbound.pace", pace));
        Self {
            bridge: setup.lead().await,
            commands: Topic::open(&broker, "outbound").await,
            results: Topic::open(&broker, "results").await,
            has_id: |_| true,
            results_read: Vec::new(),
            agent: sim.agent(),
            sim,
            broker,
            setup,
        }
    }

    /// New clients, after the broker has restarted or a destination was made anew.
    pub async fn reconnect(&mut self) {
        self.commands = Topic::open(&self.broker, "outbound").await;
        self.results = Topic::open(&self.broker, "results").await;
        if self.broker.kind != Kind::RabbitMq {
            self.results_read.clear();
        }
    }

    pub fn people(&self, count: usize) -> Vec<Conversation> {
        let person = |number| self.agent.conversation(&format!("person-{number}"));
        (0..count).map(person).collect()
    }

    /// Applies `effect` to the sends to one person.
    pub fn fail_sends_to(&self, person: &Conversation, effect: Effect) -> Injected {
        self.sim.inject(Fault::new(Route::Send, effect).conversation(person))
    }

    /// Publishes the numbers to `people` in turn, each as a text and its `correlation_id`.
    /// They have no key.
    pub async fn publish_numbered(&mut self, people: &[Conversation], numbers: Range<usize>) {
        let has_id = |number| self.broker.kind == Kind::RabbitMq && (self.has_id)(number);
        let record = |number: usize| {
            let (id, text) = (people[number % people.len()].id(), number.to_string());
            let command = json!({"conversation_id": id, "text": text, "correlation_id": text});
            Record { id: has_id(number).then_some(text), ..Record::from(&command) }
        };
        let records: Vec<_> = numbers.map(record).collect();
        self.commands.publish(records).await;
    }

    /// Waits for the results of the numbers below `count`. Each must have arrived once, in order.
    pub async fn assert_dealt(&mut self, people: &[Conversation], count: usize) {
        let number = |result: &Value| result["correlation_id"].as_str()?.parse::<usize>().ok();
        let distinct = |all: &[Value]| all.iter().filter_map(number).collect::<HashSet<_>>().len();
        let repeats_results = self.broker.kind == Kind::RabbitMq;
        let results = self.results_until(|all| distinct(all) == count).await;
        let results: Vec<_> = results.iter().filter(|one| number(one).is_some()).collect();
        assert_eq!(results.iter().find(|one| one["status"] != "sent"), None);
        assert!(results.len() == count || repeats_results, "{}", results.len());
        for (seat, person) in people.iter().enumerate() {
            let share = (seat..count).step_by(people.len()).map(|n| n.to_string());
            assert_eq!(texts(person), share.collect::<Vec<_>>());
        }
        assert_eq!(self.agent.violations(), [""; 0]);
    }

    pub async fn results_until(&mut self, done: impl Fn(&[Value]) -> bool) -> &[Value] {
        eventually("results", TEST_TIMEOUT, async || {
            let read = self.results.stream(|result| self.results_read.push(result.json()));
            read.await.map_err(|error| error.to_string())?;
            let so_far =
                || format!("{} so far; {:?}", self.results_read.len(), self.agent.counts());
            done(&self.results_read).then_some(()).ok_or_else(so_far)
        })
        .await;
        &self.results_read
    }

    pub async fn results(&mut self, at_least: usize) -> &[Value] {
        self.results_until(|all| all.len() >= at_least).await
    }

    /// Publishes one command, and returns the next result.
    pub async fn ask(&mut self, command: impl ToString) -> Value {
        let before = self.results(0).await.len();
        self.commands.publish([&command]).await;
        self.results(before + 1).await[before].clone()
    }

    pub async fn performed(&mut self, command: impl ToString) -> Value {
        let result = self.ask(command).await;
        assert_eq!(result["status"], "sent", "{result}");
        result
    }

    /// The error code of a command that must fail.
    pub async fn refused(&mut self, command: impl ToString) -> String {
        let result = self.ask(command).await;
        assert_eq!(result["status"], "failed", "{result}");
        result["error"]["code"].as_str().unwrap().to_owned()
    }

    pub async fn dead_letters(&self) -> Vec<Record> {
        let mut letters = Topic::open(&self.broker, "dead-letters").await;
        letters.all().await.to_vec()
    }

    /// Waits for as long as sending goes on.
    pub async fn wait_sent(&self, count: usize) {
        let mut sent = self.agent.counts().sent;
        while sent < count {
            let step = count.min(sent + 100);
            let further = self.agent.wait_until(TEST_TIMEOUT, move |all| all.sent >= step);
            sent = further.await.unwrap().sent;
        }
    }

    /// Waits until the bridge holds exactly `count` unfinished commands.
    pub async fn wait_holding(&self, count: usize) {
        eventually("waiting commands", TEST_TIMEOUT, async || {
            let waiting = self.bridge.status().await["commands_waiting"].take();
            (waiting == count).then_some(()).ok_or(waiting)
        })
        .await;
    }

    /// How many sessions the bridge has opened with the broker.
    pub async fn sessions(&self) -> u64 {
        let (_, metrics) = self.bridge.get("/metrics").await.unwrap();
        let (_, rest) = metrics.rsplit_once("broker_sessions_total ").unwrap();
        rest.lines().next().unwrap().parse().unwrap()
    }

    pub async fn wait_session_after(&self, earlier: u64) {
        eventually("a new session", TEST_TIMEOUT, async || self.sessions().await > earlier).await;
    }
}

pub fn text(person: &Conversation, text: &str) -> Value {
    json!({"conversation_id": person.id(), "text": text})
}

/// `command` with more fields.
pub fn with(mut command: Value, fields: Value) -> Value {
    let fields = fields.as_object().unwrap().clone();
    command.as_object_mut().unwrap().extend(fields);
    command
}

pub fn texts(person: &Conversation) -> Vec<String> {
    let transcript = person.transcript();
    transcript.into_iter().map(|sent| sent.text).collect()
}

pub async fn wait_hits(fault: &Injected, count: usize) {
    eventually("the fault to hit", TEST_TIMEOUT, async || fault.hits() >= count).await;
}

pub async fn wait_text(person: &Conversation, text: &str) {
    let has_come = async || texts(person).iter().any(|sent| sent == text);
    eventually(text, TEST_TIMEOUT, has_come).await;
}
