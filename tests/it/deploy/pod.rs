//! Stands in for a kubelet: runs the real binary with only what a rendered Deployment gives it.
//!
//! Mounts are moved under a temporary folder, and ports to free ones on loopback.

use std::fs;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;
use tokio::time::sleep;

use super::helm_release::{Release, items, text};
use crate::support::bridge::http_client;
use crate::support::ports::free_port;
use crate::support::process::Process;
use crate::support::{TEST_TIMEOUT, eventually};

pub struct Pod {
    container: Value,
    environment: Vec<String>,
    process: Option<Process>,
    admin_port: u16,
    webhook_port: u16,
    root: TempDir,
}

impl Pod {
    /// Mounts the volumes. Every Secret holds the keys of `secret`.
    pub fn create(release: &Release, secret: &[(&str, &str)]) -> Self {
        let spec = &release.pod()["spec"];
        let container = spec["containers"][0].clone();
        let (root, admin_port, webhook_port) = (TempDir::new().unwrap(), free_port(), free_port());
        let mounts = items(&container["volumeMounts"]);

        let moved = |path: &str| format!("{}{path}", root.path().display());
        let relocate = |original: &str| {
            let paths = mounts.iter().map(|mount| text(&mount["mountPath"]));
            paths
                .fold(original.to_owned(), |text, at| text.replace(at, &moved(at)))
                .replace("0.0.0.0:9464", &format!("127.0.0.1:{admin_port}"))
                .replace("0.0.0.0:8080", &format!("127.0.0.1:{webhook_port}"))
        };
        for mount in mounts {
            let mut volumes = items(&spec["volumes"]).iter();
            let volume = volumes.find(|v| v["name"] == mount["name"]).unwrap();
            let files = match volume.get("configMap") {
                Some(source) => {
                    let data = release.named("ConfigMap", &source["name"])["data"].as_object();
                    let data = data.unwrap().iter();
                    data.map(|(key, value)| (&**key, text(value))).collect()
                }
                None => secret.to_vec(),
            };
            let folder = moved(text(&mount["mountPath"]));
            fs::create_dir_all(&folder).unwrap();
            for (key, content) in files {
                fs::write(format!("{folder}/{key}"), relocate(content)).unwrap();
            }
        }
        let environment = items(&container["env"])
            .iter()
            .map(|env| format!("{}={}", text(&env["name"]), relocate(text(&env["value"]))))
            .collect();
        Self { container, environment, process: None, admin_port, webhook_port, root }
    }

    /// As `kubectl exec` would run it.
    pub fn exec<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Command {
        let mut command = Command::new("env");
        command.arg("-i").args(&self.environment);
        command.arg(env!("CARGO_BIN_EXE_relay-bridge"));
        command.args(arguments);
        command
    }

    /// Returns once the start-up probe has passed.
    pub async fn start(mut self) -> Self {
        let command = self.exec(items(&self.container["args"]).iter().map(text));
        self.process = Some(Process::spawn(&command, &self.root.path().join("log")));
        self.wait_for("startupProbe").await;
        self
    }

    pub async fn wait_for(&self, probe: &str) {
        eventually(probe, TEST_TIMEOUT, async || self.passes(probe).await).await;
    }

    pub async fn passes(&self, probe: &str) -> bool {
        let get = &self.container[probe]["httpGet"];
        let port = self.port(&get["port"]);
        let url = format!("http://127.0.0.1:{port}{}", text(&get["path"]));
        let response = http_client().get(url).send().await;
        response.is_ok_and(|response| response.status().is_success())
    }

    /// Where the container's port of this name has moved.
    pub fn port(&self, name: &Value) -> u16 {
        let mut ports = items(&self.container["ports"]).iter();
        match ports.find(|port| port["name"] == *name).unwrap()["containerPort"].as_u64() {
            Some(9464) => self.admin_port,
            Some(8080) => self.webhook_port,
            other => panic!("nothing listens on {other:?}"),
        }
    }

    pub async fn status(&self) -> Value {
        let url = format!("http://127.0.0.1:{}/status", self.admin_port);
        let response = http_client().get(url).send().await.unwrap();
        response.json().await.unwrap()
    }

    /// The pre-stop hook, then SIGTERM.
    pub async fn delete(mut self) {
        let pause = self.container["lifecycle"]["preStop"]["sleep"]["seconds"].as_u64();
        sleep(Duration::from_secs(pause.unwrap())).await;
        let process = self.process.as_mut().unwrap();
        process.signal(Signal::SIGTERM);
        let exit = eventually("the pod to end", TEST_TIMEOUT, async || process.exit_status()).await;
        assert!(exit.success(), "{exit}");
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        self.process.iter().for_each(Process::print_log_on_panic);
    }
}
