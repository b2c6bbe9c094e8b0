//! The only writer of events: it skips repeats, keeps each conversation in order, and turns the
//! broker's receipt into the source's acknowledgement.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::id_saver::IdSaver;
use super::ledger::Ledger;
use super::memory::Trace;
use super::refused::{self, Route};
use super::seen::Fingerprint;
use crate::admin::traces::{Kind, Parent};
use crate::broker::{Attributes, BrokerError, Destination, Message, Receipt, Result};
use crate::event::{Event, NotAnEvent};
use crate::lanes::Lanes;
use crate::source::{Ack, Capacity};
use crate::term::Term;

pub struct Offer {
    pub event: std::result::Result<Event, (NotAnEvent, Bytes)>,
    pub route: Arc<Route>,
    pub ack: Ack,
    /// An operator's backfill or redrive. An earlier copy may lie anywhere in the log.
    pub by_hand: bool,
}

impl Offer {
    pub fn new(body: Bytes, route: Arc<Route>, ack: Ack) -> Self {
        let event = Event::parse(body.clone()).map_err(|why| (why, body));
        Self {
            event,
            route,
            ack,
            by_hand: false,
        }
    }
}

/// An event that is new, waiting for its turn or for the broker.
struct Write {
    event: Event,
    ticket: Ticket,
}

struct Ticket {
    trace: Trace,
    lane: Option<Fingerprint>,
    route: Arc<Route>,
    ack: Ack,
    _holds_back_checkpoint: TaskTrackerToken,
}

enum Stored {
    Published(Receipt),
    DeadLettered(Receipt),
}

struct Writer {
    term: Arc<Term>,
    ledger: Arc<Ledger>,
    /// For each event being written, its later deliveries. They wait for the first one's receipt.
    repeats: HashMap<Fingerprint, Vec<Ack>>,
    lanes: Lanes<Fingerprint, Write>,
    /// Events that only the log can tell from repeats, and the later ones of their conversations.
    /// They wait for it to be read back, and all others go on.
    parked: Vec<(Event, Trace, Arc<Route>, Ack)>,
    parked_conversations: HashSet<Fingerprint>,
    id_saver: IdSaver,
}

/// Runs until a write fails. The sources bound how many offers are open.
pub async fn run(
    term: Arc<Term>,
    ledger: Arc<Ledger>,
    capacity: Arc<Capacity>,
    mut offers: mpsc::UnboundedReceiver<Offer>,
) -> Result<()> {
    let mut writer = Writer {
        term: term.clone(),
        ledger: ledger.clone(),
        repeats: HashMap::default(),
        lanes: Lanes::default(),
        parked: Vec::new(),
        parked_conversations: HashSet::default(),
        id_saver: IdSaver::new(ledger.clone()),
    };
    let (mut writes, mut burials) = (FuturesUnordered::new(), FuturesUnordered::new());
    let mut recall = Box::pin(ledger.recall());
    loop {
        let ready = tokio::select! {
            biased;
            Some(written) = writes.next() => writer.finish(written)?,
            Some(saved) = writer.id_saver.next() => {
                saved?;
                None
            }
            Some(buried) = burials.next() => {
                buried?;
                None
            }
            // Once it has ended, nothing is parked again.
            recalled = &mut recall, if !writer.parked.is_empty() => {
                recalled?;
                writes.extend(writer.unpark().into_iter().map(|write| start(&term, &capacity, write)));
                None
            }
            Some(Offer { event, route, ack, by_hand }) = offers.recv() => match event {
                Ok(event) => writer.receive(event, route, ack, by_hand),
                Err((why, body)) => {
                    burials.push(refused::not_an_event(&term, why, body, route, ack));
                    None
                }
            },
            else => return Ok(()),
        };
        writes.extend(ready.map(|write| start(&term, &capacity, write)));
    }
}

impl Writer {
    /// Returns the write if it may start now.
    fn receive(
        &mut self,
        event: Event,
        route: Arc<Route>,
        ack: Ack,
        by_hand: bool,
    ) -> Option<Write> {
        let mut memory = self.ledger.memory();
        let trace = memory.trace(&event, &route.agent).late(by_hand);
        let conversation = || {
            Fingerprint::of(
                &event.source,
                event.conversation.as_deref().unwrap_or_default(),
            )
        };
        let unknown = !self.ledger.has_recalled() && (by_hand || memory.may_have_forgotten(&trace));
        if unknown || !self.parked.is_empty() && self.parked_conversations.contains(&conversation())
        {
            // What comes by hand is out of turn anyway, so no live event waits behind it.
            self.parked_conversations
                .extend((!by_hand).then(conversation));
            memory.agent(&trace.source).parked += 1;
            self.parked.push((event, trace, route, ack));
            return None;
        }
        drop(memory);
        self.admit(event, trace, route, ack)
    }

    fn unpark(&mut self) -> Vec<Write> {
        self.parked_conversations = HashSet::default();
        let parked = std::mem::take(&mut self.parked).into_iter();
        let admitted = parked.filter_map(|(event, trace, route, ack)| {
            self.ledger.memory().agent(&trace.source).parked -= 1;
            self.admit(event, trace, route, ack)
        });
        admitted.collect()
    }

    fn admit(
        &mut self,
        event: Event,
        mut trace: Trace,
        route: Arc<Route>,
        ack: Ack,
    ) -> Option<Write> {
        let mut memory = self.ledger.memory();
        if let Some(repeats) = self.repeats.get_mut(&trace.entry.event) {
            route.metrics.events_duplicate.inc();
            repeats.push(ack);
            return None;
        }
        let agent = memory.agent(&trace.source);
        if agent.streaming && !trace.is_late() {
            agent.start_coverage(|| event.message_time().or(event.time()));
        }
        trace.starts_coverage = agent.start_is_unsaved;
        // An excluded event is remembered too, or a check would count its message as missed.
        let (repeat, excluded) = (memory.holds(&trace), self.excludes(&event.event_type));
        if repeat || excluded {
            memory.refresh(&trace, Timestamp::now());
            drop(memory);
            let (counter, receipt) = match repeat {
                true => (
                    &route.metrics.events_duplicate,
                    Some(Receipt::already_stored()),
                ),
                false => (&route.metrics.events_excluded, None),
            };
            counter.inc();
            self.acknowledge(&trace, ack, receipt, !excluded);
            return None;
        }

        self.repeats.insert(trace.entry.event, Vec::new());
        let needs_lane = !self.term.session.broker().pipelines_in_order();
        let conversation = event.conversation.as_ref().filter(|_| needs_lane);
        let lane = conversation.map(|conversation| Fingerprint::of(&event.source, conversation));
        let ticket = Ticket {
            trace,
            lane,
            route,
            ack,
            _holds_back_checkpoint: memory.writes.token(),
        };
        let write = Write { event, ticket };
        match lane {
            Some(lane) => self.lanes.enter(lane, write),
            None => Some(write),
        }
    }

    fn excludes(&self, event_type: &str) -> bool {
        let patterns = &self.term.config.events.exclude;
        patterns.iter().any(|pattern| pattern.matches(event_type))
            || !self.term.session.broker().routes(event_type)
    }

    /// Returns the next write of the same conversation.
    fn finish(&mut self, (ticket, stored): (Ticket, Result<Stored>)) -> Result<Option<Write>> {
        let trace = &ticket.trace;
        let repeats = self.repeats.remove(&trace.entry.event);
        let (receipt, published) = match stored? {
            Stored::Published(receipt) => {
                ticket.route.metrics.events_published.inc();
                self.ledger.memory().remember(trace, Timestamp::now());
                (receipt, true)
            }
            // The event is not remembered, or its redrive would be skipped as a repeat.
            Stored::DeadLettered(receipt) => {
                self.ledger.memory().remember_message(trace);
                (receipt, false)
            }
        };
        for ack in [ticket.ack]
            .into_iter()
            .chain(repeats.into_iter().flatten())
        {
            self.acknowledge(trace, ack, Some(receipt), published);
        }
        Ok(ticket.lane.and_then(|lane| self.lanes.leave(&lane)))
    }

    /// A successor must know every acknowledged message, or it would backfill it. If it cannot read
    /// the event back, the message's id is saved first.
    fn acknowledge(&mut self, trace: &Trace, ack: Ack, receipt: Option<Receipt>, published: bool) {
        self.ledger.note_change();
        let reads_back = published && self.term.session.broker().log().is_some();
        match trace.starts_coverage || trace.message.is_some() && !reads_back {
            true => self.id_saver.settle_later(&trace.source, ack, receipt),
            false => ack.settle(receipt),
        }
    }
}

/// Publishes at once, and not when first polled, which keeps the order of the calls.
fn start(
    term: &Term,
    capacity: &Capacity,
    write: Write,
) -> impl Future<Output = (Ticket, Result<Stored>)> {
    let Write { event, ticket } = write;
    let parent = event
        .trace_id
        .as_deref()
        .map_or(Parent::None, Parent::TraceId);
    let mut span = term.span(Kind::Producer, Destination::Events, parent);
    span.set("messaging.message.id", &event.id);
    if let Some(conversation) = &event.conversation {
        span.set("messaging.message.conversation_id", conversation);
    }
    let (body, created_at, started) = (event.body.clone(), event.time(), Instant::now());
    let message = message(event, &ticket.route.agent).with("traceparent", span.traceparent());
    let published = term.session.publish(Destination::Events, message);
    async move {
        let stored = match published.await {
            Ok(receipt) => {
                let took = started.elapsed();
                capacity.note_write(took);
                term.metrics.broker_ack_seconds.observe(took.as_secs_f64());
                if let Some(created_at) = created_at {
                    let age = Timestamp::now().duration_since(created_at).as_secs_f64();
                    term.metrics.event_age_seconds.observe(age);
                }
                Ok(Stored::Published(receipt))
            }
            Err(BrokerError::Refused(reason)) => {
                span.fail(refused::BY_THE_BROKER);
                let route = &ticket.route;
                let buried = route.bury(&term.session, refused::BY_THE_BROKER, reason, body);
                // Rare, and large: unboxed, it would be part of every write.
                Box::pin(buried).await.map(Stored::DeadLettered)
            }
            Err(error) => {
                span.fail("broker_unavailable");
                Err(error)
            }
        };
        (ticket, stored)
    }
}

fn message(event: Event, agent: &str) -> Message {
    Message {
        id: Some(event.id.clone()),
        order_key: event.conversation.clone(),
        attributes: Some(Box::new(Attributes {
            id: event.id,
            event_type: event.event_type,
            source: event.source,
            subject: event.conversation,
            time: event.created_at.map(|(text, _)| text),
            agent: agent.to_owned(),
            sender_kind: event.sender_kind,
        })),
        headers: Vec::new(),
        body: event.body,
    }
}
