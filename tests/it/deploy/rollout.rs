//! The chart's pods at work: their probes, and a rolling update under load.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use relay_bridge::sim::{Generation, Options, Sim, WEBHOOK_SECRET};
use serde_json::json;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::helm_release::Release;
use super::pod::Pod;
use crate::support::ports::free_port;
use crate::support::{Kind, TEST_TIMEOUT, TestBroker, Topic, eventually, texts_sent_to};

const CONVERSATIONS: usize = 20;
const MAX_ROUNDS: usize = 10_000;

#[tokio::test]
#[ignore = "needs helm, kubectl and NATS"]
async fn a_rollout_loses_and_doubles_nothing_on_the_socket() {
    roll_under_load(false).await;
}

#[tokio::test]
#[ignore = "needs helm, kubectl and NATS"]
async fn a_rollout_loses_and_doubles_nothing_with_webhooks() {
    roll_under_load(true).await;
}

#[tokio::test]
#[ignore = "needs helm and kubectl"]
async fn without_a_broker_a_pod_is_alive_and_not_ready() {
    let sim = Sim::start(Options::quiet(Generation::Current)).unwrap();
    let nowhere = TestBroker::at(Kind::Nats, Kind::Nats.url([free_port()]));
    let release = render(&sim, &nowhere, "webhook.enabled=false");
    let pod = Pod::create(&release, &[("token", &sim.agent().token())]);
    let pod = pod.start().await;
    let has_failed = async || pod.status().await["broker"]["state"] == "retrying";
    eventually("a failed connection", TEST_TIMEOUT, has_failed).await;
    assert!(pod.passes("livenessProbe").await);
    assert!(!pod.passes("readinessProbe").await);
}

fn render(sim: &Sim, broker: &TestBroker, more: &str) -> Release {
    Release::render(&[
        "--set=existingSecret=relay-bridge,config.outbound.pace=false",
        &format!("--set=broker.url={},broker.prefix={}", broker.url, broker.prefix),
        &format!("--set=config.relay.url={},{more}", sim.url()),
    ])
}

async fn roll_under_load(webhooks: bool) {
    let sim = Sim::start(Options::quiet(Generation::Current)).unwrap();
    let (agent, broker) = (sim.agent(), TestBroker::shared(Kind::Nats).await);
    let [old, new] = [1000, 2000].map(|window| {
        let values = format!("webhook.enabled={webhooks},config.outbound.window={window}");
        render(&sim, &broker, &values)
    });
    assert_ne!(old.pod(), new.pod(), "a new configuration restarts no pod");
    let spec = &new.get("Deployment")["spec"];
    let surge = json!({"maxSurge": 1, "maxUnavailable": 0});
    assert_eq!(spec["strategy"]["rollingUpdate"], surge);

    let (token, service) = (agent.token(), Service::open().await);
    let secret = [("token", &*token), ("webhook-secret", WEBHOOK_SECRET)];
    let secret = &secret[..if webhooks { 2 } else { 1 }];
    let target = |pod: &Pod| pod.port(&new.get("Service")["spec"]["ports"][0]["targetPort"]);
    let add_pod = async |release: &Release| {
        let pod = Pod::create(release, secret).start().await;
        pod.wait_for("readinessProbe").await;
        service.endpoints.lock().extend(webhooks.then(|| target(&pod)));
        pod
    };
    let mut pods = Vec::new();
    for _ in 0..spec["replicas"].as_u64().unwrap() {
        pods.push(add_pod(&old).await);
    }
    if webhooks {
        agent.add_webhook(&service.url, WEBHOOK_SECRET).unwrap();
    }

    let rolled = CancellationToken::new();
    let roll = async {
        let mut successors = Vec::new();
        for pod in pods {
            successors.push(add_pod(&new).await);
            service.endpoints.lock().retain(|&port| port != target(&pod));
            pod.delete().await;
        }
        let published = async |pod: &Pod| pod.status().await["totals"]["events_published"] != 0;
        let has_work = async || published(&successors[0]).await || published(&successors[1]).await;
        eventually("a new pod to store events", TEST_TIMEOUT, has_work).await;
        rolled.cancel();
        successors
    };
    let people: Vec<_> =
        (0..CONVERSATIONS).map(|n| agent.conversation(&format!("person-{n}"))).collect();
    let load = async {
        let (mut commands, mut said) = (Topic::open(&broker, "outbound").await, Vec::new());
        for round in (0..MAX_ROUNDS).take_while(|_| !rolled.is_cancelled()) {
            let person = &people[round % CONVERSATIONS];
            said.push(person.say("Hello"));
            let command = json!({"conversation_id": person.id(), "text": round.to_string()});
            commands.publish([&command]).await;
            sleep(Duration::from_millis(10)).await;
        }
        said
    };
    let (successors, said) = tokio::join!(roll, load);

    assert_eq!(agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap().lost, 0);
    let mut results = Topic::open(&broker, "results").await;
    assert_eq!(results.at_least(said.len()).await.len(), said.len());
    // What a standby took is acknowledged once it is in the inbox, and becomes an event later.
    let mut events = Topic::open(&broker, "events").await;
    let stored = events.at_least(said.len()).await;
    assert_eq!(stored.len(), said.len());
    let bodies: HashSet<_> = stored.iter().map(|record| &record.body).collect();
    assert!(said.iter().all(|event| bodies.contains(&event.body)));
    for (first, person) in people.iter().enumerate() {
        let received = texts_sent_to(person);
        let rounds = (first..said.len()).step_by(CONVERSATIONS);
        assert_eq!(received, Vec::from_iter(rounds.map(|round| round.to_string())));
    }
    assert_eq!(agent.violations(), [""; 0]);
    for pod in &successors {
        assert!(pod.passes("livenessProbe").await);
    }
}

/// As kube-proxy does: a new connection goes to any endpoint, and an open one stays where it is.
struct Service {
    url: String,
    endpoints: Arc<Mutex<Vec<u16>>>,
    _accepting: AbortOnDropHandle<()>,
}

impl Service {
    async fn open() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/webhooks/relay", listener.local_addr().unwrap());
        let endpoints = Arc::new(Mutex::new(Vec::new()));
        let ready = endpoints.clone();
        let accepting = tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let port: u16 = *fastrand::choice(ready.lock().iter()).unwrap();
                tokio::spawn(async move {
                    let mut pod = TcpStream::connect(("127.0.0.1", port)).await?;
                    copy_bidirectional(&mut client, &mut pod).await
                });
            }
        });
        Self { url, endpoints, _accepting: AbortOnDropHandle::new(accepting) }
    }
}
