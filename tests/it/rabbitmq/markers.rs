//! The marker, which shows a successor that a batch of acks has taken effect.

use lapin::options::QueueDeclareOptions;
use relay_bridge::internals::broker::{Delivery, Subscription};

use super::blobs::{assert_has, listed, open_store, put};
use super::client::*;
use crate::contract::testbed::*;
use crate::support::{Cluster, Kind, Server, TEST_TIMEOUT, TestBroker, eventually};

/// A new session that has been given the first commands.
struct Reader {
    session: Session,
    commands: Subscription,
    held: Vec<Delivery>,
}

impl Reader {
    async fn start(bed: &ContractTestbed, count: usize) -> Self {
        let session = bed.session().await;
        let mut commands = session.consume(&bed.config.destinations.commands, 100).await.unwrap();
        let held = take(&mut commands.deliveries, count).await;
        Self { session, commands, held }
    }

    fn first(&self) -> u32 {
        number(&self.held[0].stored)
    }

    async fn last_marker(&self) -> Option<u64> {
        soon(self.commands.acks.last_marker()).await.unwrap()
    }

    async fn ack(&self, index: usize, marker: u64) {
        let acks = &self.commands.acks;
        soon(acks.ack_with_marker(&[self.held[index].tag], marker)).await.unwrap();
        soon(acks.commit()).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn the_last_marker_is_read_by_each_successor_and_by_no_watcher() {
    let (bed, _client) = shared().await;
    let (names, other) = (&bed.config.destinations, bed.session().await);
    let mut copies = other.watch(&names.results).await.unwrap();
    fill(&other, &names.commands, 0..60).await;

    let leader = Reader::start(&bed, 50).await;
    assert_eq!(leader.last_marker().await, None);
    // The server closes the connection if anything else comes while it commits a marker.
    let marked = async {
        for index in 0..25 {
            leader.ack(index, u64::MAX - index as u64).await;
        }
    };
    let unmarked = async {
        for delivery in &leader.held[25..] {
            ack(&leader.commands, delivery);
            leader.commands.acks.commit().await.unwrap();
        }
    };
    tokio::join!(marked, unmarked);
    drop(leader);
    for _ in 0..2 {
        let successor = Reader::start(&bed, 1).await;
        assert_eq!((successor.first(), successor.last_marker().await), (50, Some(u64::MAX - 24)));
    }
    fill(&other, &names.results, [7]).await;
    assert_eq!(number(&next(&mut copies).await), 7);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_link_that_breaks_anywhere_keeps_both_the_acks_and_the_marker_or_neither() {
    let (direct, proxied, link) = behind_a_link().await;
    fill(&direct.session().await, &direct.config.destinations.commands, 0..40).await;
    let mut outcomes = Vec::new();
    for bytes in (10..260).step_by(35) {
        let leader = Reader::start(&proxied, 2).await;
        let first = leader.first();
        // A marker is the number of the next command.
        leader.ack(0, (first + 1).into()).await;
        link.truncate_requests(bytes);
        let tags = [leader.held[1].tag];
        waits(leader.commands.acks.ack_with_marker(&tags, (first + 2).into())).await;
        link.cut();
        link.heal();

        let successor = Reader::start(&direct, 1).await;
        assert_eq!(successor.last_marker().await, Some(successor.first().into()), "{bytes}");
        outcomes.push(successor.first() - first);
    }
    assert!(outcomes.contains(&1) && outcomes.contains(&2), "{outcomes:?}");
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn acks_count_although_the_markers_queue_is_locked_or_deleted() {
    let (bed, client) = shared().await;
    let queue = marker_queue(&bed.config.prefix);
    let exclusive = QueueDeclareOptions::exclusive();
    client.queue_declare(queue.as_str().into(), exclusive, Default::default()).await.unwrap();
    fill(&bed.session().await, &bed.config.destinations.commands, 0..4).await;
    let delete = async || client.queue_delete(queue.as_str().into(), Default::default()).await;

    let leader = Reader::start(&bed, 1).await;
    assert_eq!(leader.last_marker().await, None);
    leader.ack(0, 1).await;
    leader.session.close().await;
    delete().await.unwrap();

    let leader = Reader::start(&bed, 2).await;
    leader.ack(0, 2).await;
    assert_eq!(delete().await.unwrap(), 1);
    leader.ack(1, 3).await;
    leader.session.close().await;

    let leader = Reader::start(&bed, 1).await;
    assert_eq!((leader.first(), leader.last_marker().await), (3, None));
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn a_server_that_restarts_or_dies_loses_the_marker() {
    let mut server = Server::start(Kind::RabbitMq).await;
    let bed = ContractTestbed::on(server.broker());
    fill(&bed.session().await, &bed.config.destinations.commands, 0..3).await;
    for dies in [false, true] {
        Reader::start(&bed, 1).await.ack(0, 7).await;
        assert_eq!(Reader::start(&bed, 1).await.last_marker().await, Some(7));
        if dies {
            server.kill();
        }
        server.restart().await;
        assert_eq!(Reader::start(&bed, 1).await.last_marker().await, None);
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn in_a_cluster_blobs_outlast_the_leaders_node_and_no_marker_outlasts_its_acks() {
    let mut cluster = Cluster::start(Kind::RabbitMq).await;
    let mut bed = ContractTestbed::on(TestBroker::at(Kind::RabbitMq, cluster.url()));
    let (all, queue) = (bed.config.servers.clone(), marker_queue(&bed.config.prefix));
    bed.config.servers = all[1..].to_vec();
    fill(&bed.session().await, &bed.config.destinations.commands, 0..5).await;
    Reader::start(&bed, 1).await.ack(0, 1).await;

    bed.config.servers = all[..1].to_vec();
    let leader = Reader::start(&bed, 2).await;
    assert_eq!(leader.last_marker().await, Some(1));
    leader.ack(0, 2).await;
    let store = open_store(&bed, &leader.session).await;
    put(&*store, 0..20).await;
    assert_has(&*store, 0..20).await;

    // Without a majority the queue cannot apply the ack, so the marker is withdrawn until it does.
    let client = connect(&cluster.nodes[0].url()).await;
    cluster.nodes[1..].iter().for_each(Server::freeze);
    let thaw = async {
        eventually("no marker", TEST_TIMEOUT, async || ready(&client, &queue).await == 0).await;
        cluster.nodes[1..].iter().for_each(Server::thaw);
    };
    tokio::join!(leader.ack(1, 3), thaw);
    assert_eq!(leader.last_marker().await, Some(3));

    cluster.nodes[0].kill();
    bed.config.servers = all[1..].to_vec();
    eventually("a session", TEST_TIMEOUT, async || bed.try_session().await.map(drop)).await;
    let successor = Reader::start(&bed, 1).await;
    assert_eq!((successor.first(), successor.last_marker().await), (3, None));
    successor.ack(0, 4).await;
    let store = open_store(&bed, &successor.session).await;
    assert_has(&*store, 0..20).await;
    assert_eq!(listed(&*store).await, Vec::from_iter(0..20));
    successor.session.close().await;
    assert_eq!(Reader::start(&bed, 1).await.first(), 4);
}
