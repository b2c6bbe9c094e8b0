//! The broker's nodes, and each replica's own links to them.

use crate::support::{Cluster, Kind, Proxy, Server, TestBroker};

enum Nodes {
    None,
    One(Box<Server>),
    Three(Box<Cluster>),
}

pub struct Servers {
    pub kind: Kind,
    nodes: Nodes,
    /// For each replica, one to each node.
    pub links: [Vec<Proxy>; 2],
}

impl Servers {
    pub async fn start(kind: Kind, clustered: bool) -> Self {
        let nodes = match kind {
            Kind::Sqlite => Nodes::None,
            _ if clustered => Nodes::Three(Box::new(Cluster::start(kind).await)),
            _ => Nodes::One(Box::new(Server::start(kind).await)),
        };
        let mut servers = Self { kind, nodes, links: Default::default() };
        for node in 0..servers.nodes().len() {
            let proxies = servers.nodes()[node].proxies().await;
            for (links, (proxy, _)) in servers.links.iter_mut().zip(proxies) {
                links.push(proxy);
            }
        }
        servers
    }

    pub fn nodes(&mut self) -> &mut [Server] {
        match &mut self.nodes {
            Nodes::None => &mut [],
            Nodes::One(server) => std::slice::from_mut(server),
            Nodes::Three(cluster) => &mut cluster.nodes,
        }
    }

    pub fn all_links(&self) -> impl Iterator<Item = &Proxy> {
        self.links.iter().flatten()
    }

    /// A new prefix, reached directly, and the URL by which each replica reaches it.
    pub async fn broker(&mut self) -> (TestBroker, [String; 2]) {
        let kind = self.kind;
        if kind == Kind::Sqlite {
            let broker = TestBroker::shared(kind).await;
            let url = broker.url.clone();
            return (broker, [url.clone(), url]);
        }
        let direct = kind.url(self.nodes().iter().map(Server::port));
        let linked = self.links.each_ref().map(|links| kind.url(links.iter().map(Proxy::port)));
        (TestBroker::at(kind, direct), linked)
    }

    pub async fn repair(&mut self) {
        self.all_links().for_each(Proxy::heal);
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
