//! One bridge, several agents.

use relay_bridge::sim::{Generation, Options, Sim};
use serde_json::json;

use super::rig::{Rig, text, texts, with};
use crate::support::{Kind, Setup, TestBroker};

#[tokio::test]
async fn a_command_finds_its_agent_by_name_or_id_and_a_revoked_one_stops_no_other() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let several = |sim: &Sim, setup: Setup| {
        let entries = ["sales", "support"]
            .iter()
            .zip(sim.agents())
            .map(|(name, agent)| {
                format!("[[agents]]\nname = '{name}'\ntoken = '{}'\n", agent.token())
            });
        std::fs::write(file.path(), entries.collect::<String>()).unwrap();
        let setup = setup.env("RELAY_AGENT_TOKEN", "");
        setup.env("RELAY_BRIDGE_CONFIG", file.path().display())
    };
    let options = Options {
        agents: 2,
        ..Options::quiet(Generation::Current)
    };
    let mut rig = Rig::new(TestBroker::shared(Kind::Sqlite).await, options, several).await;
    let (sales, support) = (rig.agent.clone(), rig.sim.agents()[1].clone());
    let (ana, bo) = (sales.conversation("ana"), support.conversation("bo"));
    let from = |agent: &str, person| with(text(person, agent), json!({"agent": agent}));

    assert_eq!(rig.refused(text(&bo, "whose?")).await, "unknown_agent");
    assert_eq!(rig.refused(from("sales", &bo)).await, "2001");
    sales.revoke_token();
    rig.commands.publish([&from("sales", &ana)]).await;
    for agent in ["Support", support.id()] {
        assert_eq!(rig.performed(from(agent, &bo)).await["agent"], "support");
    }
    sales.restore_token();
    rig.results(5).await;
    assert_eq!(texts(&ana), ["sales"]);
    assert_eq!(texts(&bo), ["Support", support.id()]);
}
