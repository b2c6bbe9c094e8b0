//! The examples, the schema and the manual stay true.

use std::fs;

use relay_bridge::internals::config::{json_schema, reference_table};

use super::{TOKEN, WHSEC, bridge, finish};
use crate::support::tools::in_checkout;

const UPDATE: &str = "UPDATE_GENERATED=1 cargo test --test it generated";

pub fn keep_current(file: &str, expected: &str) {
    if std::env::var_os("UPDATE_GENERATED").is_some() {
        fs::write(in_checkout(file), expected).unwrap();
    }
    assert!(read(file) == expected, "{file} is out of date; run {UPDATE}");
}

pub fn read(file: &str) -> String {
    fs::read_to_string(in_checkout(file)).unwrap()
}

#[test]
fn the_schema_and_the_reference_match_the_keys() {
    keep_current("config/config.schema.json", &format!("{:#}\n", json_schema()));
    let (page, marker) = (read("docs/configuration.md"), format!("{UPDATE} -->\n"));
    let (prose, _) = page.split_once(&marker).unwrap();
    keep_current("docs/configuration.md", &format!("{prose}{marker}\n{}", reference_table()));
}

#[test]
fn every_example_loads_with_what_its_comment_asks_for() {
    let folder = tempfile::tempdir().unwrap();
    let secrets = folder.path().join("secrets");
    fs::create_dir(&secrets).unwrap();
    for (name, text) in
        [("support-token", "a"), ("sales-token", "b"), ("sales-webhook-secret", WHSEC)]
    {
        fs::write(secrets.join(name), text).unwrap();
    }
    let files = fs::read_dir(in_checkout("config")).unwrap().map(|entry| entry.unwrap().path());
    let files = files.filter(|path| path.extension().is_some_and(|end| end == "toml"));
    let mut examples: Vec<_> = files.map(|path| fs::read_to_string(path).unwrap()).collect();
    let page = read("docs/configuration.md");
    let snippets = page.split("```toml\n").skip(1);
    examples.extend(snippets.map(|rest| rest.split("```").next().unwrap().to_owned()));
    assert!(examples.len() >= 6);

    for example in examples {
        fs::write(folder.path().join("example.toml"), &example).unwrap();
        let variables = [TOKEN, ("RELAY_BRIDGE_BROKER__PASSWORD", "p")].into_iter();
        let mut show = bridge("config show --config example.toml");
        show.current_dir(&folder).envs(variables.filter(|(name, _)| example.contains(name)));
        let (status, _, stderr) = finish(&mut show);
        assert_eq!(status, 0, "{example}\n{stderr}");
    }
}
