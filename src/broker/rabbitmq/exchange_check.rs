//! Checks that messages get through an exchange that someone else has declared.
//!
//! The server returns a publish of the bridge's that is not routed. Most bots do not ask for that,
//! so an exchange for commands must be known to route every key.

use lapin::options::ExchangeDeclareOptions;
use lapin::types::ShortString;
use lapin::{BasicProperties, Channel, Confirmation, ExchangeKind};
use serde_json::json;
use uuid::Uuid;

use super::client::AmqpClient;
use super::declare::{self, AUTO_DELETE, Arguments, DURABLE, bind, queue_status};
use super::topology::Topology;
use super::wire::{MANDATORY, name};
use crate::broker::{BrokerError, Result};
use crate::config::BrokerConfig;
use crate::util::problem::Problem;

/// The `type` property of the message with which [`probe_command_route`] tries the route.
pub const ROUTE_PROBE_TYPE: &str = "relay-bridge-probe";

const TYPE: &str = "type";
const INTERNAL: &str = "internal";

/// An exchange's type, flags and arguments.
#[derive(Clone)]
pub struct ExchangeSettings(Arguments);

impl Default for ExchangeSettings {
    fn default() -> Self {
        Self([(TYPE.into(), json!("topic")), (DURABLE.into(), json!(true))].into())
    }
}

impl ExchangeSettings {
    /// `None` if the server does not tell, as to a user without the `configure` permission.
    pub async fn discover(client: &AmqpClient, exchange: &str) -> Result<Option<Self>> {
        let declare =
            |channel, found| async move { Self(found).declare(&channel, exchange, false).await };
        let found = declare::discover(&client.consuming, Self::default().0, declare).await?;
        Ok(found.map(Self))
    }

    pub async fn declare(
        &self,
        channel: &Channel,
        exchange: &str,
        passive: bool,
    ) -> lapin::Result<()> {
        let options = ExchangeDeclareOptions {
            passive,
            durable: self.is(DURABLE),
            auto_delete: self.is(AUTO_DELETE),
            internal: self.is(INTERNAL),
            ..ExchangeDeclareOptions::default()
        };
        let arguments = declare::field_table(&self.0, &[TYPE, DURABLE, AUTO_DELETE, INTERNAL]);
        let kind = ExchangeKind::Custom(self.kind().to_owned());
        let exchange = ShortString::truncated(exchange);
        channel.exchange_declare(exchange, kind, options, arguments).await
    }

    pub fn kind(&self) -> &str {
        let kind = self.0.get(TYPE).and_then(|kind| kind.as_str());
        kind.unwrap_or_default()
    }

    /// A direct exchange takes the pattern of a binding for a literal key.
    pub fn is_direct(&self) -> bool {
        self.kind() == "direct"
    }

    fn is(&self, flag: &str) -> bool {
        self.0.get(flag).is_some_and(|value| value == true)
    }

    /// Fails if messages cannot get through. Returns a warning if a lesser guarantee is broken.
    pub fn check(
        &self,
        config: &BrokerConfig,
        topology: &Topology,
        exchange: &str,
    ) -> Result<Option<Problem>> {
        let (kind, takes_commands) = (self.kind(), topology.takes_commands(exchange));
        let problem = |fault: &str| {
            Problem::new(
                format!("Exchange `{exchange}`, of type `{kind}`, {fault}"),
                format!(
                    "Make the program that declares it ask for a durable `topic` exchange, or not \
                     declare it. Then delete it, and {}.",
                    match config.create {
                        true => "the bridge creates it at its next start",
                        false => "create it as `relay-bridge check --requirements` prints",
                    }
                ),
            )
        };
        let filters = exchange == topology.copies_exchange
            || topology.patterns(exchange).any(|pattern| pattern != "#");
        let fault = match kind {
            _ if self.is(INTERNAL) => {
                let fault = "is internal, so it takes no publish";
                return Err(BrokerError::Setup(problem(fault)));
            }
            "direct" if takes_commands => {
                let fault = "drops each command whose routing key no binding spells out";
                return Err(BrokerError::Setup(problem(fault)));
            }
            "fanout" | "headers" if filters => {
                "ignores routing keys, so each queue gets everything"
            }
            "topic" | "direct" | "fanout" | "headers" => match takes_commands {
                true if !self.is(DURABLE) || self.is(AUTO_DELETE) => {
                    "is transient or auto-delete, so it can lose its binding and then drop commands"
                }
                _ => return Ok(None),
            },
            _ => "routes by rules that the bridge does not know, so it may drop messages",
        };
        Ok(Some(problem(fault)))
    }
}

/// Saves the commands with the likeliest routing keys until a direct exchange has been replaced.
pub async fn bind_usual_keys(client: &AmqpClient, commands: &str) -> Result<()> {
    let keys = [String::new(), commands.to_owned()];
    bind(&client.consuming.channel().await?, commands, commands, &keys).await
}

/// Publishes a probe, for when the bridge cannot see the exchange's type or make the binding itself.
/// The probe expires at once. A queue that is in use gets none, so that no consumer sees it.
pub async fn probe_command_route(client: &AmqpClient, commands: &str) -> Result<()> {
    let channel = client.publishing.confirm_channel().await?;
    let queue = queue_status(&channel, commands).await?;
    if queue.consumer_count() > 0 || queue.message_count() > 0 {
        return Ok(());
    }
    let key = format!("{ROUTE_PROBE_TYPE}.{}", Uuid::new_v4().simple());
    let properties =
        BasicProperties::default().with_type(ROUTE_PROBE_TYPE.into()).with_expiration("0".into());
    let sent = channel.basic_publish(name(commands)?, name(&key)?, MANDATORY, b"", properties);
    match sent.await?.await? {
        Confirmation::Ack(Some(_returned)) => Err(BrokerError::setup(
            format!(
                "Exchange `{commands}` drops commands: it is not of type `topic`, or its queue is \
                 not bound to `#`"
            ),
            "Delete it, and create it and its binding as `relay-bridge check --requirements` prints.",
        )),
        _ => Ok(()),
    }
}
