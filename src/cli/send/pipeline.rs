//! Reads commands, publishes them and prints their results, all at the same time.

use std::collections::BTreeSet;
use std::pin::pin;

use futures_util::{StreamExt, stream};
use serde::de::IgnoredAny;
use tokio::time::sleep;
use uuid::Uuid;

use super::args::SendArgs;
use crate::broker::{BrokerError, OrderedPublisher, Published, Session};
use crate::cli::background_stdout::Printer;
use crate::cli::command_message::with_ticket;
use crate::cli::format::{counted, json_line};
use crate::cli::input::{InputLine, InputLines};
use crate::cli::output::notice;
use crate::cli::result_view::{ResultView, extends_the_wait, unreadable_result};
use crate::cli::style::{DIM, RED};
use crate::cli::{CliError, CliResult};
use crate::model::command::{self, MAX_COMMAND_BYTES, Status, TICKET_HEADER};
use crate::model::destination::Destinations;
use crate::model::message::Message;
use crate::telemetry::logging::OneLine;

/// Reading pauses while this many commands have no result.
const MAX_UNANSWERED: usize = 100_000;

pub struct Pipeline<'a> {
    args: &'a SendArgs,
    destinations: &'a Destinations,
    session: &'a Session,
    printer: &'a Printer,
    /// Followed by a line's number, it is that command's message id and ticket.
    ticket_prefix: String,
    publisher: OrderedPublisher<u64>,
    /// The numbers of the lines that the broker has not confirmed yet.
    unconfirmed: BTreeSet<u64>,
    /// The numbers of the lines that have no result yet.
    unanswered: BTreeSet<u64>,
    last_line_read: u64,
    queued: usize,
    any_failed: bool,
}

impl<'a> Pipeline<'a> {
    pub fn new(
        args: &'a SendArgs,
        destinations: &'a Destinations,
        session: &'a Session,
        printer: &'a Printer,
    ) -> Self {
        Self {
            args,
            destinations,
            session,
            printer,
            ticket_prefix: format!("send-{}-", Uuid::new_v4().simple()),
            publisher: OrderedPublisher::new(session),
            unconfirmed: BTreeSet::new(),
            unanswered: BTreeSet::new(),
            last_line_read: 0,
            queued: 0,
            any_failed: false,
        }
    }

    pub async fn run(mut self, mut lines: InputLines) -> CliResult {
        let (session, timeout) = (self.session, self.args.timeout);
        let mut results = match self.args.no_wait {
            true => stream::pending().boxed(),
            false => {
                let watch = session.observer().watch(&self.destinations.results);
                session.call(watch).await?
            }
        };
        let (mut deadline, mut reading) = (pin!(sleep(timeout)), true);
        while reading || !self.publisher.is_empty() || !self.unanswered.is_empty() {
            let may_read = reading && self.unanswered.len() < MAX_UNANSWERED;
            // While input may still come, as from a bot, a timeout is only a warning.
            let may_give_up = !may_read && self.publisher.is_empty();
            let progress = tokio::select! {
                Some(published) = self.publisher.next() => {
                    self.confirm(published)?;
                    !may_read && self.publisher.is_empty()
                }
                result = session.next_watched(&mut results) => {
                    let result = result.map_err(|error| self.broker_failure(&error))?;
                    self.print_result(&result.message).await?
                }
                line = lines.next(), if may_read && self.publisher.has_room() => {
                    let was_idle = self.unanswered.is_empty();
                    match line.transpose()? {
                        Some(line) => self.publish(line),
                        None => reading = false,
                    }
                    was_idle
                }
                () = &mut deadline, if !self.unanswered.is_empty() => {
                    match may_give_up {
                        true => return Err(CliError::Running(self.timeout_message(reading))),
                        false if self.publisher.is_empty() => notice(self.timeout_message(false)),
                        false => {}
                    }
                    true
                }
            };
            if progress {
                deadline.set(sleep(timeout));
            }
        }
        if self.args.no_wait {
            let (queued, name) = (counted(self.queued, "command"), &self.destinations.commands);
            notice(format_args!("Queued {queued} in {name}"));
        }
        (!self.any_failed).then_some(()).ok_or(CliError::Reported)
    }

    fn publish(&mut self, InputLine { number, text }: InputLine) {
        self.last_line_read = number;
        let Some(body) = text else {
            return self.reject(number, &format!("longer than {MAX_COMMAND_BYTES} bytes"));
        };
        let (labels, command) = command::parse(&body);
        // Any JSON object is published. The bridge validates it, and dead-letters an invalid one.
        if command.as_ref().is_err_and(|f| f.code == "invalid_json") {
            return self.reject(number, &invalid_json_reason(&body));
        }
        let ticket = format!("{}{number}", self.ticket_prefix);
        let message = with_ticket(body, &labels, command.as_ref().ok(), ticket);
        self.publisher.push(&self.destinations.commands, message, number);
        self.unconfirmed.insert(number);
        if !self.args.no_wait {
            self.unanswered.insert(number);
        }
    }

    fn confirm(&mut self, published: Published<u64>) -> CliResult {
        let number = published.label;
        match published.outcome {
            Ok(_) => self.queued += 1,
            Err(error @ BrokerError::Refused(_)) => {
                self.unanswered.remove(&number);
                self.reject(number, &error.to_string());
            }
            Err(error) => return Err(self.broker_failure(&error)),
        }
        self.unconfirmed.remove(&number);
        Ok(())
    }

    /// Prints the result if it is for one of these commands. Returns whether the timeout starts anew.
    async fn print_result(&mut self, result: &Message) -> Result<bool, CliError> {
        let ticket = result.header(TICKET_HEADER);
        let number =
            ticket.and_then(|ticket| ticket.strip_prefix(&self.ticket_prefix)?.parse().ok());
        let Some(number) = number.filter(|number| self.unanswered.remove(number)) else {
            return Ok(extends_the_wait(&result.body));
        };
        let parsed = ResultView::parse(&result.body).zip(json_line(&result.body));
        let (view, json) = parsed.ok_or_else(unreadable_result)?;
        let action = view.action.as_deref();
        let is_dropped = view.error.as_ref().is_some_and(|it| it.is_dropped(action));
        self.any_failed |= view.status == Status::Failed && !is_dropped;
        let line = match (self.args.json, self.args.reads_stdin()) {
            (true, _) => json,
            (false, true) => format!("{DIM}line {number}{DIM:#}  {}", view.line()),
            (false, false) => view.line(),
        };
        self.printer.line(line).await.map(|()| true)
    }

    fn reject(&mut self, number: u64, why: &str) {
        self.any_failed = true;
        let why = OneLine(why);
        notice(format_args!("{RED}error:{RED:#} line {number} was not published: {why}"));
    }

    fn timeout_message(&self, input_is_left: bool) -> String {
        let waiting = match self.unanswered.len() {
            1 => "The command is".to_owned(),
            count => format!("{count} commands are"),
        };
        let rest = match input_is_left {
            true => format!(" Nothing after line {} was read.", self.last_line_read),
            false => String::new(),
        };
        format!(
            "no result in {}: no bridge is answering on {}, or it is waiting for Relay. \
             {waiting} still queued and will be performed, so do not send again.{rest}",
            humantime::format_duration(self.args.timeout),
            self.destinations.commands,
        )
    }

    /// Says which lines are queued, so that the user can resume after them.
    fn broker_failure(&self, error: &BrokerError) -> CliError {
        let last = self.last_line_read;
        let reached = match (self.unconfirmed.first(), self.args.reads_stdin()) {
            (None, false) if last > 0 => "The command is queued.".to_owned(),
            (_, false) => "The command may or may not be queued.".to_owned(),
            (None, true) => format!("The input is queued up to line {last}."),
            (Some(first), true) => format!(
                "The input is queued before line {first}; lines {first} to {last} may or may not be."
            ),
        };
        CliError::Running(format!("{} {reached}", error.problem()))
    }
}

fn invalid_json_reason(line: &[u8]) -> String {
    if std::str::from_utf8(line).is_err() {
        return "not UTF-8".to_owned();
    }
    let syntax = serde_json::from_slice::<IgnoredAny>(line).err();
    let syntax = syntax.map(|error| format!(" ({error})").replace("line 1 ", ""));
    format!(
        "not a whole JSON object{}; write one command per line, as `jq -c` does",
        syntax.unwrap_or_default()
    )
}
