//! The queue that a destination needs, and the arguments of an existing one that break a guarantee.

use lapin::Channel;
use lapin::options::QueueDeclareOptions;
use lapin::types::ShortString;
use serde_json::{Value, json};

use super::client::AmqpClient;
use super::declare::{self, AUTO_DELETE, Arguments, DURABLE, QUEUE_TYPE};
use crate::broker::{BrokerError, Result};
use crate::model::destination::DestinationKind::{
    self, Backlog, Commands, DeadLetters, Events, Inbox, Results,
};
use crate::util::problem::Problem;

pub const SINGLE_ACTIVE: &str = "x-single-active-consumer";
const CONSUMER_TIMEOUT: &str = "x-consumer-timeout";
const DELIVERY_LIMIT: &str = "x-delivery-limit";
const MESSAGE_TTL: &str = "x-message-ttl";

/// Not -1: without a limit, a quorum queue puts a returned message at the back.
const MAX_DELIVERIES: i64 = 2_000_000_000;
const DAY_MS: i64 = 24 * 60 * 60 * 1000;

pub struct QueueSpec {
    pub name: String,
    pub exchange: String,
    /// The patterns by which it is bound to `exchange`.
    pub patterns: Vec<String>,
    /// `None` for the queue of the lease and the state.
    pub kind: Option<DestinationKind>,
}

impl QueueSpec {
    pub fn read_by_bridge(&self) -> bool {
        !matches!(self.kind, Some(Events | Results))
    }

    pub fn arguments(&self) -> Arguments {
        let mut arguments =
            vec![(QUEUE_TYPE, json!("quorum")), (DELIVERY_LIMIT, json!(MAX_DELIVERIES))];
        match self.kind {
            Some(Events | DeadLetters) => {}
            Some(Backlog) => arguments.push((CONSUMER_TIMEOUT, json!(DAY_MS))),
            Some(Results) => arguments.push((MESSAGE_TTL, json!(7 * DAY_MS))),
            Some(Commands | Inbox) | None => {
                arguments.extend([(SINGLE_ACTIVE, json!(true)), (CONSUMER_TIMEOUT, json!(DAY_MS))])
            }
        }
        let owned = |(name, value): (&str, Value)| (name.to_owned(), value);
        arguments.into_iter().map(owned).collect()
    }

    pub async fn declare(&self, channel: &Channel, arguments: &Arguments) -> lapin::Result<()> {
        let options = QueueDeclareOptions {
            durable: arguments.get(DURABLE).is_none_or(|flag| flag == true),
            auto_delete: arguments.get(AUTO_DELETE).is_some_and(|flag| flag == true),
            ..QueueDeclareOptions::default()
        };
        let table = declare::field_table(arguments, &[DURABLE, AUTO_DELETE]);
        let name = ShortString::truncated(&self.name);
        channel.queue_declare(name, options, table).await.map(drop)
    }

    pub async fn discover_arguments(&self, client: &AmqpClient) -> Result<Option<Arguments>> {
        let declare = |channel, guess| async move { self.declare(&channel, &guess).await };
        declare::discover(&client.consuming, self.arguments(), declare).await
    }

    pub fn has_single_consumer(arguments: &Arguments) -> bool {
        arguments.get(SINGLE_ACTIVE).is_some_and(|on| on == true)
    }

    /// Fails on a backlog's queue that refuses `basic.get`, or drops what is read often.
    pub fn check_usable(&self, found: &Arguments) -> Result<()> {
        let is_stream = found.get(QUEUE_TYPE).is_some_and(|kind| kind == "stream");
        let fault = if self.kind != Some(Backlog) {
            return Ok(());
        } else if is_stream || Self::has_single_consumer(found) {
            format!("is a stream or has `{SINGLE_ACTIVE}`, so it cannot be searched")
        } else if Self::may_drop_redeliveries(found) {
            format!("has no high `{DELIVERY_LIMIT}`, so reading it would drop parked commands")
        } else {
            return Ok(());
        };
        Err(BrokerError::Setup(self.problem(&fault)))
    }

    fn may_drop_redeliveries(found: &Arguments) -> bool {
        let limit = found.get(DELIVERY_LIMIT).and_then(Value::as_i64);
        found.get(QUEUE_TYPE).is_some_and(|kind| kind == "quorum")
            && limit.is_none_or(|limit| (0..1_000_000).contains(&limit))
    }

    fn problem(&self, fault: &str) -> Problem {
        let wanted = json!(self.arguments());
        let fix = format!("Drain it and declare it again, durable and with {wanted}.");
        Problem::new(format!("Queue `{}` {fault}", self.name), fix)
    }

    pub fn warnings(&self, found: &Arguments) -> Vec<Problem> {
        let wanted = self.arguments();
        let has = |key: &str| found.contains_key(key);
        let is = |key: &str, value: Value| found.get(key) == Some(&value);
        let quorum = is(QUEUE_TYPE, json!("quorum"));
        let results = self.kind == Some(Results);
        let rejects = found.get("x-overflow").is_some_and(|way| way != "drop-head");
        let faults = [
            (
                is(DURABLE, json!(false)) || is(AUTO_DELETE, json!(true)) || has("x-expires"),
                "is transient, auto-delete or has `x-expires`, so it can vanish with its messages",
            ),
            (
                !quorum && self.read_by_bridge(),
                "is not a quorum queue, so the loss of one node takes it away",
            ),
            (has(MESSAGE_TTL) && !results, "has `x-message-ttl`, so waiting messages expire"),
            (
                (has("x-max-length") || has("x-max-length-bytes")) && !rejects && !results,
                "has a length limit without `x-overflow = reject-publish`, so it drops its oldest messages",
            ),
            (
                self.read_by_bridge() && Self::may_drop_redeliveries(found),
                "has no high `x-delivery-limit`, so unless a policy sets one, restarts of the bridge drop waiting messages",
            ),
            (
                wanted.contains_key(SINGLE_ACTIVE) && !Self::has_single_consumer(found),
                "lacks `x-single-active-consumer`, so two replicas can read it at once",
            ),
        ];
        faults
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, fault)| self.problem(fault))
            .collect()
    }
}
