//! The programs that are measured beside the bridge: its peers, and the bare handler.

use std::process::Command;
use std::time::Duration;

use relay_bridge::sim::Sim;
use tempfile::NamedTempFile;

use crate::baselines::Headers;
use crate::support::TestBroker;
use crate::support::ports::free_port;
use crate::support::process::Process;
use crate::support::tools::{in_checkout, installed};

#[derive(Clone, Copy, PartialEq)]
pub enum ExternalProgram {
    Sdk,
    MqBridge,
    Camel,
    BareHandler(Headers),
}

pub struct RunningProgram {
    pub process: Process,
    pub webhook_port: u16,
    _log: NamedTempFile,
}

impl ExternalProgram {
    pub fn name(self) -> String {
        match self {
            Self::Sdk => "Relay's Python SDK".into(),
            Self::MqBridge => "mq-bridge".into(),
            Self::Camel => "Apache Camel".into(),
            Self::BareHandler(headers) => headers.label("bare handler"),
        }
    }

    pub fn warm_up(self) -> Duration {
        Duration::from_secs(if self == Self::Camel { 30 } else { 0 })
    }

    pub fn start(self, sim: &Sim, broker: &TestBroker) -> RunningProgram {
        let python = |script: &str| {
            let mut python = Command::new(installed("peers").join("bin/python"));
            python.arg(in_checkout("benches/peers").join(script));
            python
        };
        let mut command = match self {
            Self::Sdk => python("sdk_peer.py"),
            Self::MqBridge => python("mq_bridge_peer.py"),
            Self::Camel => {
                let mut java = Command::new("java");
                java.args(["-XX:+UseParallelGC", "-Xmx512m", "-cp"])
                    .arg(installed("camel").join("*"))
                    .arg(in_checkout("benches/peers/CamelPeer.java"));
                java
            }
            Self::BareHandler(headers) => {
                let mut this = Command::new(std::env::current_exe().unwrap());
                this.arg(match headers {
                    Headers::None => "bare-handler",
                    Headers::AsTheBridge => "bare-handler-with-headers",
                });
                this
            }
        };
        let (webhook_port, log) = (free_port(), NamedTempFile::new().unwrap());
        command
            .env("BROKER_URL", &broker.url)
            .env("EVENTS", format!("{}.events", broker.prefix))
            .env("PORT", webhook_port.to_string())
            .env("RELAY_API_URL", sim.url())
            .env("RELAY_AGENT_TOKEN", sim.agent().token());
        RunningProgram { process: Process::spawn(&command, log.path()), webhook_port, _log: log }
    }
}

impl Drop for RunningProgram {
    fn drop(&mut self) {
        self.process.print_log_on_panic();
    }
}
