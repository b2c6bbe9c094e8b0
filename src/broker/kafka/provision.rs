//! Creates topics, reads their settings and deletes their finished records.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{try_join, try_join_all};
use rdkafka::admin::{
    AdminClient, AdminOptions, ConfigSource, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::time::{Instant, sleep};

use super::client::{self, ClientHandle};
use super::connection_state::{FAILOVER_TIMEOUT, KafkaContext};
use super::error::{SEE_REQUIREMENTS, classify, classify_code, denied};
use super::metadata::MetadataClient;
use super::offset_lists::{check_partitions, to_list};
use super::topic::{AGE_LIMIT_NAMES, REPLICAS, Topic, TopicSpec, Topics};
use crate::broker::{BrokerError, Offsets, Result};
use crate::config::{BrokerConfig, SaslMechanism};
use crate::model::destination::Destination;

/// How long a new topic may take to reach every node.
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub async fn provision(metadata: &MetadataClient, destinations: &[Destination]) -> Result<Topics> {
    let context = metadata.context();
    let admin = KafkaAdmin::open(context).await?;
    let provide = |spec| find_or_create(metadata, admin.as_ref(), spec);
    let all = try_join(
        try_join_all(destinations.iter().map(TopicSpec::of).map(provide)),
        provide(TopicSpec::state(&context.config)),
    );
    let (destinations, state) = context.with_timeout(FAILOVER_TIMEOUT, all).await?;
    Ok(Topics { destinations, state })
}

/// Returns the topic with its settings. The caller bounds the wait.
async fn find_or_create(
    metadata: &MetadataClient,
    admin: Option<&KafkaAdmin>,
    spec: TopicSpec,
) -> Result<Topic> {
    let mut found = metadata.find_topic(&spec.name, FAILOVER_TIMEOUT).await?;
    if found.is_none() {
        let admin = may_create(&metadata.context().config, admin, &spec)?;
        admin.create_topic(&spec, false).await?;
    }
    let mut topic = loop {
        match found {
            Some(layout) => break Topic::new(spec, layout),
            None => sleep(POLL_INTERVAL).await,
        }
        found = metadata.find_topic(&spec.name, FAILOVER_TIMEOUT).await?;
    };
    if let Some(admin) = admin {
        admin.read_settings(&mut topic).await?;
    }
    Ok(topic)
}

/// The client that may create a missing topic, or the reason why none may.
pub fn may_create<'a>(
    config: &BrokerConfig,
    admin: Option<&'a KafkaAdmin>,
    spec: &TopicSpec,
) -> Result<&'a KafkaAdmin> {
    let why = match admin {
        _ if !config.create => "`broker.create` is false",
        None => "the bridge cannot create topics over OAUTHBEARER",
        Some(admin) => return Ok(admin),
    };
    Err(BrokerError::missing(
        config,
        format!("topic {} does not exist, and {why}", spec.name),
        format!("Create it. {SEE_REQUIREMENTS}"),
    ))
}

pub struct KafkaAdmin(Arc<ClientHandle<AdminClient<KafkaContext>>>);

impl KafkaAdmin {
    /// `None` with OAUTHBEARER: rdkafka offers no way to give its admin client a token.
    pub async fn open(context: &KafkaContext) -> Result<Option<Self>> {
        if client::sasl_mechanism(&context.config) == Some(SaslMechanism::OauthBearer) {
            return Ok(None);
        }
        Ok(Some(Self(client::open(context, &[], &[]).await?)))
    }

    fn options() -> AdminOptions {
        AdminOptions::new()
            .request_timeout(Some(FAILOVER_TIMEOUT))
            .operation_timeout(Some(FAILOVER_TIMEOUT / 2))
    }

    /// Tries fewer replicas until the cluster accepts, because its metadata omits a node that is
    /// down. Likewise tries the fence's settings under each name, and at last goes without them.
    pub async fn create_topic(&self, spec: &TopicSpec, validate_only: bool) -> Result<()> {
        let options = Self::options().validate_only(validate_only);
        let action = format!("create topic {}", spec.name);
        let fences = AGE_LIMIT_NAMES.map(|name| spec.kind.fence_settings(name));
        let mut fences = fences.into_iter();
        let (mut replicas, mut fence) = (REPLICAS, fences.next().unwrap_or_default());
        loop {
            let mut config: Vec<(&str, &str)> = spec.kind.settings(replicas);
            config.extend(fence.iter().map(|(name, value)| (*name, value.as_str())));
            let topic = NewTopic {
                name: &spec.name,
                num_partitions: spec.kind.partitions(),
                replication: TopicReplication::Fixed(replicas.into()),
                config,
            };
            let outcomes = self.0.create_topics([&topic], &options).await;
            match outcomes.map_err(|error| classify(&error, &action))?.pop() {
                Some(Err((_, Code::InvalidReplicationFactor))) if replicas > 1 => replicas -= 1,
                Some(Err((_, Code::InvalidConfig | Code::PolicyViolation)))
                    if !fence.is_empty() =>
                {
                    fence = fences.next().unwrap_or_default();
                }
                Some(Err((_, Code::TopicAlreadyExists)) | Ok(_)) | None => return Ok(()),
                Some(Err((_, code))) => return Err(classify_code(code, &action)),
            }
        }
    }

    pub async fn delete_records(&self, topic: &str, before: &Offsets) -> Result<()> {
        let request = async {
            let (before, options) = (to_list(topic, before)?, Self::options());
            check_partitions(self.0.delete_records(&before, &options).await?).map(drop)
        };
        let action = format!("delete finished records of topic {topic}");
        request.await.map_err(|error| classify(&error, &action))
    }

    /// Fills in the settings of `topic`.
    pub async fn read_settings(&self, topic: &mut Topic) -> Result<()> {
        let name = &topic.name;
        let action = format!("read the settings of topic {name} (DescribeConfigs)");
        let deadline = Instant::now() + PROPAGATION_TIMEOUT;
        // rdkafka drops the error of each resource, so "denied" and "not here yet" both look empty.
        while Instant::now() < deadline {
            let (resource, options) = (ResourceSpecifier::Topic(name), Self::options());
            let request = self.0.describe_configs([&resource], &options);
            let resources = request.await.map_err(|error| classify(&error, &action))?;
            let resources = resources.into_iter().flatten();
            for entry in resources.flat_map(|resource| resource.entries) {
                if entry.source == ConfigSource::DynamicTopic {
                    topic.own_settings.insert(entry.name.clone());
                }
                topic.settings.extend(entry.value.map(|value| (entry.name, value)));
            }
            if !topic.settings.is_empty() {
                return Ok(());
            }
            sleep(5 * POLL_INTERVAL).await;
        }
        Err(denied(&action))
    }
}
