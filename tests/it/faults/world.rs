//! Relay, two replicas and a broker, with a breakable link on each side of the replicas.

use std::time::Duration;

use futures_util::future::join_all;
use relay_bridge::sim::{
    self, Conversation, Effect, Generation, Options, Route, Sim, WEBHOOK_SECRET,
};
use serde_json::json;

use super::checker::{Checker, Verdict};
use crate::support::servers::Signal;
use crate::support::{
    Bridge, Cluster, Kind, Proxy, Record, Server, Setup, TestBroker, Topic, eventually,
};

const CONVERSATIONS: usize = 200;
/// Few enough that each has commands queued behind the one in flight.
const ANSWERED_CONVERSATIONS: usize = 20;
/// Restarting a cluster and then waiting out Relay's webhook retries takes minutes.
const RECOVERS_WITHIN: Duration = Duration::from_secs(400);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Socket,
    Poll,
    Webhook,
}

enum Nodes {
    None,
    One(Box<Server>),
    Three(Box<Cluster>),
}

pub struct Servers {
    pub kind: Kind,
    nodes: Nodes,
    /// One to each node.
    pub links: Vec<Proxy>,
}

impl Servers {
    pub async fn start(kind: Kind, clustered: bool) -> Self {
        let nodes = match kind {
            Kind::Sqlite => Nodes::None,
            _ if clustered => Nodes::Three(Box::new(Cluster::start(kind).await)),
            _ => Nodes::One(Box::new(Server::start(kind).await)),
        };
        let mut servers = Self {
            kind,
            nodes,
            links: Vec::new(),
        };
        let links = join_all(servers.nodes().iter().map(Server::proxy)).await;
        servers.links = links.into_iter().map(|(link, _)| link).collect();
        servers
    }

    pub fn nodes(&mut self) -> &mut [Server] {
        match &mut self.nodes {
            Nodes::None => &mut [],
            Nodes::One(server) => std::slice::from_mut(server),
            Nodes::Three(cluster) => &mut cluster.nodes,
        }
    }

    async fn repair(&mut self) {
        self.links.iter().for_each(Proxy::heal);
        match &mut self.nodes {
            Nodes::None => {}
            Nodes::One(server) => match server.is_running() {
                true => server.thaw(),
                false => server.restart().await,
            },
            Nodes::Three(cluster) => cluster.revive().await,
        }
    }
}

pub struct World<'a> {
    pub replicas: [Bridge; 2],
    /// Which of the replicas led when all was last well.
    pub leader: usize,
    pub sim: Sim,
    pub relay_link: Proxy,
    pub servers: &'a mut Servers,
    /// Reached directly, not through the links.
    pub broker: TestBroker,
    people: Vec<Conversation>,
    checker: Checker,
}

impl<'a> World<'a> {
    pub async fn start(servers: &'a mut Servers, transport: Transport) -> Self {
        let generation = if transport == Transport::Poll {
            Generation::Cursor
        } else {
            Generation::Current
        };
        let sim = Sim::start(Options {
            frugal: true,
            heartbeat_interval: Duration::from_secs(2),
            heartbeat_timeout: Duration::from_secs(6),
            webhook_concurrency: 64,
            // Relay's 27 minutes of retries take four.
            time_scale: 0.15,
            ..Options::quiet(generation)
        });
        let sim = sim.unwrap();
        let kind = servers.kind;
        let (broker, linked_url) = match servers.nodes() {
            [] => (TestBroker::shared(kind).await, None),
            nodes => (
                TestBroker::at(kind, kind.url(nodes.iter().map(Server::port))),
                Some(kind.url(servers.links.iter().map(Proxy::port))),
            ),
        };
        let relay_link = Proxy::to(sim.address().port()).await;
        let setup = Setup::new(&sim, &broker)
            .set("broker.url", linked_url.as_ref().unwrap_or(&broker.url))
            .env(
                "RELAY_API_URL",
                format!("http://127.0.0.1:{}", relay_link.port()),
            )
            .set("outbound.pace", false);
        let setup = if transport == Transport::Webhook {
            setup.webhooks()
        } else {
            setup
        };
        let (replicas, agent) = ([setup.lead().await, setup.start()], sim.agent());
        if transport == Transport::Webhook {
            let urls = replicas.each_ref().map(Bridge::webhook_url);
            agent.add_balanced_webhook(&urls, WEBHOOK_SECRET).unwrap();
        }
        agent.renumber_on_replay(true);
        let mut world = Self {
            people: (0..CONVERSATIONS)
                .map(|n| agent.conversation(&format!("person-{n}")))
                .collect(),
            checker: Checker::new(transport != Transport::Webhook),
            leader: 0,
            replicas,
            sim,
            relay_link,
            servers,
            broker,
        };
        world.repair().await;
        world.settle().await;
        world
    }

    pub fn say(&mut self, count: usize) {
        for person in self.people.iter().cycle().take(count) {
            self.checker
                .said(&person.say("A message of an ordinary length, with an é in it."));
        }
    }

    /// Lets `count` events go at once, and returns when Relay has handed `reached` of them over.
    pub async fn say_and_reach(&mut self, count: usize, reached: usize) {
        let agent = self.sim.agent();
        let goal = agent.counts().delivered + reached + 1;
        agent.hold_events(true);
        self.say(count);
        agent.hold_events(false);
        agent
            .wait_until(RECOVERS_WITHIN, move |counts| counts.delivered >= goal)
            .await
            .unwrap();
    }

    /// The commands have no idempotency key. The id is what RabbitMQ needs in its place.
    pub async fn command(&mut self, count: usize) {
        let people = self.people[..ANSWERED_CONVERSATIONS].iter().cycle();
        let commands = people.take(count).map(|person| {
            let number = self.checker.commanded();
            let command =
                json!({"conversation_id": person.id(), "text": number, "correlation_id": number});
            Record {
                id: Some(number),
                ..Record::from(&command)
            }
        });
        let commands: Vec<_> = commands.collect();
        Topic::open(&self.broker, "outbound")
            .await
            .publish(commands)
            .await;
    }

    /// Ends every fault, and restarts what has died.
    pub async fn repair(&mut self) {
        self.sim.clear_faults();
        self.sim.inject(sim::Fault::new(
            Route::Send,
            Effect::Delay(Duration::from_millis(20)),
        ));
        self.sim.agent().lose_acks(false);
        self.relay_link.heal();
        for replica in &mut self.replicas {
            match replica.process.is_running() {
                true => replica.process.signal(Signal::SIGCONT),
                false => replica.restart(),
            }
        }
        self.servers.repair().await;
    }

    /// Waits until the replicas have caught up by themselves, one leading and one standing by.
    pub async fn settle(&mut self) {
        let agent = self.sim.agent();
        self.leader = eventually("the bridge to recover", RECOVERS_WITHIN, async || {
            let (counts, commands) = (agent.counts(), self.checker.commands());
            if counts.pending() > 0 || counts.sent < commands {
                return Err(format!(
                    "{} events and {} commands are left",
                    counts.pending(),
                    commands.saturating_sub(counts.sent)
                ));
            }
            let statuses = join_all(self.replicas.iter().map(Bridge::status)).await;
            let ready = |role| {
                statuses
                    .iter()
                    .position(|status| status["role"] == role && status["ready"] == true)
            };
            ready("standby")
                .and(ready("leader"))
                .ok_or_else(|| format!("{statuses:?}"))
        })
        .await;
    }

    /// Reads everything only now, after every crash, and with no bridge left to add to it.
    pub async fn judge(mut self) -> Verdict {
        // A webhook's 2xx may rest on the inbox, and a send's result follows the send.
        self.wait_until_quiet().await;
        for replica in [1 - self.leader, self.leader] {
            assert!(self.replicas[replica].terminate().await.success());
        }
        let (agent, checker) = (self.sim.agent(), &mut self.checker);
        read(&self.broker, "events", |record| checker.stored(&record)).await;
        read(&self.broker, "results", |record| checker.result(&record)).await;
        agent
            .transcript()
            .iter()
            .for_each(|sent| checker.sent(&sent.conversation_id, &sent.text));
        assert_eq!(agent.violations(), [""; 0]);
        assert!(
            Topic::open(&self.broker, "dead-letters")
                .await
                .all()
                .await
                .is_empty()
        );
        checker.verdict()
    }

    async fn wait_until_quiet(&mut self) {
        let mut before = None;
        loop {
            self.settle().await;
            let status = self.replicas[self.leader].status().await;
            let now = Some([&status["instance"], &status["totals"]].map(ToString::to_string));
            if now == before && status["commands_waiting"] == 0 {
                return;
            }
            before = now;
            tokio::time::sleep(Duration::from_secs(3)).await;
        }
    }
}

/// A cluster that has just been struck may drop a reader, which then goes on where it was.
async fn read(broker: &TestBroker, destination: &str, mut each: impl FnMut(Record) + Send) {
    let mut topic = Topic::open(broker, destination).await;
    eventually(destination, RECOVERS_WITHIN, async || {
        topic.stream(&mut each).await
    })
    .await;
}
