//! One bridge, several agents.

use std::sync::Arc;

use relay_bridge::internals::bridge::AgentRegistry;
use relay_bridge::internals::config::Settings;
use relay_bridge::internals::relay::Relay;
use relay_bridge::internals::telemetry::{Health, Metrics};
use relay_bridge::sim::{Generation, Options, Sim};
use serde_json::json;

use super::testbed::{OutboundTestbed, text, texts, with};
use crate::support::{BridgeSetup, Kind, TEST_TIMEOUT, TestBroker, eventually};

#[tokio::test]
async fn a_command_finds_its_agent_by_name_or_id_and_a_revoked_one_stops_no_other() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let several = |sim: &Sim, setup: BridgeSetup| {
        let entries = ["sales", "support"].iter().zip(sim.agents()).map(|(name, agent)| {
            format!("[[agents]]\nname = '{name}'\ntoken = '{}'\n", agent.token())
        });
        std::fs::write(file.path(), entries.collect::<String>()).unwrap();
        let setup = setup.env("RELAY_AGENT_TOKEN", "");
        setup.env("RELAY_BRIDGE_CONFIG", file.path().display())
    };
    let options = Options { agents: 2, ..Options::quiet(Generation::Current) };
    let mut bed =
        OutboundTestbed::new(TestBroker::shared(Kind::Sqlite).await, options, several).await;
    let (sales, support) = (bed.agent.clone(), bed.sim.agents()[1].clone());
    let (ana, bo) = (sales.conversation("ana"), support.conversation("bo"));
    let from = |agent: &str, person| with(text(person, agent), json!({"agent": agent}));

    assert_eq!(bed.refused(text(&bo, "whose?")).await, "unknown_agent");
    assert_eq!(bed.refused(from("sales", &bo)).await, "2001");
    sales.revoke_token();
    bed.commands.publish([&from("sales", &ana)]).await;
    for agent in ["Support", support.id()] {
        assert_eq!(bed.performed(from(agent, &bo)).await["agent"], "support");
    }
    sales.restore_token();
    bed.results(5).await;
    assert_eq!(texts(&ana), ["sales"]);
    assert_eq!(texts(&bo), ["Support", support.id()]);
}

#[tokio::test]
async fn a_token_that_changes_just_as_an_identification_ends_is_noticed() {
    relay_bridge::internals::util::tls::choose_provider();
    let sim = Sim::start(Options { agents: 2, ..Options::quiet(Generation::Current) }).unwrap();
    let variables = [
        ("RELAY_AGENT_TOKEN", sim.agent().token().to_string()),
        ("RELAY_API_URL", sim.url().to_string()),
        ("RELAY_BRIDGE_BROKER__URL", "sqlite:unused".into()),
    ];
    let variables = variables.map(|(name, value)| (name.into(), value.into()));
    let config = Settings::read(None, variables, &[]).unwrap().config().unwrap();
    let (relay, health) =
        (Relay::new(&config.relay).unwrap(), Health::new("test", "", "sqlite", "relay"));
    let registry =
        Arc::new(AgentRegistry::new(&config.agents, relay, &health, &Metrics::default()));
    let registered = registry.default_agent().unwrap().clone();
    tokio::spawn(registry.clone().keep_identified(registered.clone()));

    let agents = sim.agents();
    for round in 0..16 {
        let (present, next) = (&agents[round % 2], &agents[(round + 1) % 2]);
        let is_present = async || registered.wait_identified().await.0.id == present.id();
        eventually("the token's agent", TEST_TIMEOUT, is_present).await;
        assert!(registry.find(present.id()).is_some() && registry.find(next.id()).is_none());
        registered.revalidate();
        registered.config.token.replace(&next.token());
    }
}
