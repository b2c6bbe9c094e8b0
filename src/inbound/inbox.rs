//! How events reach the leader from other processes: a standby's webhooks, a backfill, a redrive.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use uuid::Uuid;

use super::Intake;
use super::refused::{self, Route};
use super::writer::Offer;
use crate::broker::{
    BrokerError, Commits, Delivery, Destination, Message, Receipt, Result, Session,
};
use crate::dead_letter::AGENT_HEADER;
use crate::event::{BACKFILLED, Event};
use crate::source::Ack;
use crate::state::origin_of;

const ORIGIN_HEADER: &str = "bridge-origin";
const REDRIVE_HEADER: &str = "bridge-redrive";
const WINDOW: usize = 512;
const WINDOW_BYTES: usize = 16 * 1024 * 1024;

/// An inbox message for an event that came from the Relay at `origin`, which is a
/// [`state::origin_of`](crate::state::origin_of).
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

/// Stores a webhook on a replica that does not lead.
pub async fn append(
    session: &Session,
    route: &Route,
    origin: &str,
    body: Bytes,
) -> Result<Receipt> {
    let message = from_relay(&route.agent, origin, body.clone());
    match session.publish(Destination::Inbox, message).await {
        Err(BrokerError::Refused(reason)) => {
            route
                .bury(session, refused::BY_THE_BROKER, reason, body)
                .await
        }
        published => published,
    }
}

/// Offers the inbox's events to the writer until the term is stopped.
pub(super) async fn drain(intake: Intake) -> Result<()> {
    let term = &intake.term;
    let (mut deliveries, commits) = term.session.consume(Destination::Inbox, WINDOW).await?;
    intake.history.note_inbox_open();
    let forward = async {
        let (mut open, mut open_bytes) = (FuturesUnordered::new(), 0);
        let mut stopped = std::pin::pin!(term.stop.cancelled());
        loop {
            tokio::select! {
                biased;
                Some(bytes) = open.next() => open_bytes -= bytes,
                () = &mut stopped => break,
                delivery = deliveries.next(), if open.len() < WINDOW && open_bytes < WINDOW_BYTES => {
                    let delivery = delivery?;
                    open_bytes += delivery.stored.message.body.len();
                    open.push(offer(&intake, delivery, &commits).await?);
                }
            }
        }
        while open.next().await.is_some() {}
        Ok::<(), BrokerError>(())
    };
    let keep_committing = async {
        while commits.due(&term.stop).await {
            commits.commit().await?;
        }
        Ok(())
    };
    tokio::try_join!(forward, keep_committing)?;
    commits.commit().await.map(drop)
}

/// Returns a future that acknowledges the delivery once its event is stored, and yields its size.
async fn offer<'a>(
    intake: &Intake,
    delivery: Delivery,
    commits: &'a Commits,
) -> Result<impl Future<Output = usize> + use<'a>> {
    let (term, message) = (&intake.term, delivery.stored.message);
    let agent = message.header(AGENT_HEADER).unwrap_or("unknown");
    let member = term.roster.find(agent);
    let route = Arc::new(Route {
        agent: agent.to_owned(),
        metrics: member
            .as_ref()
            .map_or(&term.metrics.no_agent, |member| &member.metrics)
            .clone(),
        redrive: message.header(REDRIVE_HEADER).map(str::to_owned),
    });
    let (ack, acked) = Ack::new();
    match message.header(ORIGIN_HEADER) {
        Some(origin) if origin != origin_of(&term.config.relay.url) => {
            let reason = format!("it came from another Relay, at {origin}");
            let body = message.body.clone();
            ack.confirm(
                route
                    .bury(&term.session, "foreign_origin", reason, body)
                    .await?,
            );
        }
        _ => {
            let mut offer = Offer::new(message.body.clone(), route, ack);
            let event = offer.event.as_ref().ok();
            offer.by_hand = offer.route.redrive.is_some()
                || event.is_some_and(|event| event.event_type == BACKFILLED);
            intake.history.note_inbox_event(event.and_then(Event::time));
            intake.submit(offer);
        }
    }
    let (tag, bytes) = (delivery.tag, message.body.len());
    Ok(async move {
        // On a failure the session has ended, and the next leader gets the delivery.
        if acked.await.is_ok() {
            commits.ack(tag, Receipt::already_stored());
        }
        bytes
    })
}
