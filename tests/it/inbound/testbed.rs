//! A simulated Relay, a prefix and a bridge's settings, with the checks that most tests end in.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use relay_bridge::sim::{
    Agent, Counts, Event, Generation, Options, Request, Route, Sim, WEBHOOK_SECRET, Webhook,
};
use rusqlite::{Connection, OptionalExtension};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::support::{
    Bridge, BridgeSetup, Kind, Record, TEST_TIMEOUT, TestBroker, Topic, eventually,
};

pub struct InboundTestbed {
    pub sim: Sim,
    pub agent: Agent,
    pub broker: TestBroker,
    pub setup: BridgeSetup,
}

/// Webhooks are retried for five minutes, at first every few tenths of a second.
pub fn options(generation: Generation) -> Options {
    Options { time_scale: 0.2, ..Options::quiet(generation) }
}

impl InboundTestbed {
    pub fn new(options: Options, broker: TestBroker) -> Self {
        let sim = Sim::start(options).unwrap();
        Self { agent: sim.agent(), setup: BridgeSetup::new(&sim, &broker), sim, broker }
    }

    pub async fn on(kind: Kind, generation: Generation) -> Self {
        Self::new(options(generation), TestBroker::shared(kind).await)
    }

    pub async fn on_sqlite(generation: Generation) -> Self {
        Self::on(Kind::Sqlite, generation).await
    }

    pub async fn with(options: Options) -> Self {
        Self::new(options, TestBroker::shared(Kind::Sqlite).await)
    }

    /// Settings that list each of the simulator's agents, and the file that holds the list.
    pub fn with_all_agents(&self) -> (BridgeSetup, NamedTempFile) {
        let entry = |agent: Agent| {
            let (name, token) = (agent.handle(), agent.token());
            format!("[[agents]]\nname = \"{name}\"\ntoken = \"{token}\"\n")
        };
        let file = NamedTempFile::with_suffix(".toml").unwrap();
        std::fs::write(&file, String::from_iter(self.sim.agents().into_iter().map(entry))).unwrap();
        let setup = self.setup.clone().env("RELAY_AGENT_TOKEN", "");
        (setup.env("RELAY_BRIDGE_CONFIG", file.path().display()), file)
    }

    /// A leader whose socket or poll is at work.
    pub async fn pulling(&self) -> Bridge {
        let before = self.agent.counts();
        let bridge = self.setup.lead().await;
        self.until(move |now| {
            now.sockets_opened > before.sockets_opened
                || now.pollers > 0 && now.polls > before.polls + 1
        })
        .await;
        bridge
    }

    /// A leader to which Relay sends webhooks.
    pub async fn lead_with_webhooks(&self) -> (Bridge, Webhook) {
        let bridge = self.setup.clone().webhooks().lead().await;
        let webhook = self.agent.add_webhook(&bridge.webhook_url(), WEBHOOK_SECRET);
        (bridge, webhook.unwrap())
    }

    /// Three people take turns.
    pub fn say(&self, count: usize) -> Vec<Event> {
        let person = |number| self.agent.conversation(&format!("person-{}", number % 3));
        (0..count).map(|number| person(number).say("hi")).collect()
    }

    /// Like `say`, and waits for the acknowledgements.
    pub async fn say_and_wait(&self, count: usize) -> Vec<Event> {
        let said = self.say(count);
        self.acknowledged().await;
        said
    }

    /// Stores `before` events, and stops the bridge.
    pub async fn store_and_stop(&self, before: usize) -> Bridge {
        let mut bridge = self.pulling().await;
        self.say_and_wait(before).await;
        assert!(bridge.terminate().await.success());
        bridge
    }

    /// Says `count` messages whose events then expire.
    pub fn expire(&self, count: usize) -> Vec<Event> {
        let missed = self.say(count);
        self.agent.expire_pending();
        missed
    }

    /// Waits until the gap is filled, and checks the events as `assert_exact` does. Returns the
    /// bridge's own, gap events first, since Kafka's partitions are read in no common order.
    pub async fn filled(&self, bridge: &Bridge) -> Vec<Value> {
        wait_log(bridge, "the gap is filled").await;
        let mut own = self.assert_exact().await;
        if self.broker.kind == Kind::Kafka {
            own.sort_by_key(|event| event["event_type"] != "bridge.gap");
        }
        own
    }

    pub async fn acknowledged(&self) {
        self.until(|counts| counts.pending() == 0).await;
    }

    pub async fn until(&self, condition: impl Fn(&Counts) -> bool + Send + 'static) -> Counts {
        self.agent.wait_until(TEST_TIMEOUT, condition).await.unwrap()
    }

    pub fn requests(&self, route: Route) -> Vec<Request> {
        let mut requests = self.sim.requests();
        requests.retain(|request| request.route == Some(route));
        requests
    }

    pub async fn topic(&self, destination: &str) -> Topic {
        Topic::open(&self.broker, destination).await
    }

    pub async fn stored(&self) -> Vec<Record> {
        self.topic("events").await.all().await.to_vec()
    }

    /// Each event that Relay still had is stored once, untouched and, unless webhooks brought
    /// any, in its conversation's order. Returns the bridge's own events.
    pub async fn assert_exact(&self) -> Vec<Value> {
        let (repeats, own) = self.compare().await;
        assert_eq!(repeats, 0, "events were stored twice");
        own
    }

    /// Like `assert_exact`, but RabbitMQ may repeat as many events as were in flight.
    pub async fn assert_exact_but_for(&self, in_flight: usize) {
        let (repeats, own) = self.compare().await;
        assert_eq!(own, [Value::Null; 0]);
        if self.broker.kind == Kind::RabbitMq && in_flight > 0 {
            println!("RabbitMQ repeated {repeats} of at most {in_flight} events in flight");
            assert!(repeats <= in_flight, "{repeats} repeats");
        } else {
            assert_eq!(repeats, 0, "events were stored twice");
        }
    }

    async fn compare(&self) -> (usize, Vec<Value>) {
        self.acknowledged().await;
        let events = self.agent.events();
        let by_webhook = |event: &Event| {
            matches!(event.acknowledged, Some((_, relay_bridge::sim::Via::Webhook)))
        };
        let ordered = !events.iter().any(by_webhook);
        let kept = events.iter().rev().filter(|event| !event.lost);
        let mut owed: HashMap<&str, &Event> = kept.map(|event| (&*event.id, event)).collect();
        let (mut seen, mut latest, mut repeats, mut own) =
            (HashSet::new(), HashMap::new(), 0, vec![]);
        // What a standby has acknowledged may still be in the inbox.
        let all_arrived = |records: &[Record]| {
            let ids: HashSet<_> =
                records.iter().filter_map(|record| record.attribute("id")).collect();
            let missing = owed.keys().filter(|id| !ids.contains(*id)).count();
            (missing == 0).then_some(()).ok_or(missing)
        };
        let mut topic = self.topic("events").await;
        for record in topic.until("every event", all_arrived).await {
            let id = record.attribute("id").unwrap();
            if !seen.insert(id.to_owned()) {
                repeats += 1;
            } else if let Some(event) = owed.remove(id) {
                assert_eq!(record.body, event.body);
                let chat = event.conversation_id.as_ref().filter(|_| ordered);
                let before = chat.and_then(|chat| latest.insert(chat, event.index));
                assert!(before < Some(event.index), "{id} is out of order");
            } else {
                own.push(record.json());
            }
        }
        assert_eq!(self.agent.violations(), [""; 0]);
        (repeats, own)
    }

    /// SQLite's file.
    pub fn file(&self) -> Connection {
        let file = Connection::open(self.broker.url.trim_start_matches("sqlite:")).unwrap();
        file.busy_timeout(TEST_TIMEOUT).unwrap();
        file
    }

    /// SQLite confirms nothing until the result is dropped.
    pub fn stall(&self) -> Connection {
        let file = self.file();
        file.execute_batch("BEGIN IMMEDIATE").unwrap();
        file
    }

    /// SQLite's saved value of this kind, with its version.
    pub fn saved(&self, kind: &str) -> Option<Value> {
        let select = "SELECT value FROM state WHERE key LIKE ? || '%'";
        let saved = self.file().query_row(select, [kind], |row| row.get::<_, Vec<u8>>(0));
        Some(serde_json::from_slice(&saved.optional().unwrap()?).unwrap())
    }

    pub fn edit_saved(&self, kind: &str, edit: impl FnOnce(&mut Value)) {
        let mut saved = self.saved(kind).unwrap();
        edit(&mut saved);
        let update = "UPDATE state SET value = ? WHERE key LIKE ? || '%'";
        self.file().execute(update, (saved.to_string().into_bytes(), kind)).unwrap();
    }

    /// Emits an envelope with any id and type, padded to `size` bytes if it is shorter.
    pub fn emit(&self, id: &str, event_type: &str, size: usize) -> Event {
        let envelope = |padding: usize| {
            let data = "x".repeat(padding);
            json!({"event_id": id, "event_type": event_type, "agent_id": self.agent.id(), "data": data})
                .to_string()
        };
        let body = envelope(size.saturating_sub(envelope(0).len()));
        self.agent.emit_raw(&self.agent.counts().emitted.to_string(), Bytes::from(body))
    }
}

/// Waits until one of the totals in `/status` has reached `count`.
pub async fn wait_total(bridge: &Bridge, name: &str, count: u64) {
    eventually(name, TEST_TIMEOUT, async || {
        let total = bridge.status().await["totals"][name].as_u64();
        (total >= Some(count)).then_some(()).ok_or(total)
    })
    .await;
}

pub async fn wait_log(bridge: &Bridge, words: &str) {
    eventually(words, TEST_TIMEOUT, async || bridge.log().contains(words)).await;
}

/// The bridge's own events are one gap, then exactly the `missed` messages, each chat in order.
pub fn assert_gap(own: &[Value], reason: &str, missed: &[Event]) {
    let (gap, backfilled) = own.split_first().expect("no gap event");
    assert_eq!(gap["event_type"], "bridge.gap");
    assert_eq!(gap["data"]["reason"], reason);
    assert_backfilled(backfilled, missed);
}

pub fn assert_backfilled(backfilled: &[Value], missed: &[Event]) {
    let mut found: Vec<_> = backfilled
        .iter()
        .inspect(|event| assert_eq!(event["event_type"], "bridge.message.backfilled"))
        .map(|event| &event["data"])
        .map(|data| (data["conversation_id"].as_str(), data["message"]["id"].as_str()))
        .collect();
    let mut missed: Vec<_> = missed
        .iter()
        .map(|event| (event.conversation_id.as_deref(), event.message_id.as_deref()))
        .collect();
    found.sort_by_key(|(chat, _)| *chat);
    missed.sort_by_key(|(chat, _)| *chat);
    assert_eq!(found, missed);
}
