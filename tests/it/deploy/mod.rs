//! Tests `deploy/`: the chart, the manifests, the Dockerfile, the alerts and the dashboard.

mod api_server;
mod chart;
mod helm_release;
mod image;
mod monitoring;
mod pod;
mod rollout;

fn read(file: &str) -> String {
    std::fs::read_to_string(crate::support::tools::in_checkout(file)).unwrap()
}
