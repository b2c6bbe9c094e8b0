//! The bots in `examples/`, against the real bridge.

use relay_bridge::sim::{Generation, Options, Sim};

use crate::support::bots::Bot;
use crate::support::{
    BridgeSetup, Kind, TEST_TIMEOUT, TestBroker, Topic, on_every_server, texts_sent_to,
};

on_every_server!(python_answers_200_conversations);

async fn python_answers_200_conversations(kind: Kind) {
    answers_each_message_once(Bot::Python, kind, 200).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Go and NATS"]
async fn go_answers_on_nats() {
    answers_each_message_once(Bot::Go, Kind::Nats, 10).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Maven and Kafka"]
async fn java_answers_on_kafka() {
    answers_each_message_once(Bot::Java, Kind::Kafka, 10).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Node.js and RabbitMQ"]
async fn typescript_answers_on_rabbitmq() {
    answers_each_message_once(Bot::TypeScript, Kind::RabbitMq, 10).await;
}

async fn answers_each_message_once(bot: Bot, kind: Kind, conversations: usize) {
    // Each answer comes back as `message.sent`, which a bot must leave alone.
    let sim = Sim::start(Options { echo_sends: true, ..Options::quiet(Generation::Current) });
    let (sim, broker) = (sim.unwrap(), TestBroker::shared(kind).await);
    let setup = BridgeSetup::new(&sim, &broker).set("outbound.pace", false);
    let (_bridge, agent) = (setup.lead().await, sim.agent());
    let _bot = bot.start(&broker).await;

    let people: Vec<_> =
        (0..conversations).map(|n| agent.conversation(&format!("person-{n}"))).collect();
    let texts = |n: usize| [format!("é \"{n}\" 👋"), format!("and\n{n}")];
    for round in 0..2 {
        for (n, person) in people.iter().enumerate() {
            person.say(&texts(n)[round]);
        }
        let answers = conversations * (round + 1);
        agent.wait_sent(answers, TEST_TIMEOUT).await.unwrap();
        agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap();
    }

    for (n, person) in people.iter().enumerate() {
        let received = texts_sent_to(person);
        assert_eq!(received, texts(n).map(|text| format!("You said: {text}")));
    }
    let mut results = Topic::open(&broker, "results").await;
    let results = results.at_least(2 * conversations).await;
    assert_eq!(results.len(), 2 * conversations);
    assert!(results.iter().all(|one| one.json()["status"] == "sent"));
}
