//! The only writer of events: it skips repeats, keeps each conversation in order, and turns the
//! broker's receipt into the source's acknowledgement.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashSet;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::checkpointer::Checkpointer;
use super::dedupe_cache::DedupeKey;
use super::fingerprints::Fingerprint;
use super::id_saver::IdSaver;
use super::receiving_agent::{REFUSED_BY_BROKER, ReceivingAgent};
use crate::bridge::term::Term;
use crate::broker::{BrokerError, OrderedPublisher, Published, Receipt, Result, Settlement};
use crate::model::event::{Event, NotAnEvent};
use crate::model::message::{Attributes, Message};
use crate::relay::source::{Ack, Capacity};
use crate::telemetry::traces::{Parent, Span, SpanKind};
use crate::util::clock;
use crate::util::seeded_map::{SeededMap, seeded_map};

/// A body that a source has received, and the means to acknowledge it.
pub struct Offer {
    pub event: std::result::Result<Event, (NotAnEvent, Bytes)>,
    pub recipient: Arc<ReceivingAgent>,
    pub ack: Ack,
    /// An operator's backfill or redrive. An earlier copy may lie anywhere in the log.
    pub manual: bool,
}

impl Offer {
    pub fn new(body: Bytes, recipient: Arc<ReceivingAgent>, ack: Ack) -> Self {
        let event = Event::parse(body.clone()).map_err(|why| (why, body));
        Self { event, recipient, ack, manual: false }
    }
}

/// An event that has yet to be looked up in the dedupe cache.
struct Candidate {
    event: Event,
    key: DedupeKey,
    recipient: Arc<ReceivingAgent>,
    ack: Ack,
}

/// A new event on its way to the broker.
struct Write {
    key: DedupeKey,
    recipient: Arc<ReceivingAgent>,
    ack: Ack,
    /// For a dead letter, should the broker refuse the event.
    body: Bytes,
    created_at: Option<Timestamp>,
    span: Span,
    _holds_back_checkpoint: TaskTrackerToken,
}

/// What a dead letter stands in for.
enum DeadLettered {
    Event(Box<Write>),
    NotAnEvent(Ack),
}

struct Writer {
    term: Arc<Term>,
    checkpointer: Arc<Checkpointer>,
    capacity: Arc<Capacity>,
    publisher: OrderedPublisher<Write>,
    dead_letters: FuturesUnordered<BoxFuture<'static, Result<(DeadLettered, Receipt)>>>,
    /// For each event being written, its later deliveries. They wait for the first one's receipt.
    repeats: SeededMap<Fingerprint, Vec<Ack>>,
    /// Events that are too old for the cache, and the later ones of their conversations. They wait
    /// until the log's ids are loaded, while all others go on.
    parked: Vec<Candidate>,
    parked_conversations: HashSet<Fingerprint>,
    id_saver: IdSaver,
}

/// Runs until a write fails. The sources bound how many offers are open.
pub async fn run(
    term: Arc<Term>,
    checkpointer: Arc<Checkpointer>,
    capacity: Arc<Capacity>,
    mut offers: mpsc::UnboundedReceiver<Offer>,
) -> Result<()> {
    let mut writer = Writer {
        publisher: OrderedPublisher::new(&term.session),
        dead_letters: FuturesUnordered::new(),
        repeats: seeded_map(),
        parked: Vec::new(),
        parked_conversations: HashSet::default(),
        id_saver: IdSaver::new(checkpointer.clone()),
        checkpointer: checkpointer.clone(),
        term,
        capacity,
    };
    let mut load_ids = Box::pin(checkpointer.load_ids());
    loop {
        tokio::select! {
            biased;
            Some(published) = writer.publisher.next() => writer.on_published(published)?,
            Some(saved) = writer.id_saver.next() => saved?,
            Some(stored) = writer.dead_letters.next() => writer.on_dead_lettered(stored?),
            // Once the ids are loaded, nothing is parked again.
            loaded = &mut load_ids, if !writer.parked.is_empty() => {
                loaded?;
                writer.unpark();
            }
            Some(offer) = offers.recv() => writer.on_offer(offer),
            else => return Ok(()),
        }
    }
}

impl Writer {
    fn on_offer(&mut self, offer: Offer) {
        let (recipient, ack, manual) = (offer.recipient, offer.ack, offer.manual);
        let event = match offer.event {
            Ok(event) => event,
            Err((why, body)) => {
                let what = DeadLettered::NotAnEvent(ack);
                return self.dead_letter(what, recipient, "not_an_event", why.to_string(), body);
            }
        };
        self.term.recent_writers.note(&recipient.agent, &event);
        let mut cache = self.checkpointer.cache();
        let candidate = Candidate {
            key: cache.key_of(&event, &recipient.agent).out_of_band(manual),
            event,
            recipient,
            ack,
        };
        let Candidate { event, key, .. } = &candidate;
        let conversation = || {
            let conversation = event.conversation.as_deref().unwrap_or_default();
            Fingerprint::of(&event.source, conversation)
        };
        let needs_ids =
            !self.checkpointer.has_loaded_ids() && (manual || cache.may_have_forgotten(key));
        let follows_parked =
            !self.parked.is_empty() && self.parked_conversations.contains(&conversation());
        if needs_ids || follows_parked {
            // A manual event is out of order anyway, so no live event waits behind it.
            self.parked_conversations.extend((!manual).then(conversation));
            cache.agent(&key.source).parked += 1;
            return self.parked.push(candidate);
        }
        drop(cache);
        self.skip_or_publish(candidate);
    }

    fn unpark(&mut self) {
        self.parked_conversations = HashSet::default();
        for candidate in std::mem::take(&mut self.parked) {
            self.checkpointer.cache().agent(&candidate.key.source).parked -= 1;
            self.skip_or_publish(candidate);
        }
    }

    fn skip_or_publish(&mut self, mut candidate: Candidate) {
        let (event, key) = (&candidate.event, &mut candidate.key);
        let metrics = &candidate.recipient.metrics;
        if let Some(repeats) = self.repeats.get_mut(&key.entry.event) {
            metrics.events_duplicate.inc();
            return repeats.push(candidate.ack);
        }
        let mut cache = self.checkpointer.cache();
        let agent = cache.agent(&key.source);
        if agent.streaming && !key.is_out_of_band() {
            agent.start_coverage(|| event.message_time().or(event.time()));
        }
        key.starts_coverage = agent.start_is_unsaved;
        let excluded = self.excludes(&event.event_type);
        let (settlement, counter) = match cache.receipt_for(key) {
            Some(receipt) => (Settlement::Stored(receipt), &metrics.events_duplicate),
            None if excluded => (Settlement::Excluded, &metrics.events_excluded),
            None => {
                let open_write = cache.writes.token();
                drop(cache);
                return self.publish(candidate, open_write);
            }
        };
        // An excluded event is remembered too, or a check would count its message as missed.
        cache.refresh(key, clock::now());
        drop(cache);
        counter.inc();
        self.acknowledge(key, candidate.ack, settlement, !excluded);
    }

    fn excludes(&self, event_type: &str) -> bool {
        let (patterns, events) =
            (&self.term.config.events.exclude, &self.term.destinations().events);
        patterns.iter().any(|pattern| pattern.matches(event_type))
            || !self.term.session.publisher().routes(events, event_type)
    }

    fn publish(&mut self, candidate: Candidate, open_write: TaskTrackerToken) {
        let Candidate { event, key, recipient, ack } = candidate;
        self.repeats.insert(key.entry.event, Vec::new());
        let events = &self.term.destinations().events;
        let parent = event.trace_id.as_deref().map_or(Parent::None, Parent::TraceId);
        let mut span = self.term.span(SpanKind::Producer, events, parent);
        span.set("messaging.message.id", &event.id);
        if let Some(conversation) = &event.conversation {
            span.set("messaging.message.conversation_id", conversation);
        }
        let (body, created_at) = (event.body.clone(), event.time());
        let message = message(event, &recipient.agent).with("traceparent", span.traceparent());
        let write = Write {
            key,
            recipient,
            ack,
            body,
            created_at,
            span,
            _holds_back_checkpoint: open_write,
        };
        self.publisher.push(events, message, write);
    }

    fn on_published(&mut self, published: Published<Write>) -> Result<()> {
        let (mut write, metrics) = (published.label, &self.term.metrics);
        match published.outcome {
            Ok(receipt) => {
                let now = clock::now();
                self.capacity.note_write(published.took);
                metrics.broker_ack_seconds.observe(published.took.as_secs_f64());
                if let Some(created_at) = write.created_at {
                    let age = now.duration_since(created_at).as_secs_f64();
                    metrics.event_age_seconds.observe(age);
                }
                write.recipient.metrics.events_published.inc();
                self.checkpointer.cache().remember(&write.key, now);
                self.finish(write, receipt, true);
            }
            Err(BrokerError::Refused(reason)) => {
                write.span.fail(REFUSED_BY_BROKER);
                let (recipient, body) = (write.recipient.clone(), write.body.clone());
                let what = DeadLettered::Event(Box::new(write));
                self.dead_letter(what, recipient, REFUSED_BY_BROKER, reason, body);
            }
            Err(error) => {
                write.span.fail("broker_unavailable");
                return Err(error);
            }
        }
        Ok(())
    }

    fn dead_letter(
        &self,
        what: DeadLettered,
        recipient: Arc<ReceivingAgent>,
        code: &'static str,
        reason: String,
        body: Bytes,
    ) {
        let term = self.term.clone();
        let store = async move {
            let destination = &term.destinations().dead_letters;
            let stored = recipient.dead_letter(&term.session, destination, code, reason, body);
            Ok((what, stored.await?))
        };
        self.dead_letters.push(store.boxed());
    }

    fn on_dead_lettered(&mut self, (what, receipt): (DeadLettered, Receipt)) {
        match what {
            DeadLettered::Event(write) => {
                // The event is not remembered, or its redrive would be skipped as a repeat.
                self.checkpointer.cache().remember_message(&write.key);
                self.finish(*write, receipt, false);
            }
            DeadLettered::NotAnEvent(ack) => ack.settle(Settlement::Stored(receipt)),
        }
    }

    /// Acknowledges every delivery of the event.
    fn finish(&mut self, write: Write, receipt: Receipt, is_published: bool) {
        let repeats = self.repeats.remove(&write.key.entry.event);
        for ack in [write.ack].into_iter().chain(repeats.into_iter().flatten()) {
            self.acknowledge(&write.key, ack, Settlement::Stored(receipt), is_published);
        }
    }

    /// A successor must know every acknowledged message, or it would backfill it. If it cannot read
    /// the event back, the message's id is saved first.
    fn acknowledge(
        &mut self,
        key: &DedupeKey,
        ack: Ack,
        settlement: Settlement,
        is_published: bool,
    ) {
        self.checkpointer.note_change();
        let can_be_read_back = is_published && self.term.session.has_log();
        match key.starts_coverage || key.message.is_some() && !can_be_read_back {
            true => self.id_saver.settle_later(&key.source, ack, settlement),
            false => ack.settle(settlement),
        }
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
