//! Widening the duplicate window of a stream that the bridge has made with the server's default.

use std::time::Duration;

use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tracing::{debug, info};

use super::api::StreamInfo;
use super::link::Link;
use super::plan::Plan;
use crate::broker::Result;
use crate::config::BrokerConfig;

const SERVERS_DEFAULT: Duration = Duration::from_secs(120);

/// A window, a name or subjects that someone has chosen are left alone.
pub fn is_to_be_widened(config: &BrokerConfig, plan: &Plan, info: &StreamInfo) -> bool {
    let found = &info.config;
    config.create
        && plan.duplicate_window() > SERVERS_DEFAULT
        && found.duplicate_window == SERVERS_DEFAULT
        && found.name == plan.stream
        && found.subjects == [plan.filter.as_str()]
}

/// Returns the stream as it is afterwards. If that is unchanged, its problems say what to run.
pub async fn widen(config: &BrokerConfig, plan: &Plan, mut info: StreamInfo) -> StreamInfo {
    if is_to_be_widened(config, plan, &info) {
        match update(config, plan).await {
            Ok(()) => {
                info!(stream = plan.stream, "widened a stream's duplicate window");
                info.config.duplicate_window = plan.duplicate_window();
            }
            Err(error) => debug!(%error, "could not widen a stream's duplicate window"),
        }
    }
    info
}

async fn update(config: &BrokerConfig, plan: &Plan) -> Result<()> {
    // On a connection of its own, because a denial ends one.
    let (link, stream) = (Link::open(config).await?, &plan.stream);
    // Untyped, so that the settings which the client library does not know are kept.
    let mut info: Value = link
        .call(&format!("STREAM.INFO.{stream}"), json!({}))
        .await?;
    let mut settings = info.get_mut("config").map(Value::take).unwrap_or_default();
    if let Some(window) = settings.get_mut("duplicate_window") {
        *window = json!(plan.duplicate_window().as_nanos());
    }
    let operation = format!("STREAM.UPDATE.{stream}");
    link.call::<IgnoredAny>(&operation, settings)
        .await
        .map(drop)
}
