//! Shows the backlog in the metrics, in all and by agent.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;

use super::schedule::Schedule;
use crate::bridge::registry::RegisteredAgent;
use crate::bridge::term::Term;

pub struct BacklogMetrics<'a> {
    term: &'a Term,
    /// The agents whose gauges are not zero, by name.
    shown: BTreeMap<String, (Arc<RegisteredAgent>, Tally)>,
}

/// A number of commands, and the time of the oldest.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub count: u64,
    pub oldest: Option<Timestamp>,
}

impl Tally {
    pub fn add(&mut self, count: usize, oldest: Option<Timestamp>) {
        self.count += count as u64;
        self.oldest = self.oldest.into_iter().chain(oldest).min();
    }

    fn gauges(self) -> (i64, f64) {
        (self.count as i64, self.oldest.map_or(0.0, |time| time.as_second() as f64))
    }
}

impl<'a> BacklogMetrics<'a> {
    pub fn new(term: &'a Term) -> Self {
        Self { term, shown: BTreeMap::new() }
    }

    pub fn update(&mut self, schedule: &Schedule, parked: usize) {
        let mut total = self.reset();
        for (agent, queues) in schedule.agents() {
            total.add(queues.len(), queues.oldest());
            if let Some(registered) = self.term.registry.find(agent) {
                let shown = self.shown.entry(registered.config.name.clone());
                let (_, tally) = shown.or_insert((registered, Tally::default()));
                tally.add(queues.len(), queues.oldest());
            }
        }
        self.show(total, parked);
    }

    fn reset(&mut self) -> Tally {
        self.shown.values_mut().for_each(|(_, tally)| *tally = Tally::default());
        Tally::default()
    }

    fn show(&mut self, total: Tally, parked: usize) {
        self.shown.retain(|_, (registered, tally)| {
            let (count, oldest) = tally.gauges();
            registered.metrics.commands_waiting.set(count);
            registered.metrics.oldest_command_at.set(oldest);
            count > 0
        });
        let (metrics, (count, oldest)) = (&self.term.metrics, total.gauges());
        metrics.commands_waiting.set(count);
        metrics.oldest_command_at.set(oldest);
        metrics.commands_parked.set(parked as i64);
    }
}

impl Drop for BacklogMetrics<'_> {
    /// Resets the gauges: the next leader reports what is left.
    fn drop(&mut self) {
        let nothing = self.reset();
        self.show(nothing, 0);
    }
}
