//! Exchanges that someone else has declared: their type, and whether messages get through them.
//!
//! The bridge hears when a publish of its own is not routed. A bot mostly does not ask to, so the
//! commands' exchange must be known to take every routing key.

use lapin::options::{ConfirmSelectOptions, ExchangeDeclareOptions};
use lapin::types::{FieldTable, ShortString};
use lapin::{BasicProperties, Channel, Confirmation, ExchangeKind};
use serde_json::json;
use uuid::Uuid;

use super::provision::look_at;
use super::publisher::MANDATORY;
use super::session::Session;
use super::settings::{self, AUTO_DELETE, DURABLE};
use super::topology::{Arguments, Topology, name};
use crate::broker::{BrokerError, Result};
use crate::problem::Problem;

/// The `type` property of the message with which [`probe_commands`] tries the route.
pub const PROBE: &str = "relay-bridge-probe";

const TYPE: &str = "type";
const INTERNAL: &str = "internal";

/// An exchange's type, flags and arguments, under the names that the server's refusals use.
#[derive(Clone)]
pub struct Settings(Arguments);

impl Default for Settings {
    fn default() -> Self {
        Self([(TYPE.into(), json!("topic")), (DURABLE.into(), json!(true))].into())
    }
}

impl Settings {
    /// `None` if the server does not tell, as to a user without the `configure` permission.
    pub async fn discover(session: &Session, exchange: &str) -> Result<Option<Self>> {
        let declare =
            |channel, found| async move { Self(found).declare(&channel, exchange, false).await };
        let found = settings::converge(&session.consuming, Self::default().0, declare).await?;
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
        let arguments = settings::table(&self.0, &[TYPE, DURABLE, AUTO_DELETE, INTERNAL]);
        let kind = ExchangeKind::Custom(self.kind().to_owned());
        let exchange = ShortString::truncated(exchange);
        (channel.exchange_declare(exchange, kind, options, arguments)).await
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

    /// Fails where messages cannot get through, and returns what breaks a lesser promise.
    pub fn judge(
        &self,
        session: &Session,
        topology: &Topology,
        exchange: &str,
    ) -> Result<Option<Problem>> {
        let (kind, takes_commands) = (self.kind(), exchange == session.config.names.outbound);
        let problem = |fault: &str| {
            Problem::new(
                format!("Exchange `{exchange}`, of type `{kind}`, {fault}"),
                format!(
                    "Make the program that declares it ask for a durable `topic` exchange, or not \
                     declare it. Then delete it, and {}.",
                    match session.config.create {
                        true => "the bridge creates it at its next start",
                        false => "create it as `relay-bridge check --requirements` prints",
                    }
                ),
            )
        };
        let filters = exchange == topology.copies
            || topology.bindings(exchange).any(|pattern| pattern != "#");
        let fault = match kind {
            _ if self.is(INTERNAL) => {
                return Err(BrokerError::Setup(problem(
                    "is internal, so it takes no publish",
                )));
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

/// Keeps the commands with the likeliest routing keys while a direct exchange is being replaced.
pub async fn bind_usual_keys(session: &Session) -> Result<()> {
    let commands = &session.config.names.outbound;
    let channel = session.consuming.connection.create_channel().await?;
    for key in ["", commands] {
        let (to, from, options) = (name(commands)?, name(commands)?, Default::default());
        (channel.queue_bind(to, from, name(key)?, options, FieldTable::default())).await?;
    }
    Ok(())
}

/// Tries the route where the bridge cannot see the exchange's type or make the binding itself. The
/// probe expires at once. A queue that is in use is spared it, so that no consumer gets one.
pub async fn probe_commands(session: &Session) -> Result<()> {
    let commands = &session.config.names.outbound;
    let channel = session.publishing.connection.create_channel().await?;
    let queue = look_at(&channel, commands).await?;
    if queue.consumer_count() > 0 || queue.message_count() > 0 {
        return Ok(());
    }
    (channel.confirm_select(ConfirmSelectOptions::default())).await?;
    let key = format!("{PROBE}.{}", Uuid::new_v4().simple());
    let properties = BasicProperties::default()
        .with_type(PROBE.into())
        .with_expiration("0".into());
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
