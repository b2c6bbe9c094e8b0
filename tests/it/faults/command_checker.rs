//! Compares what a bot commanded with what Relay received, and with the results.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use relay_bridge::internals::broker::LEASE_DURATION;
use relay_bridge::internals::util::clock;
use serde_json::Value;

use super::verdict::{CancelTally, Tally};

/// A deposed leader may note the end of its session this long after its successor has begun.
const LOSS_NOTED_WITHIN: Duration = LEASE_DURATION;

/// What a send names, or what a cancel selects.
#[derive(Clone)]
pub struct Labels {
    pub agent: String,
    pub conversation: Option<String>,
    pub batch: Option<&'static str>,
}

/// A run of equal commands. Its number is its place in the order of publishing.
struct Published {
    labels: Labels,
    is_cancel: bool,
    copies: usize,
    at: Timestamp,
    /// It may also have a failed result, before it is redriven.
    is_refused: bool,
    /// Whether a later cancel selects it.
    is_selected: bool,
    /// One for each copy that has a result. Equal commands differ in the key that the bridge made.
    endings: Vec<Ending>,
    results: usize,
}

/// The times of one command's first result of each kind.
#[derive(Default)]
struct Ending {
    key: Option<String>,
    sent: Option<Timestamp>,
    cancelled: Option<Timestamp>,
}

#[derive(Default)]
pub struct CommandChecker {
    /// Partitions have no common order, so a cancel that names no conversation may also end what
    /// is published between it and its result.
    pub is_partitioned: bool,
    /// When a replica lost a session. `None` where that is unknown, and where a lost leader's
    /// request may reach Relay at any later time.
    pub session_losses: Option<Vec<Timestamp>>,
    published: Vec<Published>,
    cancels: Vec<usize>,
    /// Numbers and times, in Relay's order within each conversation.
    sends: Vec<(usize, Timestamp)>,
    altered_sends: usize,
    altered_results: usize,
}

impl Labels {
    fn selects(&self, send: &Self) -> bool {
        self.agent == send.agent
            && (self.conversation.is_none() || self.conversation == send.conversation)
            && (self.batch.is_none() || self.batch == send.batch)
    }
}

impl Published {
    fn count(&self, test: impl Fn(&Ending) -> bool) -> usize {
        self.endings.iter().filter(|ending| test(ending)).count().min(self.copies)
    }

    fn last_cancelled_at(&self) -> Option<Timestamp> {
        self.endings.iter().filter_map(|ending| ending.cancelled).max()
    }

    fn first_sent_at(&self) -> Option<Timestamp> {
        self.endings.iter().filter_map(|ending| ending.sent).min()
    }
}

impl CommandChecker {
    /// A bot publishes a send. Returns the number that is its text and its correlation id.
    pub fn commanded(&mut self, labels: Labels) -> usize {
        self.publish(labels, false)
    }

    /// The bot publishes its last command once more, byte for byte.
    pub fn repeated(&mut self) {
        self.published.last_mut().unwrap().copies += 1;
    }

    /// A bot publishes a cancel. Returns the number that is its correlation id.
    pub fn cancelled(&mut self, labels: Labels) -> usize {
        for earlier in &mut self.published {
            earlier.is_selected |= labels.selects(&earlier.labels);
        }
        self.cancels.push(self.published.len());
        self.publish(labels, true)
    }

    fn publish(&mut self, labels: Labels, is_cancel: bool) -> usize {
        self.published.push(Published {
            labels,
            is_cancel,
            copies: 1,
            at: clock::now(),
            is_refused: false,
            is_selected: false,
            endings: Vec::new(),
            results: 0,
        });
        self.published.len() - 1
    }

    /// Relay refuses this command at first.
    pub fn refused(&mut self, number: usize) {
        self.published[number].is_refused = true;
    }

    /// How many sends no later cancel selects.
    pub fn least_sends(&self) -> usize {
        let kept = self.published.iter().filter(|one| !one.is_cancel && !one.is_selected);
        kept.map(|one| one.copies).sum()
    }

    /// Takes the next send that Relay accepted.
    pub fn sent(&mut self, conversation: &str, text: &str, at: Timestamp) {
        let was_commanded = |&number: &usize| {
            self.published.get(number).is_some_and(|one| {
                !one.is_cancel && one.labels.conversation.as_deref() == Some(conversation)
            })
        };
        match text.parse().ok().filter(was_commanded) {
            Some(number) => self.sends.push((number, at)),
            None => self.altered_sends += 1,
        }
    }

    /// Takes the next body in the results' destination.
    pub fn result(&mut self, body: &[u8]) {
        let result: Value = serde_json::from_slice(body).unwrap_or_default();
        if self.note_result(&result).is_none() {
            tracing::info!("an unexpected result: {result}");
            self.altered_results += 1;
        }
    }

    fn note_result(&mut self, result: &Value) -> Option<()> {
        let number: usize = result["correlation_id"].as_str()?.parse().ok()?;
        let time: Timestamp = result["time"].as_str()?.parse().ok()?;
        let command = self.published.get_mut(number)?;
        let is_sent = result["status"] == "sent";
        if !is_sent && (command.is_cancel || result["error"]["code"] != "cancelled") {
            return command.is_refused.then_some(());
        }
        let key = result["idempotency_key"].as_str().map(String::from);
        let known = command.endings.iter().position(|ending| ending.key == key);
        let index = known.unwrap_or_else(|| {
            command.endings.push(Ending { key, ..Ending::default() });
            command.endings.len() - 1
        });
        let Ending { sent, cancelled, .. } = &mut command.endings[index];
        let first = if is_sent { sent } else { cancelled };
        *first = Some(first.map_or(time, |earlier| earlier.min(time)));
        command.results += 1;
        (result["batch"].as_str() == command.labels.batch).then_some(())
    }

    /// The tallies of sends, of results and of cancels.
    pub fn tallies(&self) -> (Tally, Tally, CancelTally) {
        let mut sends = Tally { altered: self.altered_sends, ..Tally::default() };
        let mut results = Tally { altered: self.altered_results, ..Tally::default() };
        let mut cancels = CancelTally::default();
        let sent = self.check_sends(&mut sends, &mut cancels);
        for (number, command) in self.published.iter().enumerate() {
            let ended = command.count(|_| true);
            results.expected += command.copies;
            results.lost += note("has no result", number, command.copies - ended);
            results.doubled += note("has a second result", number, command.results - ended);
            if command.is_cancel {
                continue;
            }
            let wanted = (command.copies - command.count(|ending| ending.sent.is_none()))
                .max(command.count(|ending| ending.sent.is_some()));
            sends.expected += wanted;
            sends.lost += note("was not sent", number, wanted.saturating_sub(sent[number]));

            let cancelled = command.count(|ending| ending.cancelled.is_some());
            cancels.cancelled += cancelled;
            if cancelled > 0 && !self.may_cancel(number) {
                cancels.unselected += note("was cancelled wrongly", number, cancelled);
            }
            let revived = command.count(|it| it.cancelled.is_some() && it.sent > it.cancelled);
            cancels.sent_anyway += note("came back after its cancel", number, revived);
        }
        (sends, results, cancels)
    }

    /// Returns how often each number was sent.
    fn check_sends(&self, sends: &mut Tally, cancels: &mut CancelTally) -> Vec<usize> {
        let mut sent = vec![0; self.published.len()];
        // A conversation has one queue for unmarked commands, and one for batches.
        let mut latest = HashMap::new();
        for &(number, at) in &self.sends {
            let command = &self.published[number];
            sent[number] += 1;
            if sent[number] > command.copies {
                sends.doubled += note("was sent twice", number, 1);
                continue;
            }
            let uncancelled = command.copies - command.count(|ending| ending.cancelled.is_some());
            if let Some(cancelled_at) = command.last_cancelled_at()
                && sent[number] > uncancelled
            {
                match self.may_have_been_in_flight(at, cancelled_at) {
                    true => cancels.in_flight += 1,
                    false => cancels.sent_anyway += note("was sent and cancelled", number, 1),
                }
                if at > cancelled_at {
                    continue;
                }
            }
            let queue = (&command.labels.conversation, command.labels.batch.is_some());
            let Some((before, before_at)) = latest.insert(queue, (number, at)) else {
                continue;
            };
            sends.out_of_order += note("is out of order", number, (before > number).into());
            // It can have started only after the send before it.
            let is_missed = self.cancels_of(number).any(|(cancel_number, cancel)| {
                number < cancel_number && cancel.first_sent_at().is_some_and(|at| at < before_at)
            });
            cancels.missed += note("was missed by a cancel", number, is_missed.into());
        }
        sent
    }

    /// The cancels whose labels select this command, whether earlier or later.
    fn cancels_of(&self, number: usize) -> impl Iterator<Item = (usize, &Published)> {
        let cancels = self.cancels.iter().map(|&cancel| (cancel, &self.published[cancel]));
        cancels.filter(move |(_, cancel)| cancel.labels.selects(&self.published[number].labels))
    }

    fn may_cancel(&self, number: usize) -> bool {
        self.cancels_of(number).any(|(cancel_number, cancel)| {
            let is_unordered = self.is_partitioned && cancel.labels.conversation.is_none();
            number < cancel_number
                || is_unordered && cancel.first_sent_at() >= Some(self.published[number].at)
        })
    }

    /// A successor cannot know what a lost leader had in flight.
    fn may_have_been_in_flight(&self, sent_at: Timestamp, cancelled_at: Timestamp) -> bool {
        self.session_losses.as_ref().is_none_or(|losses| {
            let between = sent_at..=cancelled_at + LOSS_NOTED_WITHIN;
            sent_at <= cancelled_at && losses.iter().any(|loss| between.contains(loss))
        })
    }
}

/// Names the command in a seed's log, unless `count` is zero. Returns `count`.
fn note(what: &str, number: usize, count: usize) -> usize {
    if count > 0 {
        tracing::info!(count, "command {number} {what}");
    }
    count
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn labels(conversation: Option<&str>, batch: Option<&'static str>) -> Labels {
        Labels { agent: "agent".into(), conversation: conversation.map(Into::into), batch }
    }

    fn second(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn result(checker: &mut CommandChecker, number: usize, key: &str, code: &str, at: i64) {
        let result = json!({
            "status": if code == "sent" { "sent" } else { "failed" },
            "error": {"code": code},
            "correlation_id": number.to_string(),
            "idempotency_key": key,
            "batch": checker.published[number].labels.batch,
            "time": second(at),
        });
        checker.result(result.to_string().as_bytes());
    }

    /// Commands 0 and 1, their cancel with a result in second 100, and then command 3.
    fn around_a_cancel() -> CommandChecker {
        let mut checker = CommandChecker::default();
        let send = labels(Some("ana"), Some("sale"));
        checker.commanded(send.clone());
        checker.commanded(send.clone());
        let cancel = checker.cancelled(labels(None, Some("sale")));
        result(&mut checker, cancel, "", "sent", 100);
        checker.commanded(send);
        checker
    }

    #[test]
    fn two_equal_commands_need_two_results_with_different_keys() {
        let mut checker = CommandChecker::default();
        let number = checker.commanded(labels(Some("ana"), None));
        checker.repeated();
        for (key, lost_and_doubled) in [("a", (1, 0)), ("a", (1, 1)), ("b", (0, 1))] {
            result(&mut checker, number, key, "sent", 0);
            let (_, Tally { lost, doubled, .. }, _) = checker.tallies();
            assert_eq!((lost, doubled), lost_and_doubled);
        }
    }

    #[test]
    fn unmarked_commands_and_batches_each_keep_their_own_order() {
        for (order, out_of_order) in [(["2", "0", "3", "1"], 0), (["1", "0", "3", "2"], 2)] {
            let mut checker = CommandChecker::default();
            for batch in [Some("sale"), Some("news"), None, None] {
                checker.commanded(labels(Some("ana"), batch));
            }
            order.iter().for_each(|text| checker.sent("ana", text, second(0)));
            assert_eq!(checker.tallies().0.out_of_order, out_of_order);
        }
    }

    #[test]
    fn a_cancel_spares_what_follows_it_and_at_most_one_that_precedes_it() {
        let mut checker = around_a_cancel();
        checker.sent("ana", "0", second(101));
        assert_eq!(checker.tallies().2, CancelTally::default());
        checker.sent("ana", "1", second(102));
        result(&mut checker, 3, "", "cancelled", 100);
        let wrong = CancelTally { cancelled: 1, unselected: 1, missed: 1, ..Default::default() };
        assert_eq!(checker.tallies().2, wrong);
    }

    #[test]
    fn a_cancelled_command_reaches_relay_only_before_a_lost_session() {
        for (sent_at, loss_at, sent_anyway) in
            [(50, 60, 0), (50, 40, 1), (50, 200, 1), (101, 102, 1)]
        {
            let mut checker = around_a_cancel();
            checker.session_losses = Some(vec![second(loss_at)]);
            checker.sent("ana", "0", second(sent_at));
            result(&mut checker, 0, "", "cancelled", 100);
            assert_eq!(checker.tallies().2.sent_anyway, sent_anyway, "{sent_at}, {loss_at}");
        }
    }
}
