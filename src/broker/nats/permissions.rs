//! The subjects that the bridge must be allowed to use, and whether the NATS user is.

use futures_util::TryFutureExt;
use serde::Deserialize;

use super::client::NatsClient;
use super::error::GRANT_PERMISSIONS;
use super::stream_spec::{StreamSpec, deletion_advisory};
use super::wire::{INBOX_PREFIX, covers};
use crate::broker::BrokerError;
use crate::config::BrokerConfig;
use crate::model::destination::DestinationKind;
use crate::util::problem::Problem;

/// Tells a user its own permissions.
const USER_INFO: &str = "$SYS.REQ.USER.INFO";

/// The subjects that the bridge and its command-line tools use.
pub struct RequiredSubjects {
    pub publish: Vec<String>,
    pub subscribe: Vec<String>,
}

impl RequiredSubjects {
    pub fn new(specs: &[StreamSpec], create: bool) -> Self {
        let inbox = format!("{INBOX_PREFIX}>");
        let general = [&inbox, USER_INFO, "$JS.API.INFO", "$JS.API.STREAM.NAMES"];
        let mut publish = Vec::from(general.map(String::from));
        let mut subscribe = vec![inbox];
        for spec in specs {
            let of_stream = Self::to_use(spec);
            publish.extend(of_stream.publish);
            subscribe.extend(of_stream.subscribe);
            if create {
                publish.push(format!("$JS.API.STREAM.CREATE.{}", spec.name));
            }
        }
        Self { publish, subscribe }
    }

    /// The subjects for one stream that exists.
    pub fn to_use(spec: &StreamSpec) -> Self {
        let stream = &spec.name;
        let mut publish = vec![
            spec.filter.clone(),
            format!("$JS.API.STREAM.INFO.{stream}"),
            format!("$JS.API.STREAM.MSG.GET.{stream}"),
            format!("$JS.API.CONSUMER.CREATE.{stream}.*"),
            format!("$JS.API.CONSUMER.DELETE.{stream}.*"),
            format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.*"),
        ];
        if spec.is_queue() {
            publish.extend([format!("$JS.ACK.{stream}.>"), format!("$JS.ACK.*.*.{stream}.>")]);
        }
        if spec.is_queue()
            || matches!(spec.kind, Some(DestinationKind::DeadLetters | DestinationKind::Backlog))
        {
            publish.push(format!("$JS.API.STREAM.MSG.DELETE.{stream}"));
        }
        Self { publish, subscribe: vec![deletion_advisory(stream)] }
    }

    pub fn to_update(spec: &StreamSpec) -> Self {
        Self {
            publish: vec![format!("$JS.API.STREAM.UPDATE.{}", spec.name)],
            subscribe: Vec::new(),
        }
    }

    /// Compares the subjects with the user's permissions. Passes if the server does not tell them.
    pub async fn check(&self, config: &BrokerConfig) -> Result<String, Problem> {
        let Some(granted) = user_permissions(config).await else {
            return Ok(format!("not checked: no answer on {USER_INFO}"));
        };
        let mut lacking = Vec::new();
        for (action, rules, subjects) in [
            ("publish", granted.publish, &self.publish),
            ("subscribe", granted.subscribe, &self.subscribe),
        ] {
            let rules = rules.unwrap_or_default();
            let denied = subjects.iter().filter(|subject| !rules.permit(subject));
            lacking.extend(denied.map(|subject| format!("{action} to `{subject}`")));
        }
        if lacking.is_empty() {
            return Ok("all that the bridge needs".into());
        }
        let cause = format!("the NATS user may not {}", lacking.join(", "));
        Err(Problem::new(cause, GRANT_PERMISSIONS))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct UserPermissions {
    publish: Option<SubjectRules>,
    subscribe: Option<SubjectRules>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SubjectRules {
    allow: Option<Vec<String>>,
    deny: Vec<String>,
}

impl SubjectRules {
    fn permit(&self, subject: &str) -> bool {
        let any_covers = |rules: &Vec<String>| rules.iter().any(|rule| covers(rule, subject));
        self.allow.as_ref().is_none_or(any_covers) && !any_covers(&self.deny)
    }
}

async fn user_permissions(config: &BrokerConfig) -> Option<UserPermissions> {
    #[derive(Deserialize)]
    struct UserInfoReply {
        data: UserInfo,
    }
    #[derive(Deserialize)]
    struct UserInfo {
        permissions: Option<UserPermissions>,
    }

    // A permission violation closes the connection, so this has its own.
    let client = NatsClient::connect(config).await.ok()?;
    let request = client.core.request(USER_INFO, "{}".into());
    let reply = client.latch.guard(request.map_err(BrokerError::unavailable));
    let UserInfoReply { data } = serde_json::from_slice(&reply.await.ok()?.payload).ok()?;
    Some(data.permissions.unwrap_or_default())
}
