//! Renders the Helm chart, and looks up objects in the result.

use std::process::Command;

use serde_json::Value;
use tempfile::NamedTempFile;

use crate::support::tools::{in_checkout, stdout_of, tool};

pub const CHART: &str = "deploy/helm/relay-bridge";
pub const MINIMAL: &str = "--values=deploy/helm/relay-bridge/ci/minimal-values.yaml";
pub const EVERYTHING: &str = "--values=deploy/helm/relay-bridge/ci/everything-values.yaml";

/// `helm` or `kubectl`, run in the checkout, with no access to the developer's own clusters.
pub fn client(name: &str) -> Command {
    let mut command = tool(name);
    command.current_dir(in_checkout(".")).env("KUBECONFIG", "/dev/null");
    command
}

pub fn template(arguments: &[&str]) -> Command {
    let mut helm = client("helm");
    helm.args(["template", "relay-bridge", CHART, "--namespace=bots"]).args(arguments);
    helm
}

pub fn temp_file_with(text: impl ToString) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text.to_string()).unwrap();
    file
}

pub struct Release {
    pub objects: Vec<Value>,
}

impl Release {
    pub fn render(arguments: &[&str]) -> Self {
        Self::parse(&stdout_of(&mut template(arguments)))
    }

    /// An empty patch makes kubectl a converter from YAML to JSON.
    pub fn parse(yaml: &str) -> Self {
        let file = temp_file_with(yaml);
        let convert = ["patch", "--local", "--type=merge", "-p={}", "-o=json", "-f"];
        let json = stdout_of(client("kubectl").args(convert).arg(file.path()));
        let objects = serde_json::Deserializer::from_str(&json).into_iter();
        Self { objects: objects.map(Result::unwrap).collect() }
    }

    pub fn kinds(&self) -> Vec<&str> {
        let mut kinds: Vec<_> = self.objects.iter().map(|o| text(&o["kind"])).collect();
        kinds.sort_unstable();
        kinds
    }

    /// The first object of this kind.
    pub fn get(&self, kind: &str) -> &Value {
        let found = self.objects.iter().find(|object| object["kind"] == kind);
        found.unwrap_or_else(|| panic!("no {kind}"))
    }

    pub fn named(&self, kind: &str, name: &Value) -> &Value {
        let mut objects = self.objects.iter();
        let found = objects.find(|o| o["kind"] == kind && o["metadata"]["name"] == *name);
        found.unwrap_or_else(|| panic!("no {kind} {name}"))
    }

    pub fn pod(&self) -> &Value {
        &self.get("Deployment")["spec"]["template"]
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}
