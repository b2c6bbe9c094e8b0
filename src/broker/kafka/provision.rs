//! Finding, describing and creating topics.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use rdkafka::admin::{
    AdminClient, AdminOptions, ConfigSource, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::Producer as _;
use tokio::time::{Instant, sleep};

use super::client::{self, Context};
use super::failure::{SEE_REQUIREMENTS, classify, classify_code, denied};
use super::producer::Client;
use super::reader::{checked, list};
use super::session::{ATTEMPT, FAILOVER, Handle, Session};
use super::topics::{LIMIT_NAMES, REPLICAS, Role, Topic, Topics};
use crate::broker::{BrokerError, Mark, Result};
use crate::config::SaslMechanism;

/// How long a new topic may take to reach every node.
const PROPAGATION: Duration = Duration::from_secs(2);
const LOOK_AGAIN: Duration = Duration::from_millis(20);

/// The topic without its settings, or `None` if it does not exist.
pub async fn find(
    session: &Arc<Session>,
    client: &Client,
    role: Role,
    patience: Duration,
) -> Result<Option<Topic>> {
    let (client, name) = (client.clone(), role.topic(&session.config).to_owned());
    let action = format!("describe topic {name}");
    let request = move || {
        let metadata = client.client().fetch_metadata(Some(&name), ATTEMPT)?;
        let Some(topic) = metadata.topics().first() else {
            return Ok(None);
        };
        let partitions = topic.partitions();
        let replicas = partitions.iter().map(|each| each.replicas().len()).min();
        match (topic.error().map(Code::from), replicas) {
            (Some(Code::UnknownTopicOrPartition), _) => Ok(None),
            (None, Some(replicas)) => Ok(Some(Topic {
                role,
                name: name.clone(),
                partitions: partitions.len().try_into().unwrap_or(u32::MAX),
                replicas,
                nodes: metadata.brokers().len(),
                settings: HashMap::new(),
                own_settings: HashSet::new(),
                upgradable: false,
            })),
            (code, _) => Err(KafkaError::MetadataFetch(
                code.unwrap_or(Code::LeaderNotAvailable),
            )),
        }
    };
    session.ask(&action, patience, request).await
}

/// Finds or creates every topic, and reads its settings.
pub async fn provide(session: &Arc<Session>, client: &Client) -> Result<Topics> {
    let admin = Admin::open(session).await?;
    let provide_one = async |role| {
        let mut found = find(session, client, role, FAILOVER).await?;
        if found.is_none() {
            creator(session, admin.as_ref(), role)?.create(role).await?;
        }
        let mut topic = loop {
            match found {
                Some(topic) => break topic,
                None => sleep(LOOK_AGAIN).await,
            }
            found = find(session, client, role, FAILOVER).await?;
        };
        if let Some(admin) = &admin {
            admin.describe(&mut topic).await?;
        }
        Ok(topic)
    };
    let all = futures_util::future::try_join_all(Role::ALL.map(provide_one));
    let topics = session.within(FAILOVER, all).await?.try_into();
    topics
        .map(Topics)
        .map_err(|_| BrokerError::unavailable("a topic is missing"))
}

/// Who will create the missing topic of `role`, or why nobody will.
pub fn creator<'a>(session: &Session, admin: Option<&'a Admin>, role: Role) -> Result<&'a Admin> {
    let why = match admin {
        _ if !session.config.create => "`broker.create` is false",
        None => "the bridge cannot create topics over OAUTHBEARER",
        Some(admin) => return Ok(admin),
    };
    Err(BrokerError::setup(
        format!(
            "topic {} does not exist, and {why}",
            role.topic(&session.config)
        ),
        format!("Create it. {SEE_REQUIREMENTS}"),
    ))
}

pub struct Admin {
    session: Arc<Session>,
    client: Arc<Handle<AdminClient<Context>>>,
}

impl Admin {
    /// `None` with OAUTHBEARER: rdkafka offers no way to give its admin client a token.
    pub async fn open(session: &Arc<Session>) -> Result<Option<Self>> {
        if client::mechanism(&session.config) == Some(SaslMechanism::OauthBearer) {
            return Ok(None);
        }
        Ok(Some(Self {
            session: session.clone(),
            client: client::open(session, &[], &[]).await?,
        }))
    }

    fn options() -> AdminOptions {
        AdminOptions::new()
            .request_timeout(Some(FAILOVER))
            .operation_timeout(Some(FAILOVER / 2))
    }

    async fn create(&self, role: Role) -> Result<()> {
        self.request_creation(role, Self::options()).await
    }

    /// Asks whether `create` would work.
    pub async fn rehearse_creation(&self, role: Role) -> Result<()> {
        self.request_creation(role, Self::options().validate_only(true))
            .await
    }

    /// The cluster is asked how many replicas it allows: its metadata omits a node that is down.
    /// So too for the fence's settings. One that allows none gets the topic without, and a warning.
    async fn request_creation(&self, role: Role, options: AdminOptions) -> Result<()> {
        let name = role.topic(&self.session.config);
        let action = format!("create topic {name}");
        let mut fences = LIMIT_NAMES
            .map(|limit| role.fence_settings(limit))
            .into_iter();
        let (mut replicas, mut fence) = (REPLICAS, fences.next().unwrap_or_default());
        loop {
            let mut config: Vec<(&str, &str)> = role.settings(replicas);
            config.extend(fence.iter().map(|(name, value)| (*name, value.as_str())));
            let topic = NewTopic {
                name,
                num_partitions: role.partitions(),
                replication: TopicReplication::Fixed(replicas.into()),
                config,
            };
            let outcomes = self.client.create_topics([&topic], &options).await;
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

    /// Deletes the records of `topic` that lie before `floor`.
    pub async fn trim(&self, topic: &str, floor: &Mark) -> Result<()> {
        let request = async {
            let offsets = list(topic, floor)?;
            checked(
                &self
                    .client
                    .delete_records(&offsets, &Self::options())
                    .await?,
            )
        };
        let action = format!("delete finished records of topic {topic}");
        request
            .await
            .map(drop)
            .map_err(|error| classify(&error, &action))
    }

    /// Fills in the settings of `topic`.
    pub async fn describe(&self, topic: &mut Topic) -> Result<()> {
        let name = &topic.name;
        let action = format!("read the settings of topic {name} (DescribeConfigs)");
        let give_up = Instant::now() + PROPAGATION;
        // rdkafka drops the error of each resource, so "denied" and "not here yet" both look empty.
        while Instant::now() < give_up {
            let (resource, options) = (ResourceSpecifier::Topic(name), Self::options());
            let request = self.client.describe_configs([&resource], &options);
            let resources = request.await.map_err(|error| classify(&error, &action))?;
            let entries = resources
                .into_iter()
                .flatten()
                .flat_map(|resource| resource.entries);
            for entry in entries {
                if entry.source == ConfigSource::DynamicTopic {
                    topic.own_settings.insert(entry.name.clone());
                }
                topic
                    .settings
                    .extend(entry.value.map(|value| (entry.name, value)));
            }
            if !topic.settings.is_empty() {
                return Ok(());
            }
            sleep(5 * LOOK_AGAIN).await;
        }
        Err(denied(&action))
    }
}
