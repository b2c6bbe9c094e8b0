//! A bridge that cannot use the backlog runs without it, and only then.

use relay_bridge::internals::broker::{self, ConfiguredConnector, Session};
use relay_bridge::internals::config::BrokerConfig;
use relay_bridge::sim::{Generation, Options};
use serde_json::{Value, json};

use crate::support::command::run;
use crate::support::{
    Kind, Server, TEST_TIMEOUT, TestBroker, Testbed, eventually, on_every_server, texts_sent_to,
};

on_every_server!(a_missing_backlog_is_a_warning_until_it_is_created);

/// A testbed for the bridge that `url` and `prefix` describe.
pub fn testbed(kind: Kind, url: &str, prefix: &str) -> Testbed {
    let mut broker = TestBroker::at(kind, url);
    broker.prefix = prefix.into();
    Testbed::new(Options::quiet(Generation::Current), broker)
}

/// `check` warns and passes, and `run` warns and sends. `cause` is part of the reason they give.
pub async fn assert_runs_without_backlog(bed: &Testbed, cause: &str) {
    (run(&bed.setup, "check").await.exits(0)).has_line(&["warn", "`cancel` fails"]);
    let warnings = warnings_of_working_bridge(bed).await;
    let [warning] = &warnings[..] else { panic!("{warnings:?}") };
    let text = warning.to_string();
    let expected = ["runs without", ".backlog", "`cancel` fails", cause, "restart"];
    assert!(expected.iter().all(|words| text.contains(words)), "{text}");
}

async fn warnings_of_working_bridge(bed: &Testbed) -> Vec<Value> {
    let mut bridge = bed.setup.lead().await;
    let person = bed.person("ana");
    person.say("hello");
    assert_eq!(bed.sim.agent().wait_acknowledged(TEST_TIMEOUT).await.unwrap().lost, 0);
    let text = format!("answer-{}", texts_sent_to(&person).len());
    let send = format!("send --conversation {} --text {text}", person.id());
    bed.run_tool(&send).await.exits(0);
    assert_eq!(texts_sent_to(&person).last(), Some(&text));
    let warnings = bridge.status().await["warnings"].as_array().unwrap().clone();
    assert!(bridge.terminate().await.success());
    warnings
}

async fn a_missing_backlog_is_a_warning_until_it_is_created(kind: Kind) {
    let mut bed = Testbed::on(kind).await;
    bed.setup = bed.setup.set("broker.create", false);
    let config = BrokerConfig::from_url(&bed.broker.url, &bed.broker.prefix).unwrap();
    let required = config.destinations.required();
    let (session, _) = Session::open(&ConfiguredConnector(config), &required).await.unwrap();
    session.close().await;
    assert_runs_without_backlog(&bed, "--requirements").await;
    let printed = run(&bed.setup, "check --requirements").await.exits(0);
    printed.has_line(&[bed.broker.destinations().backlog.name()]);

    bed.broker.open_session().await.close().await;
    assert!(!run(&bed.setup, "check").await.exits(0).stdout.contains("warn"));
    assert_eq!(warnings_of_working_bridge(&bed).await, [Value::Null; 0]);
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn rabbitmq_permissions_from_before_the_backlog_suffice() {
    let server = Server::start(Kind::RabbitMq).await;
    let url = format!("amqp://bridge:secret@127.0.0.1:{}", server.port());
    let config = BrokerConfig::from_url(&url, "relay").unwrap();
    let names = &config.destinations;
    let mut bed = testbed(Kind::RabbitMq, &url, "relay");
    bed.setup = bed.setup.set("broker.create", false);

    let refused = "refused for user 'bridge'";
    for (destinations, write, read, cause) in [
        (names.required(), "", "", "relay.backlog"),
        (names.all(), "", "|backlog", refused),
        (names.all(), "|backlog", "", refused),
    ] {
        let printed = broker::requirements(&config, &destinations).unwrap();
        let mut definitions: Value = printed.parse().unwrap();
        let common = r"outbound|dead-letters|inbox|state|state\.copies|state\.temporary\..*";
        definitions["users"] = json!([{"name": "bridge", "password": "secret", "tags": []}]);
        let write = format!(r"^(relay\.(events|results|{common}{write})|amq\.default)$");
        definitions["permissions"] = json!([{
            "vhost": "/",
            "user": "bridge",
            "configure": r"^(relay\.state\.temporary\..*)$",
            "write": write,
            "read": format!(r"^relay\.({common}{read})$"),
        }]);
        let file = server.dir().join("definitions.json");
        std::fs::write(&file, definitions.to_string()).unwrap();
        server.rabbitmqctl(&["import_definitions", file.to_str().unwrap()]).await;
        // An import goes on in the background, and its bindings come last.
        let last = destinations.last().unwrap().name();
        eventually("the import", TEST_TIMEOUT, async || {
            let bindings = server.rabbitmqctl(&["list_bindings", "source_name"]).await;
            let granted = server.rabbitmqctl(&["list_permissions"]).await;
            bindings.contains(last) && granted.contains(&write)
        })
        .await;
        assert_runs_without_backlog(&bed, cause).await;
    }
}
