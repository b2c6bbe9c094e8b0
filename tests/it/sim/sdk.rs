//! Relay's own Python SDK takes the simulator for Relay.

use std::process::Command;
use std::time::Duration;

use relay_bridge::sim::Generation::Current;
use relay_bridge::sim::{Heartbeat, Options, Sim, WEBHOOK_SECRET};

use crate::support::ports::free_port;
use crate::support::process::Process;
use crate::support::{TEST_TIMEOUT, eventually, tools};

fn script(name: &str, sim: &Sim) -> Command {
    let mut python = tools::python();
    python.arg(tools::in_checkout("tests/python").join(name));
    python.env("RELAY_API_URL", sim.url()).env("RELAY_AGENT_TOKEN", sim.agent().token());
    python
}

#[tokio::test]
#[ignore = "needs Python"]
async fn the_sdk_completes_a_full_sync_and_answers_over_the_socket() {
    for heartbeat in [Heartbeat::ClientPings, Heartbeat::ServerPings] {
        let heartbeat_interval = Duration::from_millis(50);
        let options =
            Options { heartbeat, heartbeat_interval, rate_limits: false, ..Options::new(Current) };
        let sim = Sim::start(options).unwrap();
        let (agent, folder) = (sim.agent(), tempfile::tempdir().unwrap());
        let chat = agent.conversation("person");
        for text in ["one", "two", "three"] {
            chat.say(text);
        }
        agent.expire_pending();
        let question = chat.say("héllo \"there\"");
        let bot = Process::spawn(&script("relay_sdk_socket.py", &sim), &folder.path().join("log"));

        agent.wait_sent(2, TEST_TIMEOUT).await.unwrap();
        agent.renumber_on_replay(true);
        agent.close_sockets(1012);
        chat.say("again");
        let sent = agent.wait_sent(3, TEST_TIMEOUT).await.unwrap();
        let counts = agent
            .wait_until(TEST_TIMEOUT, |counts| counts.pending() == 0 && counts.heartbeats > 1)
            .await
            .unwrap();

        let texts: Vec<_> = sent.iter().map(|sent| sent.text.as_str()).collect();
        assert_eq!(
            texts,
            ["history: one two three héllo \"there\"", "echo: héllo \"there\"", "echo: again"],
            "{}",
            bot.log()
        );
        assert_eq!(sent[1].reply_to.as_deref(), question.message_id.as_deref());
        assert_eq!(
            (counts.resyncs, counts.sockets_opened, counts.sent),
            (1, 2, 3),
            "{}",
            bot.log()
        );
        assert_eq!(agent.violations(), [""; 0]);
    }
}

#[tokio::test]
#[ignore = "needs Python"]
async fn the_sdk_sends_reacts_uploads_and_understands_refusals() {
    let sim = Sim::start(Options::new(Current)).unwrap();
    tools::stdout_of(&mut script("relay_sdk_send.py", &sim));

    let agent = sim.agent();
    assert_eq!(agent.conversation("person").transcript().len(), 10);
    let actions: Vec<_> = agent.actions().iter().map(|action| action.name).collect();
    assert_eq!(actions, ["react", "typing", "stop_typing", "read"]);
}

#[tokio::test]
#[ignore = "needs Python"]
async fn the_sdk_verifies_a_webhook_signed_with_its_secret_and_no_other() {
    let sim = Sim::start(Options::quiet(Current)).unwrap();
    let (agent, folder, port) = (sim.agent(), tempfile::tempdir().unwrap(), free_port());
    let mut command = script("relay_sdk_webhook.py", &sim);
    command.env("RELAY_WEBHOOK_SECRET", WEBHOOK_SECRET).arg(port.to_string());
    let receiver = Process::spawn(&command, &folder.path().join("log"));
    eventually("the receiver listens", TEST_TIMEOUT, async || receiver.log().contains("listening"))
        .await;

    let webhook = agent.add_webhook(&format!("http://127.0.0.1:{port}/"), WEBHOOK_SECRET).unwrap();
    let signed = agent.conversation("person").say("héllo");
    agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap();
    webhook.set_secrets(&["whsec_b3RoZXI="]).unwrap();
    agent.conversation("person").say("signed with another secret");
    let counts = agent.wait_acknowledged(TEST_TIMEOUT).await.unwrap();

    assert!(receiver.log().contains(&format!("verified {}", signed.id)));
    assert_eq!((counts.acknowledged, counts.lost), (1, 1));
}
