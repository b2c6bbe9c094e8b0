//! The JSON Schemas and the AsyncAPI document match the code.

use std::process::Command;

use relay_bridge::internals::config::BrokerConfig;
use relay_bridge::internals::model::{BACKFILLED, CommandResult, Fields, GAP};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema};
use serde_json::Value;

use crate::config::generated::{keep_current, read};
use crate::support::tools::{in_checkout, installed, run_blocking, stdout_of};
use crate::support::{Kind, Testbed, Topic};

/// Draft 7 is the one that AsyncAPI builds on.
fn schema<T: JsonSchema>(direction: fn(SchemaSettings) -> SchemaSettings) -> Schema {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let generator = direction(settings).into_generator();
    generator.into_root_schema_for::<T>()
}

#[test]
fn the_schemas_match_the_types_and_the_manual_names_every_field() {
    let manual = read("docs/sending.md");
    for (name, schema) in [
        ("command", schema::<Fields>(SchemaSettings::for_deserialize)),
        ("result", schema::<CommandResult>(SchemaSettings::for_serialize)),
    ] {
        let schema = schema.to_value();
        keep_current(&format!("config/{name}.schema.json"), &format!("{schema:#}\n"));
        for field in schema["properties"].as_object().unwrap().keys() {
            assert!(manual.contains(&format!("`{field}`")), "{field}");
        }
    }
}

#[tokio::test]
#[ignore = "needs Node.js and NATS"]
async fn the_asyncapi_parser_accepts_the_document_and_it_names_what_a_bridge_writes() {
    let document: Value = run_blocking(|| {
        let mut node = Command::new("node");
        node.env("NODE_PATH", installed("asyncapi").join("node_modules"));
        node.args(["tests/asyncapi/parse.cjs", "config/asyncapi.yaml"].map(in_checkout));
        stdout_of(&mut node).parse().unwrap()
    })
    .await;
    let channels = document["channels"].as_object().unwrap();
    let channel = |name: &str| {
        let found = channels.values().find(|channel| channel["address"] == name);
        found.unwrap_or_else(|| panic!("no channel is {name}"))
    };
    let config = BrokerConfig::from_url("nats://host", "relay").unwrap();
    for destination in config.destinations.all() {
        channel(destination.name());
    }
    channel(&config.state_name);
    let events = channel(config.destinations.events.name()).to_string();
    assert!(events.contains(GAP) && events.contains(BACKFILLED));

    let bed = Testbed::on(Kind::Nats).await;
    let _bridge = bed.setup.lead().await;
    bed.person("ada").say("hi");
    bed.pipe_to_tool("{}", "send").await.exits(1);
    for destination in ["events", "results", "dead-letters"] {
        let messages = channel(&format!("relay.{destination}"))["messages"].as_object();
        let described = &messages.unwrap().values().next().unwrap()["headers"]["properties"];
        let mut topic = Topic::open(&bed.broker, destination).await;
        let written = topic.at_least(1).await[0].headers.keys();
        // The others are the broker's own spelling of the id and the content type.
        let ours = written.filter(|name| name.starts_with("bridge-") || name.starts_with("ce-"));
        for name in ours.filter(|name| *name != "ce-datacontenttype") {
            let name = name.replace("ce-", "ce_");
            assert!(described.get(&name).is_some(), "{destination}: {name}");
        }
    }
}
