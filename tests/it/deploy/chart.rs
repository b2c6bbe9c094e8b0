//! What the chart renders and refuses, and the manifests made from it.

use std::fs;
use std::process::Command;

use relay_bridge::sim::WEBHOOK_SECRET;
use serde_json::json;
use tempfile::TempDir;

use super::helm_release::{
    CHART, EVERYTHING, MINIMAL, Release, client, items, temp_file_with, template,
};
use super::pod::Pod;
use super::read;
use crate::support::tools::{in_checkout, installed, stdout_of};

#[test]
fn the_chart_has_the_crates_version() {
    let (chart, version) = (read(&format!("{CHART}/Chart.yaml")), env!("CARGO_PKG_VERSION"));
    assert!(chart.contains(&format!("\nversion: {version}\nappVersion: {version}\n")));
}

#[test]
#[ignore = "needs helm"]
fn the_chart_passes_helm_lint() {
    for values in [MINIMAL, EVERYTHING] {
        stdout_of(client("helm").args(["lint", "--strict", CHART, values]));
    }
}

#[test]
#[ignore = "needs helm and kubectl"]
fn two_values_give_a_confined_pair_of_pods_and_nothing_else() {
    let release = Release::render(&["--set=broker.url=nats://nats,existingSecret=mine"]);
    assert_eq!(release.kinds(), ["ConfigMap", "Deployment", "PodDisruptionBudget"]);
    assert_eq!(release.get("Deployment")["spec"]["replicas"], 2);
    let pod = &release.pod()["spec"];
    assert_eq!(pod["automountServiceAccountToken"], false);
    assert_eq!(pod["enableServiceLinks"], false);
    assert_eq!(pod["volumes"][1]["secret"], json!({"secretName": "mine"}));
    let container = &pod["containers"][0];
    assert_eq!(container["securityContext"]["readOnlyRootFilesystem"], true);
    let pause = container["lifecycle"]["preStop"]["sleep"]["seconds"].as_u64();
    assert!(pod["terminationGracePeriodSeconds"].as_u64().unwrap() > pause.unwrap() + 10);
}

#[test]
#[ignore = "needs helm and kubectl"]
fn the_bridge_accepts_what_the_fullest_values_and_the_manuals_examples_give_it() {
    let secret = [
        ("token", "a"),
        ("webhook-secret", WEBHOOK_SECRET),
        ("broker-password", "p"),
        ("nats-token", "n"),
        ("support-token", "b"),
        ("support-webhook-secret", WEBHOOK_SECRET),
        ("sales-token", "c"),
    ];
    let show = |values: &[&str]| {
        let pod = Pod::create(&Release::render(values), &secret);
        stdout_of(&mut pod.exec(["config", "show"]))
    };
    let shown = show(&[EVERYTHING]);
    for value in ["1000000", "sales-token", "broker-password", "support-webhook-secret"] {
        assert!(shown.contains(value), "no {value} in {shown}");
    }
    let examples = examples("# values.yaml\n");
    assert!(examples.len() >= 3);
    for example in examples {
        show(&[MINIMAL, "--values", temp_file_with(example).path().to_str().unwrap()]);
    }
}

#[test]
#[ignore = "needs helm and kubectl"]
fn routes_from_outside_cannot_reach_the_admin_port() {
    let release = Release::render(&[EVERYTHING]);
    let ingress = &release.get("Ingress")["spec"]["rules"][0]["http"]["paths"][0];
    let route = &release.get("HTTPRoute")["spec"]["rules"][0]["backendRefs"][0];
    for name in [&ingress["backend"]["service"]["name"], &route["name"]] {
        let ports = items(&release.named("Service", name)["spec"]["ports"]);
        assert_eq!(Vec::from_iter(ports.iter().map(|p| &p["targetPort"])), ["webhook"]);
        assert_eq!(ports[0]["name"], ingress["backend"]["service"]["port"]["name"]);
        assert_eq!(ports[0]["port"], route["port"]);
    }
    let rules = items(&release.get("NetworkPolicy")["spec"]["ingress"]);
    let open_to_all = rules.iter().filter(|rule| rule["from"].is_null());
    let ports: Vec<_> = open_to_all.map(|rule| &rule["ports"]).collect();
    assert_eq!(ports, [&json!([{"port": 8080}])]);
}

#[test]
#[ignore = "needs helm"]
fn wrong_values_are_refused_with_their_cause() {
    for (values, cause) in [
        ("broker.url=", "broker.url is required"),
        ("existingSecret=", "existingSecret is required"),
        ("broker.url=sqlite:relay.db", "lost with the pod"),
        ("broker.url= SQLite:relay.db", "lost with the pod"),
        ("broker.url=redis://host", "must start with"),
        ("broker.url=amqp://me:hunter2@host", "cannot hold credentials"),
        ("config.broker.url=sqlite:relay.db", "Set broker.url"),
        ("config.relay.token=hunter2", "config.relay.token_file"),
        ("webhook.ingress.enabled=true", "need webhook.enabled"),
        ("prometheusRule.enabled=true", "needs serviceMonitor"),
        ("serviceMonitor.enabled=true,networkPolicy.enabled=true", "adminFrom"),
        ("replicaCount=3", "replicaCount"),
        ("agents[0].name=Not Valid", "agents"),
    ] {
        let output = template(&[MINIMAL, "--set", values]).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success(), "{values} was accepted");
        assert!(message.contains(cause), "{values}: {message}");
        assert!(!message.contains("hunter2"), "{message}");
    }
}

#[test]
#[ignore = "needs helm"]
fn the_plain_manifests_match_the_chart() {
    let (fresh, helm) = (TempDir::new().unwrap(), installed("helm").join("bin"));
    let path = format!("{}:{}", helm.display(), std::env::var("PATH").unwrap());
    let mut generate = Command::new(in_checkout("deploy/kustomize/generate"));
    stdout_of(generate.arg(fresh.path()).env("PATH", path));
    for name in ["bridge.toml", "deployment.yaml", "poddisruptionbudget.yaml"] {
        assert!(
            read(&format!("deploy/kustomize/{name}"))
                == fs::read_to_string(fresh.path().join(name)).unwrap(),
            "{name} is out of date; run deploy/kustomize/generate"
        );
    }
}

#[test]
#[ignore = "needs kubectl"]
fn the_manuals_overlay_sets_the_image_and_the_broker() {
    let folder = TempDir::new().unwrap();
    let base = in_checkout("deploy/kustomize");
    std::os::unix::fs::symlink(base, folder.path().join("base")).unwrap();
    let overlay = &examples("# kustomization.yaml\n")[0];
    fs::write(folder.path().join("kustomization.yaml"), overlay).unwrap();
    let config = read("deploy/kustomize/bridge.toml").replace("nats://nats:4222", "kafka://mine");
    fs::write(folder.path().join("bridge.toml"), &config).unwrap();

    let release = Release::parse(&stdout_of(client("kubectl").arg("kustomize").arg(folder.path())));
    let image = format!("registry.example.com/relay-bridge:{}", env!("CARGO_PKG_VERSION"));
    assert_eq!(release.pod()["spec"]["containers"][0]["image"], image);
    assert_ne!(release.get("ConfigMap")["metadata"]["name"], "relay-bridge");
    assert_eq!(release.get("ConfigMap")["data"]["bridge.toml"], config);
    stdout_of(&mut Pod::create(&release, &[("token", "a")]).exec(["config", "show"]));
}

/// The YAML blocks of the manual that start with this comment.
fn examples(first_line: &str) -> Vec<String> {
    let page = read("docs/kubernetes.md");
    let blocks = page.split("```").filter_map(|block| block.strip_prefix("yaml\n"));
    let blocks = blocks.filter(|block| block.starts_with(first_line));
    blocks.map(str::to_owned).collect()
}
