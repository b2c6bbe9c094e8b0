//! Three private native servers that replicate among themselves.

use super::{
    Kind, Options, Server, TEST_TIMEOUT, eventually, ports::Ports, servers::acquire_start_slot,
};

pub struct Cluster {
    /// Each can be killed, frozen and restarted by itself.
    pub nodes: [Server; 3],
}

impl Cluster {
    pub async fn start(kind: Kind) -> Self {
        Self::start_with(kind, Options::default()).await
    }

    pub async fn start_with(kind: Kind, options: Options) -> Self {
        let ports = [(); 3].map(|()| Ports::reserve());
        let peers = ports.each_ref().map(|ports| ports.get(0).to_string()).join(" ");
        let secret = uuid::Uuid::new_v4().simple().to_string();
        let options = options.env("NODE_PEERS", peers).env("NODE_SECRET", secret);
        let nodes = ports.map(|ports| Server::on(ports, kind, options.clone()));
        let mut cluster = Self { nodes };
        cluster.revive().await;
        cluster
    }

    /// Thaws the frozen nodes and starts those that are not running.
    pub async fn revive(&mut self) {
        let (kind, mut stopped) = (self.nodes[0].kind(), Vec::new());
        for node in &mut self.nodes {
            match node.is_running() {
                true => node.thaw(),
                false => stopped.push(node),
            }
        }
        if stopped.is_empty() {
            return;
        }
        // Together, because none is ready before it has found the others.
        let _slot = acquire_start_slot(kind).await;
        stopped.iter_mut().for_each(|node| node.launch());
        for node in stopped {
            node.wait_listening().await;
        }
        self.wait_all_joined().await;
    }

    /// A URL that names every node.
    pub fn url(&self) -> String {
        self.nodes[0].kind().url(self.nodes.iter().map(Server::port))
    }

    /// Waits until all three nodes are members, as after restarting one.
    pub async fn wait_all_joined(&self) {
        match self.nodes[0].kind() {
            Kind::Nats => {
                eventually("JetStream's leader to see both peers", TEST_TIMEOUT, async || {
                    for node in &self.nodes {
                        if current_jetstream_peers(node).await == Some(2) {
                            return true;
                        }
                    }
                    false
                })
                .await
            }
            Kind::RabbitMq => drop(self.nodes[0].rabbitmqctl(&["await_online_nodes", "3"]).await),
            // A Kafka node listens only once the controller has let it in.
            Kind::Kafka | Kind::Sqlite => {}
        }
    }
}

/// Only the leader lists its peers.
async fn current_jetstream_peers(node: &Server) -> Option<usize> {
    let report = node.nats_report("/jsz").await?;
    let peers = report["meta_cluster"]["replicas"].as_array()?;
    Some(peers.iter().filter(|peer| peer["current"] == true).count())
}
