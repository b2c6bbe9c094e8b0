//! Widens the duplicate window of a stream that the bridge once created with the server's default.

use std::time::Duration;

use async_nats::jetstream::stream::Info;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tracing::{debug, info};

use super::client::NatsClient;
use super::permissions::RequiredSubjects;
use super::stream_spec::StreamSpec;
use crate::broker::Result;
use crate::config::BrokerConfig;

const SERVER_DEFAULT: Duration = Duration::from_secs(120);

/// A stream is left alone if someone has chosen its window, its name or its subjects.
fn should_widen(config: &BrokerConfig, spec: &StreamSpec, info: &Info) -> bool {
    config.create
        && spec.duplicate_window() > SERVER_DEFAULT
        && info.config.duplicate_window == SERVER_DEFAULT
        && info.config.name == spec.name
        && info.config.subjects == [spec.filter.as_str()]
}

/// Whether [`widen`] would change the stream, given the user's permissions.
pub async fn would_widen(config: &BrokerConfig, spec: &StreamSpec, info: &Info) -> bool {
    let update = RequiredSubjects::to_update(spec);
    should_widen(config, spec, info) && update.check(config).await.is_ok()
}

/// Returns the stream as it is afterwards. If the update fails, its warnings say what to run.
pub async fn widen(config: &BrokerConfig, spec: &StreamSpec, mut info: Info) -> Info {
    if should_widen(config, spec, &info) {
        match update(config, spec).await {
            Ok(()) => {
                info!(stream = spec.name, "widened a stream's duplicate window");
                info.config.duplicate_window = spec.duplicate_window();
            }
            Err(error) => debug!(%error, "could not widen a stream's duplicate window"),
        }
    }
    info
}

async fn update(config: &BrokerConfig, spec: &StreamSpec) -> Result<()> {
    // A permission violation closes the connection, so this has its own.
    let (client, stream) = (NatsClient::connect(config).await?, &spec.name);
    // Untyped, because the library's `update_stream` would reset the settings that it does not know.
    let (read, write) = (format!("STREAM.INFO.{stream}"), format!("STREAM.UPDATE.{stream}"));
    let mut info: Value = client.api.request(&read, json!({})).await?;
    let mut settings = info.get_mut("config").map(Value::take).unwrap_or_default();
    if let Some(window) = settings.get_mut("duplicate_window") {
        *window = json!(spec.duplicate_window().as_nanos());
    }
    client.api.request::<IgnoredAny>(&write, settings).await.map(drop)
}
