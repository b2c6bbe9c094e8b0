//! The Relay client and the simulator in one process, with no socket and under a paused clock.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use jiff::Timestamp;
use parking_lot::Mutex;
use relay_bridge::internals::broker::Settlement;
use relay_bridge::internals::config::{AgentConfig, RelayConfig, Secret};
use relay_bridge::internals::relay::{
    Ack, Acked, Agent, Capacity, Endpoint, Gap, Halted, Relay, RelayError, Resume, Sink, Webhooks,
};
use relay_bridge::internals::util::clock;
use relay_bridge::sim::{Effect, Fault, Generation, Options, Route, Sim, WEBHOOK_SECRET};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

const START: Timestamp = Timestamp::constant(1_000_000_000, 0);
const HOUR: Duration = Duration::from_secs(3600);

/// Accepts every event, and records it with the time of its arrival.
struct Recorder {
    events: Mutex<Vec<(Timestamp, Bytes)>>,
    capacity: Capacity,
}

#[async_trait]
impl Sink for Recorder {
    fn offer(&self, body: Bytes) -> Acked {
        self.events.lock().push((clock::now(), body));
        let (ack, acked) = Ack::new();
        ack.settle(Settlement::Excluded);
        acked
    }
    fn capacity(&self) -> &Capacity {
        &self.capacity
    }
    fn still_leads(&self) -> Result<(), Halted> {
        Ok(())
    }
    fn connected(&self, _: usize, _: Resume) {}
    fn acknowledging(&self, _: u64) {}
    fn caught_up(&self) {}
    fn awaits_catch_up(&self) -> watch::Receiver<bool> {
        watch::channel(false).1
    }
    fn position(&self) -> Result<Option<String>, Halted> {
        Ok(None)
    }
    async fn save_position(&self, _: &str) -> Result<(), Halted> {
        Ok(())
    }
    async fn expect_old_events(&self) -> Result<(), Halted> {
        Ok(())
    }
    async fn report(&self, _: Gap) -> Result<(), Halted> {
        Err(Halted)
    }
}

/// An outage, a hanging call, an event by socket or poll, and one by webhook. Returns the events.
async fn run(version: Generation, seed: u64) -> Vec<(Timestamp, Bytes)> {
    fastrand::seed(seed);
    let _clock = clock::follow_tokio(START);
    let sim = Sim::in_process(Options::quiet(version));
    let simulated = sim.agent();
    let url = sim.url().parse().unwrap();
    let relay = Relay::in_process(&RelayConfig { url, ca: None }, sim.dialer());
    let config = AgentConfig {
        name: "agent".into(),
        token: Secret::new(simulated.token()),
        webhook_secrets: None,
        webhook_path: "/hook".into(),
        api: None,
        transport: None,
    };

    sim.go_down().await.unwrap();
    let refused = Agent::identify(&relay, &config).await;
    assert!(matches!(refused, Err(RelayError::Unreachable(_))));
    sim.come_back().unwrap();
    sim.inject(Fault::new(Route::Any, Effect::Hang).times(1));
    let started = Instant::now();
    let timed_out = Agent::identify(&relay, &config).await;
    assert!(matches!(timed_out, Err(RelayError::Connection(_))));
    assert_eq!(started.elapsed().as_secs(), 15);
    let agent = Agent::identify(&relay, &config).await.unwrap();

    let recorder = Arc::new(Recorder { events: Mutex::default(), capacity: Capacity::new(1) });
    let (person, stop) = (simulated.conversation("person"), CancellationToken::new());
    let pull = agent.pull(&*recorder, &stop);
    // Each of thousands of idle agents holds one.
    assert!(size_of_val(&pull) <= 2048, "{} bytes", size_of_val(&pull));
    let (pulled, ()) = tokio::join!(pull, async {
        sleep(HOUR).await;
        person.say("pulled");
        simulated.wait_acknowledged(HOUR).await.unwrap();
        stop.cancel();
    });
    pulled.unwrap();
    let relays_time = agent.history().now().await.unwrap();
    assert_eq!(relays_time.as_second(), clock::now().as_second());

    let sink = recorder.clone();
    let deliver = Box::new(move |body| sink.offer(body).map(|acked| acked.map(drop)).boxed());
    let secret = Secret::new(WEBHOOK_SECRET);
    let endpoint = Endpoint::new("agent", secret, Default::default(), deliver);
    let endpoints = HashMap::from([("/hook".to_owned(), endpoint)]);
    let webhooks = Arc::new(Webhooks::new(endpoints, Default::default()));
    let handler = move |request| {
        let webhooks = webhooks.clone();
        async move { Some(webhooks.handle(request).await) }
    };
    let webhook = simulated.add_webhook_handler("/hook", WEBHOOK_SECRET, handler);
    webhook.unwrap();
    person.say("pushed");
    let counts = simulated.wait_acknowledged(HOUR).await.unwrap();
    assert_eq!((counts.acknowledged, counts.violations), (2, 0));
    recorder.events.lock().clone()
}

#[tokio::test(start_paused = true)]
async fn a_seed_gives_the_same_events_at_the_same_times_on_every_transport() {
    for version in [Generation::Current, Generation::Cursor, Generation::After] {
        let events = run(version, 1).await;
        assert_eq!(events.len(), 2);
        assert_eq!(events[0].0, START + HOUR + Duration::from_secs(15));
        assert_eq!(run(version, 1).await, events);
        assert_ne!(run(version, 2).await, events);
    }
    assert!(clock::now() > START + 24 * HOUR, "the system clock is back");
}
