//! The leader's side of the inbox: offers its events to the writer, and acknowledges them.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::context::InboundContext;
use super::inbox::{ORIGIN_HEADER, REDRIVE_HEADER};
use super::receiving_agent::ReceivingAgent;
use super::writer::Offer;
use crate::bridge::state::origin_of;
use crate::broker::{BrokerError, Commits, Delivery, Result, Settlement, subscribe};
use crate::model::dead_letter::AGENT_HEADER;
use crate::model::event::{BACKFILLED, Event};
use crate::relay::source::Ack;

const WINDOW: usize = 512;
const WINDOW_BYTES: usize = 16 * 1024 * 1024;

/// Runs until the term is stopped.
pub async fn run(inbound: InboundContext) -> Result<()> {
    let term = &inbound.term;
    let (mut deliveries, commits) =
        subscribe(&term.session, &term.destinations().inbox, WINDOW).await?;
    inbound.history_limits.note_inbox_open();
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
                    open.push(offer(&inbound, delivery, &commits).await?);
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
    inbound: &InboundContext,
    delivery: Delivery,
    commits: &'a Commits,
) -> Result<impl Future<Output = usize> + use<'a>> {
    let (term, message) = (&inbound.term, delivery.stored.message);
    let agent = message.header(AGENT_HEADER).unwrap_or("unknown");
    let registered = term.registry.find(agent);
    let recipient = Arc::new(ReceivingAgent {
        agent: agent.to_owned(),
        metrics: registered
            .as_ref()
            .map_or(&term.metrics.no_agent, |registered| &registered.metrics)
            .clone(),
        redrive: message.header(REDRIVE_HEADER).map(str::to_owned),
    });
    let (ack, acked) = Ack::new();
    match message.header(ORIGIN_HEADER) {
        Some(origin) if origin != origin_of(&term.config.relay.url) => {
            let reason = format!("it came from another Relay, at {origin}");
            let body = message.body.clone();
            let dead_letters = &term.destinations().dead_letters;
            let stored =
                recipient.dead_letter(&term.session, dead_letters, "foreign_origin", reason, body);
            ack.settle(Settlement::Stored(stored.await?));
        }
        _ => {
            let mut offer = Offer::new(message.body.clone(), recipient, ack);
            let event = offer.event.as_ref().ok();
            offer.manual = offer.recipient.redrive.is_some()
                || event.is_some_and(|event| event.event_type == BACKFILLED);
            inbound.history_limits.note_inbox_event(event.and_then(Event::time));
            inbound.submit(offer);
        }
    }
    let (tag, bytes) = (delivery.tag, message.body.len());
    Ok(async move {
        // On a failure the session has ended, and the next leader gets the delivery.
        if let Ok(settlement) = acked.await {
            commits.ack(tag, settlement);
        }
        bytes
    })
}
