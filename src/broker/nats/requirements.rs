//! What an operator has to provision, and whether it has been.

use serde::Deserialize;
use serde_json::json;

use super::link::Link;
use super::plan::{Plan, REPLICAS};
use super::streams::{self, deletion_notice};
use super::window::is_to_be_widened;
use super::wire::{INBOX, covers};
use crate::broker::{BrokerError, Check, Destination, Result};
use crate::config::BrokerConfig;
use crate::problem::Problem;

pub const GRANT: &str =
    "Give the NATS user the permissions that `relay-bridge check --requirements` prints.";

/// Tells a user its own permissions.
const USER_INFO: &str = "$SYS.REQ.USER.INFO";

/// The subjects that the bridge and its command-line tools use.
struct Needs {
    publish: Vec<String>,
    subscribe: Vec<String>,
}

impl Needs {
    fn new(plans: &[Plan], create: bool) -> Self {
        let inbox = format!("{INBOX}>");
        let general = [&inbox, USER_INFO, "$JS.API.INFO", "$JS.API.STREAM.NAMES"];
        let mut publish = Vec::from(general.map(String::from));
        let mut subscribe = vec![inbox];
        for plan in plans {
            let stream = &plan.stream;
            subscribe.push(deletion_notice(stream));
            publish.extend([
                plan.filter.clone(),
                format!("$JS.API.STREAM.INFO.{stream}"),
                format!("$JS.API.STREAM.MSG.GET.{stream}"),
                format!("$JS.API.CONSUMER.CREATE.{stream}.*"),
                format!("$JS.API.CONSUMER.DELETE.{stream}.*"),
                format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.*"),
            ]);
            if plan.is_queue() {
                publish.extend([
                    format!("$JS.ACK.{stream}.>"),
                    format!("$JS.ACK.*.*.{stream}.>"),
                ]);
            }
            if plan.is_queue() || plan.destination == Some(Destination::DeadLetters) {
                publish.push(format!("$JS.API.STREAM.MSG.DELETE.{stream}"));
            }
            if create {
                publish.push(format!("$JS.API.STREAM.CREATE.{stream}"));
            }
        }
        Self { publish, subscribe }
    }
}

/// A shell script, with the permissions in a comment.
pub fn requirements(config: &BrokerConfig) -> String {
    let plans = Plan::all(&config.names);
    let mut lines = vec!["# Streams. On a single server, run this with REPLICAS=1.".to_owned()];
    lines.extend(plans.iter().map(creation));

    let needs = Needs::new(&plans, config.create);
    lines.push("\n# The bridge's user, in the server's configuration:\n#   permissions {".into());
    for (action, subjects) in [("publish", needs.publish), ("subscribe", needs.subscribe)] {
        lines.push(format!("#     {action}: ["));
        lines.extend(
            subjects
                .iter()
                .map(|subject| format!("#       {subject:?}")),
        );
        lines.push("#     ]".into());
    }
    lines.push("#   }\n".into());
    lines.join("\n")
}

fn creation(plan: &Plan) -> String {
    let common = format!("--storage=file --replicas=\"${{REPLICAS:-{REPLICAS}}}\"");
    let Plan { stream, filter, .. } = plan;
    if plan.destination.is_none() {
        let bucket = plan.subject.trim_start_matches("$KV.");
        return format!("nats kv add {bucket} --history=1 {common}");
    }
    let retention = if plan.is_queue() { "work" } else { "limits" };
    let hours = plan.max_age().as_secs() / 3600;
    let window = match plan.duplicate_window().as_secs() / 60 {
        0 => String::new(),
        minutes => format!(" --dupe-window={minutes}m"),
    };
    let filter = filter.replace('\'', r"'\''");
    format!(
        "nats stream add {stream} --subjects='{filter}' --retention={retention} \
         --max-age={hours}h{window} --discard=new {common} --defaults"
    )
}

pub async fn inspect(link: &Link, config: &BrokerConfig) -> Result<Vec<Check>> {
    let version = link.client.server_info().version;
    let mut checks = vec![Check {
        subject: "JetStream".into(),
        outcome: Ok(format!("NATS {version}")),
    }];
    let (mut plans, mut must_create) = (Plan::all(&config.names), false);
    for plan in &mut plans {
        let outcomes = match streams::find(link, plan).await {
            Ok(Some(mut info)) => {
                if is_to_be_widened(config, plan, &info) && may_update(config, plan).await {
                    info.config.duplicate_window = plan.duplicate_window();
                }
                plan.stream.clone_from(&info.config.name);
                match plan.problems(&info) {
                    sound if sound.is_empty() => vec![Ok(format!("stream {}", plan.stream))],
                    problems => problems.into_iter().map(Err).collect(),
                }
            }
            Ok(None) if config.create => {
                must_create = true;
                vec![Ok(format!("stream {} will be created", plan.stream))]
            }
            Ok(None) => vec![Err(streams::missing(plan).problem())],
            Err(BrokerError::Setup(problem)) if link.ending.check().is_ok() => vec![Err(problem)],
            Err(error) => return Err(error),
        };
        let subject = format!("subject {}", plan.filter);
        checks.extend(outcomes.into_iter().map(|outcome| Check {
            subject: subject.clone(),
            outcome,
        }));
    }
    checks.push(Check {
        subject: "permissions".into(),
        outcome: permissions(config, &Needs::new(&plans, must_create)).await,
    });
    Ok(checks)
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Permissions {
    publish: Option<Rules>,
    subscribe: Option<Rules>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Rules {
    allow: Option<Vec<String>>,
    deny: Vec<String>,
}

impl Rules {
    fn permit(&self, subject: &str) -> bool {
        let any_covers = |rules: &Vec<String>| rules.iter().any(|rule| covers(rule, subject));
        self.allow.as_ref().is_none_or(any_covers) && !any_covers(&self.deny)
    }
}

async fn may_update(config: &BrokerConfig, plan: &Plan) -> bool {
    let needs = Needs {
        publish: vec![format!("$JS.API.STREAM.UPDATE.{}", plan.stream)],
        subscribe: Vec::new(),
    };
    permissions(config, &needs).await.is_ok()
}

async fn permissions(config: &BrokerConfig, needs: &Needs) -> std::result::Result<String, Problem> {
    #[derive(Deserialize)]
    struct Answer {
        data: User,
    }
    #[derive(Deserialize)]
    struct User {
        permissions: Option<Permissions>,
    }

    // On a connection of its own, because a denial ends one.
    let asked = async {
        Link::open(config)
            .await?
            .request(USER_INFO.into(), json!({}))
            .await
    };
    let granted = match asked.await {
        Ok(Answer { data }) => data.permissions.unwrap_or_default(),
        Err(_) => return Ok(format!("not checked: no answer on {USER_INFO}")),
    };
    let mut lacking = Vec::new();
    for (action, rules, subjects) in [
        ("publish", granted.publish, &needs.publish),
        ("subscribe", granted.subscribe, &needs.subscribe),
    ] {
        let rules = rules.unwrap_or_default();
        let denied = subjects.iter().filter(|subject| !rules.permit(subject));
        lacking.extend(denied.map(|subject| format!("{action} to `{subject}`")));
    }
    match lacking.is_empty() {
        true => Ok("all that the bridge needs".into()),
        false => Err(Problem::new(
            format!("the NATS user may not {}", lacking.join(", ")),
            GRANT,
        )),
    }
}
