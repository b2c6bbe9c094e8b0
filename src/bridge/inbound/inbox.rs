//! The inbox, through which other processes hand events to the leader:
//! a standby's webhooks, a backfill, a redrive.

use bytes::Bytes;
use uuid::Uuid;

use super::receiving_agent::{REFUSED_BY_BROKER, ReceivingAgent};
use crate::broker::{BrokerError, Receipt, Result, Session};
use crate::model::dead_letter::AGENT_HEADER;
use crate::model::destination::Destinations;
use crate::model::message::Message;

pub(super) const ORIGIN_HEADER: &str = "bridge-origin";
pub(super) const REDRIVE_HEADER: &str = "bridge-redrive";

/// An inbox message for an event that came from the Relay at `origin`, which is a
/// [`state::origin_of`](crate::bridge::state::origin_of).
pub fn from_relay(agent: &str, origin: &str, body: Bytes) -> Message {
    message(agent, body).with(ORIGIN_HEADER, origin.to_owned())
}

/// An inbox message for the body of a dead letter.
pub fn redriven(agent: &str, letter_id: &str, body: Bytes) -> Message {
    message(agent, body).with(REDRIVE_HEADER, letter_id.to_owned())
}

fn message(agent: &str, body: Bytes) -> Message {
    Message {
        id: Some(Uuid::now_v7().to_string()),
        order_key: Some(agent.to_owned()),
        body,
        ..Message::default()
    }
    .with("bridge-format", "1".to_owned())
    .with(AGENT_HEADER, agent.to_owned())
}

/// Stores an event in the inbox, or as a dead letter if the broker refuses it.
pub async fn append(
    session: &Session,
    destinations: &Destinations,
    recipient: &ReceivingAgent,
    origin: &str,
    body: Bytes,
) -> Result<Receipt> {
    let message = from_relay(&recipient.agent, origin, body.clone());
    let published = session.publish(&destinations.inbox, message).await;
    dead_letter_if_refused(session, destinations, recipient, body, published).await
}

/// `published` is the outcome of publishing `body` to the inbox.
pub async fn dead_letter_if_refused(
    session: &Session,
    destinations: &Destinations,
    recipient: &ReceivingAgent,
    body: Bytes,
    published: Result<Receipt>,
) -> Result<Receipt> {
    match published {
        Err(BrokerError::Refused(reason)) => {
            recipient
                .dead_letter(session, &destinations.dead_letters, REFUSED_BY_BROKER, reason, body)
                .await
        }
        published => published,
    }
}
