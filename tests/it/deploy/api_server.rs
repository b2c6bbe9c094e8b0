//! The chart against a real kube-apiserver. There is no kubelet, so nothing is ever run.

use std::fs;
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::helm_release::{CHART, EVERYTHING, MINIMAL, Release, client, temp_file_with};
use crate::support::ports::free_port;
use crate::support::process::Process;
use crate::support::tools::{stdout_of, tool};
use crate::support::{Certificates, TEST_TIMEOUT, eventually};

/// Kinds that a plain API server lacks, because other projects define them.
const CUSTOM_KINDS: [&str; 3] = ["HTTPRoute", "PrometheusRule", "ServiceMonitor"];

#[tokio::test]
#[ignore = "needs etcd, kube-apiserver, helm and kubectl"]
async fn a_namespace_that_enforces_restricted_admits_everything() {
    let cluster = ApiServer::start().await;
    let level = json!({
        "pod-security.kubernetes.io/enforce": "restricted",
        "pod-security.kubernetes.io/warn": "restricted",
    });
    let metadata = json!({"name": "bots", "labels": level});
    let namespace =
        temp_file_with(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}));
    stdout_of(cluster.client("kubectl").args(["create", "-f"]).arg(namespace.path()));

    let plain = stdout_of(client("kubectl").args(["kustomize", "deploy/kustomize"]));
    let releases =
        [Release::render(&[MINIMAL]), Release::render(&[EVERYTHING]), Release::parse(&plain)];
    for release in &releases {
        // Enforcement looks only at Pods; a Deployment would pass with a warning.
        let mut objects = vec![pod_of(release)];
        objects.extend(release.objects.iter().cloned());
        objects.retain(|object| CUSTOM_KINDS.iter().all(|kind| object["kind"] != *kind));
        let output = cluster.dry_run(&objects);
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        assert!(output.status.success());
        assert_eq!(String::from_utf8_lossy(&output.stdout).lines().count(), objects.len());
    }

    let mut as_root = pod_of(&releases[0]);
    as_root["spec"]["securityContext"]["runAsUser"] = 0.into();
    let refusal = cluster.dry_run(&[as_root]);
    assert!(!refusal.status.success());
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("violates PodSecurity"));

    let install = ["upgrade", "--install", "relay-bridge", CHART, MINIMAL];
    let notes = stdout_of(cluster.client("helm").args(install));
    assert!(notes.contains("rollout status deployment/relay-bridge"), "{notes}");
    stdout_of(cluster.client("helm").args(install).arg("--set=webhook.enabled=true"));
    stdout_of(cluster.client("kubectl").args(["get", "service", "relay-bridge"]));
}

fn pod_of(release: &Release) -> Value {
    let mut pod = release.pod().clone();
    pod["apiVersion"] = "v1".into();
    pod["kind"] = "Pod".into();
    pod["metadata"]["name"] = "replica".into();
    pod
}

struct ApiServer {
    processes: [Process; 2],
    folder: TempDir,
    _certificates: Certificates,
}

impl ApiServer {
    async fn start() -> Self {
        let (folder, certificates) = (TempDir::new().unwrap(), Certificates::generate());
        let (cert, key) = (certificates.server.cert.display(), certificates.server.key.display());
        let [etcd_url, peer_url] = [(); 2].map(|()| format!("http://127.0.0.1:{}", free_port()));
        let (port, token) = (free_port(), uuid::Uuid::new_v4().to_string());
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": {
                "server": format!("https://127.0.0.1:{port}"),
                "certificate-authority": certificates.ca,
            }}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "bots"}}],
            "current-context": "test",
        });
        fs::write(folder.path().join("kubeconfig"), kubeconfig.to_string()).unwrap();
        fs::write(folder.path().join("tokens"), format!("{token},test,test,system:masters"))
            .unwrap();

        let mut etcd = tool("etcd");
        etcd.args([
            format!("--listen-client-urls={etcd_url}"),
            format!("--advertise-client-urls={etcd_url}"),
            format!("--listen-peer-urls={peer_url}"),
            format!("--initial-advertise-peer-urls={peer_url}"),
            format!("--initial-cluster=default={peer_url}"),
        ]);
        let mut api = tool("kube-apiserver");
        api.args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--token-auth-file=tokens",
            "--service-account-issuer=test",
            "--service-cluster-ip-range=10.0.0.0/24",
            // No controller runs to give a namespace its default account.
            "--disable-admission-plugins=ServiceAccount",
            &format!("--etcd-servers={etcd_url}"),
            &format!("--secure-port={port}"),
            &format!("--tls-cert-file={cert}"),
            &format!("--tls-private-key-file={key}"),
            &format!("--service-account-key-file={cert}"),
            &format!("--service-account-signing-key-file={key}"),
        ]);
        let server = Self {
            processes: [(etcd, "etcd.log"), (api, "api.log")].map(|(mut command, log)| {
                Process::spawn(command.current_dir(&folder), &folder.path().join(log))
            }),
            folder,
            _certificates: certificates,
        };
        let mut ask = server.client("kubectl");
        ask.args(["get", "--raw=/readyz"]);
        eventually("the API server", TEST_TIMEOUT, async || {
            tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()
                && ask.output().unwrap().status.success()
        })
        .await;
        server
    }

    fn client(&self, name: &str) -> Command {
        let mut command = client(name);
        command
            .env("KUBECONFIG", self.folder.path().join("kubeconfig"))
            .env("KUBECACHEDIR", self.folder.path().join("cache"));
        command
    }

    fn dry_run(&self, objects: &[Value]) -> Output {
        let list = temp_file_with(json!({"apiVersion": "v1", "kind": "List", "items": objects}));
        let mut kubectl = self.client("kubectl");
        kubectl.args(["create", "--dry-run=server", "--validate=strict", "-f"]);
        kubectl.arg(list.path()).output().unwrap()
    }
}

impl Drop for ApiServer {
    fn drop(&mut self) {
        self.processes.iter().for_each(Process::print_log_on_panic);
    }
}
