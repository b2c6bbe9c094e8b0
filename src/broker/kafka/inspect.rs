//! `check` for Kafka: topics, settings and permissions, tried without changing anything.

use std::sync::Arc;

use futures_util::future::join_all;

use super::client::{self, group_id};
use super::failure::{SEE_REQUIREMENTS, TOO_LARGE_FIX};
use super::producer::{Client, enqueue, extent};
use super::provision::{Admin, creator, find};
use super::reader::{Purpose, Reader};
use super::record::Record;
use super::scan::ends;
use super::session::{FAILOVER, Session};
use super::topics::{Role, Topic};
use super::upgrade;
use crate::broker::{BrokerError, Check, Mark, Result};

/// Above this limit, trying a write would cost too much.
const LARGEST_TRIAL: usize = 16 << 20;

pub async fn inspect(session: &Arc<Session>, client: &Client) -> Result<Vec<Check>> {
    let admin = Admin::open(session).await?;
    let inspector = Inspector {
        session,
        client,
        admin: admin.as_ref(),
    };
    let mut checks = Vec::new();
    for found in join_all(Role::ALL.map(|role| inspector.topic(role))).await {
        checks.extend(found?);
    }
    Ok(checks)
}

/// A failure that someone has to act on is a finding; any other ends the inspection.
fn check(subject: String, outcome: Result<String>) -> Result<Check> {
    let outcome = match outcome {
        Ok(found) => Ok(found),
        Err(BrokerError::Setup(problem)) => Err(problem),
        Err(other) => return Err(other),
    };
    Ok(Check { subject, outcome })
}

struct Inspector<'a> {
    session: &'a Arc<Session>,
    client: &'a Client,
    admin: Option<&'a Admin>,
}

impl Inspector<'_> {
    async fn topic(&self, role: Role) -> Result<Vec<Check>> {
        let config = &self.session.config;
        let subject = format!("topic {}", role.topic(config));
        let mut topic = match find(self.session, self.client, role, FAILOVER).await {
            Ok(Some(topic)) => topic,
            Ok(None) => return Ok(vec![check(subject, self.missing(role).await)?]),
            Err(error) => return Ok(vec![check(subject, Err(error))?]),
        };
        let described = self.describe(&mut topic).await;
        let mut checks = vec![check(subject.clone(), described)?];
        checks.extend(topic.problems(config).into_iter().map(|problem| Check {
            subject: subject.clone(),
            outcome: Err(problem),
        }));
        checks.push(check(
            format!("reading {}", topic.name),
            self.read(&topic).await,
        )?);
        checks.push(check(
            format!("writing to {}", topic.name),
            self.write(&topic).await,
        )?);
        if role == Role::Commands {
            checks.push(check(
                format!("group {}", group_id(config)),
                self.group(&topic).await,
            )?);
        }
        if let (Role::Inbox, Some(admin)) = (role, self.admin) {
            let before_the_first = Mark::single(0);
            let nothing = admin.trim(&topic.name, &before_the_first);
            let outcome = self.session.within(FAILOVER, nothing).await;
            checks.push(check(
                format!("trimming {}", topic.name),
                outcome.map(|()| "allowed".into()),
            )?);
        }
        Ok(checks)
    }

    async fn missing(&self, role: Role) -> Result<String> {
        let rehearsal = creator(self.session, self.admin, role)?.rehearse_creation(role);
        self.session.within(FAILOVER, rehearsal).await?;
        Ok("missing; the bridge will create it".into())
    }

    async fn describe(&self, topic: &mut Topic) -> Result<String> {
        let shape = format!(
            "partitions: {}, replicas: {}",
            topic.partitions, topic.replicas
        );
        let Some(admin) = self.admin else {
            return Ok(format!(
                "{shape}; settings cannot be read over OAUTHBEARER. {SEE_REQUIREMENTS}"
            ));
        };
        self.session.within(FAILOVER, admin.describe(topic)).await?;
        upgrade::rehearse(self.session, self.client, topic).await;
        Ok(if topic.role == Role::Commands && topic.partitions > 1 {
            format!("{shape}; to keep their order, key commands by conversation")
        } else if topic.upgradable {
            format!("{shape}; the bridge will add its timestamp settings")
        } else {
            shape
        })
    }

    async fn read(&self, topic: &Topic) -> Result<String> {
        let end = ends(&extent(self.session, self.client, topic).await?).offset(0);
        let reader = Reader::open(self.session, topic, Purpose::Scan).await?;
        reader.start_at(&Mark::single(end)).await?;
        self.session.within(FAILOVER, reader.next()).await?;
        Ok("allowed".into())
    }

    async fn group(&self, topic: &Topic) -> Result<String> {
        let reader = Reader::open(self.session, topic, Purpose::Consume).await?;
        reader.committed(&Mark::single(0)).await?;
        Ok("allowed".into())
    }

    /// Offers a record that is too large to be stored: Kafka looks at the permission first.
    async fn write(&self, topic: &Topic) -> Result<String> {
        let Some(limit) = topic.stated_limit().filter(|limit| *limit <= LARGEST_TRIAL) else {
            return Ok("not tried: only a real write would tell".into());
        };
        // A failed write ends its session.
        let trial = Session::new(&self.session.config);
        let fixed = [
            ("compression.type", "none"),
            ("message.max.bytes", &*(2 * LARGEST_TRIAL).to_string()),
        ];
        let client: Client = client::open(&trial, &[], &fixed).await?;
        let value = vec![0; limit + 1];
        drop(enqueue(
            &client,
            &topic.name,
            Record {
                partition: 0,
                key: None,
                value: Some(value.into()),
                headers: None,
            },
            None,
        ));
        match self
            .session
            .within(FAILOVER, async { Ok(trial.ending.ended().await) })
            .await?
        {
            BrokerError::Setup(problem) if problem.fix == TOO_LARGE_FIX => Ok("allowed".into()),
            other => Err(other),
        }
    }
}
