//! `check` for Kafka: tries topics, settings and permissions without changing anything.

use futures_util::future::join_all;

use super::client::{self, group_id};
use super::connection_state::{FAILOVER_TIMEOUT, KafkaContext};
use super::consumer::{AssignedConsumer, ReadMode};
use super::error::{SEE_REQUIREMENTS, is_too_large};
use super::metadata::MetadataClient;
use super::offset_lists::ends;
use super::producer::enqueue;
use super::provision::{KafkaAdmin, may_create};
use super::topic::{Topic, TopicKind, TopicLayout, TopicSpec};
use super::wire::KafkaRecord;
use super::{fence_upgrade, topic_warnings};
use crate::broker::{Check, Offsets, Result};
use crate::model::destination::Destination;

/// On a topic with a higher size limit, trying a write would cost too much.
const MAX_TRIAL_BYTES: usize = 16 << 20;

pub async fn inspect(
    metadata: &MetadataClient,
    destinations: &[Destination],
) -> Result<Vec<Check>> {
    let context = metadata.context();
    let specs = TopicSpec::all(&context.config, destinations);
    let is_consumed =
        |spec: &&TopicSpec| matches!(spec.kind, TopicKind::Commands | TopicKind::Inbox);
    let inspector = TopicInspector {
        context,
        metadata,
        admin: KafkaAdmin::open(context).await?,
        group_topic: specs.iter().find(is_consumed).map(|spec| spec.name.clone()),
    };
    let mut checks = Vec::new();
    for of_topic in join_all(specs.into_iter().map(|spec| inspector.inspect(spec))).await {
        checks.extend(of_topic?);
    }
    Ok(checks)
}

pub async fn try_read(metadata: &MetadataClient, topic: &Topic) -> Result<String> {
    let context = metadata.context();
    let end = ends(&metadata.offset_ranges(topic).await?).offset(0);
    let consumer = AssignedConsumer::open(context, topic, ReadMode::Lookup).await?;
    consumer.assign(Offsets::single(end)).await?;
    context.with_timeout(FAILOVER_TIMEOUT, consumer.next()).await?;
    Ok("allowed".into())
}

struct TopicInspector<'a> {
    context: &'a KafkaContext,
    metadata: &'a MetadataClient,
    admin: Option<KafkaAdmin>,
    /// All consumed topics share one group, so its permission is tried only on this one.
    group_topic: Option<String>,
}

impl TopicInspector<'_> {
    async fn inspect(&self, spec: TopicSpec) -> Result<Vec<Check>> {
        let (config, name) = (&self.context.config, spec.name.clone());
        let subject = format!("topic {name}");
        let mut topic = match self.metadata.find_topic(&name, FAILOVER_TIMEOUT).await {
            Ok(Some(layout)) => Topic::new(spec, layout),
            Ok(None) => return Ok(vec![Check::of(subject, self.try_create(&spec).await)?]),
            Err(error) => return Ok(vec![Check::of(subject, Err(error))?]),
        };
        let mut checks = vec![Check::of(subject.clone(), self.describe(&mut topic).await)?];
        for warning in topic_warnings::warnings(&topic, config) {
            checks.push(Check { subject: subject.clone(), outcome: Err(warning) });
        }
        let reading = try_read(self.metadata, &topic).await;
        checks.push(Check::of(format!("reading {name}"), reading)?);
        let writing = self.try_write(&topic).await;
        checks.push(Check::of(format!("writing to {name}"), writing)?);
        if self.group_topic.as_ref() == Some(&name) {
            let group = self.try_group(&topic).await;
            checks.push(Check::of(format!("group {}", group_id(config)), group)?);
        }
        if let (TopicKind::Inbox, Some(admin)) = (topic.kind, &self.admin) {
            let trimming = self.try_trim(admin, &topic).await;
            checks.push(Check::of(format!("trimming {name}"), trimming)?);
        }
        Ok(checks)
    }

    async fn try_create(&self, spec: &TopicSpec) -> Result<String> {
        let admin = may_create(&self.context.config, self.admin.as_ref(), spec)?;
        let dry_run = admin.create_topic(spec, true);
        self.context.with_timeout(FAILOVER_TIMEOUT, dry_run).await?;
        Ok("missing; the bridge will create it".into())
    }

    /// Also fills in the settings of `topic`.
    async fn describe(&self, topic: &mut Topic) -> Result<String> {
        let TopicLayout { partitions, replicas, .. } = topic.layout;
        let layout = format!("partitions: {partitions}, replicas: {replicas}");
        let Some(admin) = &self.admin else {
            return Ok(format!(
                "{layout}; settings cannot be read over OAUTHBEARER. {SEE_REQUIREMENTS}"
            ));
        };
        let read = admin.read_settings(topic);
        self.context.with_timeout(FAILOVER_TIMEOUT, read).await?;
        topic.upgradable = fence_upgrade::may_upgrade(self.metadata, topic).await;
        Ok(if topic.kind == TopicKind::Commands && partitions > 1 {
            format!("{layout}; to keep their order, key commands by conversation")
        } else if topic.upgradable {
            format!("{layout}; the bridge will add its timestamp settings")
        } else {
            layout
        })
    }

    async fn try_group(&self, topic: &Topic) -> Result<String> {
        let consumer = AssignedConsumer::open(self.context, topic, ReadMode::Consume).await?;
        consumer.group_offsets(Offsets::single(0)).await?;
        Ok("allowed".into())
    }

    /// Deletes the records before offset 0, of which there are none.
    async fn try_trim(&self, admin: &KafkaAdmin, topic: &Topic) -> Result<String> {
        let start = Offsets::single(0);
        let delete = admin.delete_records(&topic.name, &start);
        self.context.with_timeout(FAILOVER_TIMEOUT, delete).await?;
        Ok("allowed".into())
    }

    /// Sends a record that is too large to be stored. Kafka checks the permission before the size.
    async fn try_write(&self, topic: &Topic) -> Result<String> {
        let Some(limit) = topic.stated_batch_limit().filter(|limit| *limit <= MAX_TRIAL_BYTES)
        else {
            return Ok("not tried: only a real write would tell".into());
        };
        // A failed write fails its connection, so the trial gets one of its own.
        let trial = KafkaContext::new(&self.context.config);
        let fixed = [
            ("compression.type", "none"),
            ("message.max.bytes", &*(2 * MAX_TRIAL_BYTES).to_string()),
        ];
        let client = client::open(&trial, &[], &fixed).await?;
        let too_large = KafkaRecord {
            partition: 0,
            key: None,
            value: Some(vec![0; limit + 1].into()),
            headers: None,
        };
        let mut outcome = enqueue(&client, topic, too_large, None);
        let failure = async { Ok(trial.latch.failed().await) };
        let cause = self.context.with_timeout(FAILOVER_TIMEOUT, failure).await?;
        match outcome.try_recv() {
            Ok(Err(Some(code))) if is_too_large(code) => Ok("allowed".into()),
            _ => Err(cause),
        }
    }
}
