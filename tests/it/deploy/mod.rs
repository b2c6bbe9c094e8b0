//! What `deploy/` holds: the chart, the manifests, the image's recipe, the alerts and the dashboard.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod api_server;
mod chart;
mod image;
mod monitoring;
mod pod;
mod release;
mod rollout;

fn read(file: &str) -> String {
    std::fs::read_to_string(crate::support::tools::in_checkout(file)).unwrap()
}
