//! Giving existing topics the settings that the [fence](super::fence) needs.
//!
//! The bridge only adds settings, and overrules none that someone has given the topic itself.

use std::sync::Arc;

use futures_util::future::join_all;
use rdkafka::producer::Producer as _;
use tracing::{debug, info, warn};

use super::failure::{SEE_REQUIREMENTS, classify};
use super::native::set_topic_settings;
use super::producer::{Client, Producer};
use super::session::{ATTEMPT, Session, off_runtime};
use super::topics::{Role, Topic, Topics};
use crate::broker::Result;

/// Changes the topics where that can stop no one, and leaves the timestamp limits to [`finish`]:
/// the present leader may be of a release that stamps records by its own clock.
pub async fn begin(session: &Arc<Session>, client: &Client, topics: &mut Topics) {
    let each = topics.0.iter_mut().map(async |topic| {
        rehearse(session, client, topic).await;
        if topic.upgradable && !topic.role.is_fenced() {
            topic.upgradable = apply(session, client, topic).await;
        }
    });
    join_all(each).await;

    // Without Kafka's time, a limit would stop a leader whose clock is behind.
    let state = &topics[Role::State];
    if !state.upgradable && !state.missing_for_fence().is_empty() {
        for topic in topics.0.iter_mut().filter(|topic| topic.role.is_fenced()) {
            topic.upgradable = false;
        }
    }
}

/// For the new holder of the lease.
pub async fn finish(producer: &Producer, has_kafkas_time: bool) {
    let topics = producer.topics.0.iter();
    let left = topics.filter(|topic| topic.upgradable && topic.role.is_fenced());
    join_all(left.map(|topic| apply(&producer.session, &producer.scout, topic))).await;

    // Where settings cannot be read, this is the only sign that they are missing.
    if producer.topics[Role::State].settings.is_empty() && !has_kafkas_time {
        warn!(
            "the topics lack their timestamp settings, so a deposed leader's late records are \
             stored. {SEE_REQUIREMENTS}"
        );
    }
}

/// Finds out whether the bridge may add what `topic` lacks.
pub async fn rehearse(session: &Arc<Session>, client: &Client, topic: &mut Topic) {
    let missing = topic.missing_for_fence();
    let overrules = (missing.iter()).any(|(name, _)| topic.own_settings.contains(*name));
    if session.config.create && !missing.is_empty() && !overrules {
        let outcome = request(session, client, topic, true).await;
        topic.upgradable = outcome.inspect_err(|error| debug!(%error)).is_ok();
    }
}

async fn apply(session: &Arc<Session>, client: &Client, topic: &Topic) -> bool {
    let outcome = request(session, client, topic, false).await;
    let (topic, settings) = (&topic.name, topic.missing_for_fence());
    match &outcome {
        Ok(()) => info!(topic, ?settings, "added settings to a topic"),
        Err(error) => warn!(topic, ?settings, %error, "could not add settings to a topic"),
    }
    outcome.is_ok()
}

async fn request(
    session: &Session,
    client: &Client,
    topic: &Topic,
    validate_only: bool,
) -> Result<()> {
    let (client, name, settings) = (
        client.clone(),
        topic.name.clone(),
        topic.missing_for_fence(),
    );
    let request = off_runtime(move || {
        set_topic_settings(client.client(), &name, &settings, validate_only, ATTEMPT)
            .map_err(|error| classify(&error, &format!("alter topic {name} (AlterConfigs)")))
    });
    session.ending.guard(request).await
}
