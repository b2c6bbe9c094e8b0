//! `demo`, `tail`, `send` and `dead-letters`, through the real binary.

mod dead_letters;
mod demo;
mod generated;
mod send;
mod tail;
mod tool;

use relay_bridge::sim::{Conversation, Generation, Options, Sim};

use self::tool::{Ended, Tool};
use crate::support::{Kind, Setup, TestBroker};

/// A simulator and a prefix, with no bridge yet.
struct Stage {
    sim: Sim,
    broker: TestBroker,
    setup: Setup,
}

impl Stage {
    async fn new(kind: Kind) -> Self {
        Self::on(TestBroker::shared(kind).await)
    }

    fn on(broker: TestBroker) -> Self {
        let sim = Sim::start(Options::quiet(Generation::Current)).unwrap();
        let setup = Setup::new(&sim, &broker).set("outbound.pace", false);
        Self { sim, broker, setup }
    }

    fn person(&self, name: &str) -> Conversation {
        self.sim.agent().conversation(name)
    }

    /// Arguments are apart by spaces. No tool gets the token.
    fn command(&self, arguments: &str) -> std::process::Command {
        let arguments: Vec<_> = arguments.split(' ').collect();
        let setup = self.setup.clone().env("RELAY_AGENT_TOKEN", "");
        setup.command(&arguments)
    }

    fn start(&self, arguments: &str) -> Tool {
        Tool::start(self.command(arguments))
    }

    async fn run(&self, arguments: &str) -> Ended {
        self.start(arguments).end().await
    }

    async fn pipe(&self, input: impl AsRef<[u8]>, arguments: &str) -> Ended {
        let mut tool = self.start(arguments);
        tool.write(input).await;
        tool.end().await
    }
}

fn heard(person: &Conversation) -> Vec<String> {
    let transcript = person.transcript().into_iter();
    transcript.map(|sent| sent.text).collect()
}
