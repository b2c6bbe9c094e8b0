//! Gives existing topics the settings that the [fence](super::fence) needs.
//!
//! The bridge only adds settings. It overrules none that someone has set on the topic itself.

use futures_util::future::join_all;
use rdkafka::producer::Producer as _;
use tracing::{debug, info, warn};

use super::connection_state::{ATTEMPT_TIMEOUT, run_blocking};
use super::error::{SEE_REQUIREMENTS, classify};
use super::metadata::MetadataClient;
use super::native::set_topic_settings;
use super::topic::{Topic, Topics};
use crate::broker::Result;

/// Adds the settings that cannot disturb a running leader. The age limits wait for [`finish`],
/// because that leader may be an earlier release, which stamps records by its own clock.
pub async fn begin(metadata: &MetadataClient, topics: &mut Topics) {
    let all = topics.destinations.iter_mut().chain([&mut topics.state]);
    let upgrades = all.map(async |topic| {
        topic.upgradable = may_upgrade(metadata, topic).await;
        if topic.upgradable && !topic.kind.is_fenced() {
            topic.upgradable = upgrade(metadata, topic).await;
        }
    });
    join_all(upgrades).await;

    // Unless the state topic gives Kafka's time, an age limit would stop a leader with a slow clock.
    if !topics.state.upgradable && !topics.state.missing_fence_settings().is_empty() {
        for topic in &mut topics.destinations {
            topic.upgradable &= !topic.kind.is_fenced();
        }
    }
}

/// Adds the age limits. The process that has just acquired the lease calls it.
pub async fn finish(metadata: &MetadataClient, topics: &Topics, has_log_append_time: bool) {
    let left = topics.iter().filter(|topic| topic.upgradable && topic.kind.is_fenced());
    join_all(left.map(|topic| upgrade(metadata, topic))).await;

    // If settings cannot be read, the lease records' timestamps are the only sign of missing ones.
    if topics.state.settings.is_empty() && !has_log_append_time {
        warn!(
            "the topics lack their timestamp settings, so a deposed leader's late records are \
             stored. {SEE_REQUIREMENTS}"
        );
    }
}

/// Whether `topic` lacks settings, and the bridge may add them. Changes nothing.
pub async fn may_upgrade(metadata: &MetadataClient, topic: &Topic) -> bool {
    let missing = topic.missing_fence_settings();
    let overrules = missing.iter().any(|(name, _)| topic.own_settings.contains(*name));
    if !metadata.context().config.create || missing.is_empty() || overrules {
        return false;
    }
    let outcome = add_settings(metadata, topic, true).await;
    outcome.inspect_err(|error| debug!(%error)).is_ok()
}

/// Returns whether it worked.
async fn upgrade(metadata: &MetadataClient, topic: &Topic) -> bool {
    let outcome = add_settings(metadata, topic, false).await;
    let (topic, settings) = (&topic.name, topic.missing_fence_settings());
    match &outcome {
        Ok(()) => info!(topic, ?settings, "added settings to a topic"),
        Err(error) => warn!(topic, ?settings, %error, "could not add settings to a topic"),
    }
    outcome.is_ok()
}

async fn add_settings(metadata: &MetadataClient, topic: &Topic, validate_only: bool) -> Result<()> {
    let (client, name) = (metadata.0.clone(), topic.name.clone());
    let settings = topic.missing_fence_settings();
    let request = run_blocking(move || {
        set_topic_settings(client.client(), &name, &settings, validate_only, ATTEMPT_TIMEOUT)
            .map_err(|error| classify(&error, &format!("alter topic {name} (AlterConfigs)")))
    });
    metadata.context().latch.guard(request).await?
}
