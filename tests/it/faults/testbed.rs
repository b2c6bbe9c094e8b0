//! Two replicas between Relay and a broker, each with breakable links of its own to both.

use std::time::Duration;

use relay_bridge::sim::{self, Effect, Route};

use super::deployment::Deployment;
use super::servers::Servers;
use super::traffic::Transport;
use super::verdict::Verdict;
use crate::support::servers::Signal;
use crate::support::{Bridge, Proxy};

pub struct FaultTestbed<'a> {
    pub replicas: [Bridge; 2],
    /// Which of the replicas led before the current fault.
    pub leader: usize,
    pub relay_links: [Proxy; 2],
    pub servers: &'a mut Servers,
    pub deployment: Deployment,
}

impl<'a> FaultTestbed<'a> {
    pub async fn start(servers: &'a mut Servers, transport: Transport) -> Self {
        let (broker, broker_urls) = servers.broker().await;
        let deployment = Deployment::new(broker, transport);
        let relay_port = deployment.traffic.sim.address().port();
        let relay_links = [Proxy::to(relay_port).await, Proxy::to(relay_port).await];
        let [first, second] = [0, 1].map(|replica| {
            let relay_url = format!("http://127.0.0.1:{}", relay_links[replica].port());
            deployment
                .current_setup()
                .set("broker.url", &broker_urls[replica])
                .env("RELAY_API_URL", relay_url)
        });
        let replicas = [first.lead().await, second.start()];
        deployment.deliver_to(&replicas);
        for agent in deployment.traffic.sim.agents() {
            agent.renumber_on_replay(true);
        }
        let mut testbed = Self { leader: 0, replicas, relay_links, servers, deployment };
        testbed.repair().await;
        // A first start backfills less, so some events are stored before any fault.
        testbed.deployment.traffic.say(10);
        testbed.settle().await;
        testbed
    }

    /// Ends every fault, and restarts what has died.
    pub async fn repair(&mut self) {
        let sim = &self.deployment.traffic.sim;
        sim.clear_faults();
        sim.inject(sim::Fault::new(Route::Send, Effect::Delay(Duration::from_millis(20))));
        sim.agents().iter().for_each(|agent| agent.lose_acks(false));
        self.relay_links.iter().for_each(Proxy::heal);
        for replica in &mut self.replicas {
            match replica.process.is_running() {
                true => replica.process.signal(Signal::SIGCONT),
                false => replica.restart(),
            }
        }
        self.servers.repair().await;
    }

    pub async fn settle(&mut self) {
        self.leader = self.deployment.settle(&self.replicas).await;
    }

    pub async fn judge(mut self) -> Verdict {
        self.deployment.judge(&mut self.replicas).await
    }
}
