//! Lines in, commands to the broker, results out: all three at once.

use std::collections::BTreeSet;
use std::pin::pin;

use futures_util::{StreamExt, stream};
use serde::de::IgnoredAny;
use tokio::time::sleep;
use uuid::Uuid;

use super::Args;
use crate::admin::logging::OneLine;
use crate::broker::{BrokerError, Destination, Message, Receipt, Session};
use crate::cli::agents::counted;
use crate::cli::input::{Line, Lines};
use crate::cli::outbox::Outbox;
use crate::cli::printer::{Printer, remark};
use crate::cli::wording::{DIM, RED, Verdict, json_line};
use crate::cli::{Failure, Outcome, connect};
use crate::command::{self, MAX_COMMAND_BYTES, Status, TICKET_HEADER};
use crate::config::BrokerConfig;

/// Reading pauses while this many commands have no result.
const MOST_UNANSWERED: usize = 100_000;

pub struct Batch<'a> {
    args: &'a Args,
    config: &'a BrokerConfig,
    session: &'a Session,
    printer: &'a Printer,
    from_stdin: bool,
    /// With a line's number, it makes that command's message id and ticket.
    name: String,
    outbox: Outbox<u64>,
    /// Both hold the numbers of lines.
    unconfirmed: BTreeSet<u64>,
    unanswered: BTreeSet<u64>,
    last_read: u64,
    queued: usize,
    any_failed: bool,
}

impl<'a> Batch<'a> {
    pub fn new(
        args: &'a Args,
        config: &'a BrokerConfig,
        session: &'a Session,
        printer: &'a Printer,
        from_stdin: bool,
    ) -> Self {
        Self {
            args,
            config,
            session,
            printer,
            from_stdin,
            name: format!("send-{}-", Uuid::new_v4().simple()),
            outbox: Outbox::new(session),
            unconfirmed: BTreeSet::new(),
            unanswered: BTreeSet::new(),
            last_read: 0,
            queued: 0,
            any_failed: false,
        }
    }

    pub async fn run(mut self, mut lines: Lines) -> Outcome {
        let (session, patience) = (self.session, self.args.timeout);
        let mut results = match self.args.no_wait {
            true => stream::pending().boxed(),
            false => (session.call(session.broker().watch(Destination::Results)))
                .await
                .map_err(|error| connect::failure(&error))?,
        };
        let (mut silence, mut reading) = (pin!(sleep(patience)), true);
        while reading || !self.outbox.is_empty() || !self.unanswered.is_empty() {
            let may_read = reading && self.unanswered.len() < MOST_UNANSWERED;
            // While more may come, as from a bot, a bridge that is away is no reason to end.
            let may_give_up = !may_read && self.outbox.is_empty();
            let progress = tokio::select! {
                Some((number, receipt)) = self.outbox.next() => {
                    self.confirm(number, receipt)?;
                    !may_read && self.outbox.is_empty()
                }
                result = session.next_of(&mut results) => {
                    let result = result.map_err(|error| self.cut_off(&error))?;
                    self.answer(&result.message).await?
                }
                line = lines.next(), if may_read && self.outbox.has_room() => {
                    let was_idle = self.unanswered.is_empty();
                    match line.transpose()? {
                        Some(line) => self.publish(line),
                        None => reading = false,
                    }
                    was_idle
                }
                () = &mut silence, if !self.unanswered.is_empty() => {
                    match may_give_up {
                        true => return Err(Failure::Running(self.unheard(reading))),
                        false if self.outbox.is_empty() => remark(self.unheard(false)),
                        false => {}
                    }
                    true
                }
            };
            if progress {
                silence.set(sleep(patience));
            }
        }
        if self.args.no_wait {
            let (queued, name) = (counted(self.queued, "command"), &self.config.names.outbound);
            remark(format_args!("Queued {queued} in {name}"));
        }
        (!self.any_failed).then_some(()).ok_or(Failure::Reported)
    }

    fn publish(&mut self, Line { number, text }: Line) {
        self.last_read = number;
        let Some(body) = text else {
            return self.refuse(number, &format!("longer than {MAX_COMMAND_BYTES} bytes"));
        };
        let (labels, command) = command::parse(&body);
        // Any JSON object is the bridge's to judge, and to keep as a dead letter.
        if command.as_ref().is_err_and(|f| f.code == "invalid_json") {
            return self.refuse(number, &why_no_object(&body));
        }
        let ticket = format!("{}{number}", self.name);
        let message = Message {
            id: Some(ticket.clone()),
            order_key: command::conversation(&labels, command.as_ref().ok()),
            body,
            ..Message::default()
        };
        let message = message.with(TICKET_HEADER, ticket);
        self.outbox.push(Destination::Commands, message, number);
        self.unconfirmed.insert(number);
        if !self.args.no_wait {
            self.unanswered.insert(number);
        }
    }

    fn confirm(&mut self, number: u64, receipt: Result<Receipt, BrokerError>) -> Outcome {
        match receipt {
            Ok(_) => self.queued += 1,
            Err(error @ BrokerError::Refused(_)) => {
                self.unanswered.remove(&number);
                self.refuse(number, &error.to_string());
            }
            Err(error) => return Err(self.cut_off(&error)),
        }
        self.unconfirmed.remove(&number);
        Ok(())
    }

    /// Prints the result if it is one that is awaited, and says whether it was.
    async fn answer(&mut self, result: &Message) -> Result<bool, Failure> {
        let ticket = result.header(TICKET_HEADER);
        let number = ticket.and_then(|ticket| ticket.strip_prefix(&self.name)?.parse().ok());
        let Some(number) = number.filter(|number| self.unanswered.remove(number)) else {
            return Ok(false);
        };
        let Some((verdict, json)) = Verdict::read(&result.body).zip(json_line(&result.body)) else {
            let why = "a result is in a format that this release does not read";
            return Err(Failure::Running(why.to_owned()));
        };
        let action = verdict.action.as_deref();
        let is_dropped = (verdict.error.as_ref()).is_some_and(|it| it.is_dropped(action));
        self.any_failed |= verdict.status == Status::Failed && !is_dropped;
        let line = match (self.args.json, self.from_stdin) {
            (true, _) => json,
            (false, true) => format!("{DIM}line {number}{DIM:#}  {}", verdict.line()),
            (false, false) => verdict.line(),
        };
        self.printer.line(line).await.map(|()| true)
    }

    fn refuse(&mut self, number: u64, why: &str) {
        self.any_failed = true;
        let why = OneLine(why);
        remark(format_args!(
            "{RED}error:{RED:#} line {number} was not published: {why}"
        ));
    }

    fn unheard(&self, input_is_left: bool) -> String {
        let waiting = match self.unanswered.len() {
            1 => "The command is".to_owned(),
            count => format!("{count} commands are"),
        };
        let rest = match input_is_left {
            true => format!(" Nothing after line {} was read.", self.last_read),
            false => String::new(),
        };
        format!(
            "no result in {}: no bridge is answering on {}, or it is waiting for Relay. \
             {waiting} still queued and will be performed, so do not send again.{rest}",
            humantime::format_duration(self.args.timeout),
            self.config.names.outbound,
        )
    }

    /// Says how far the input got, so that it can be taken up again.
    fn cut_off(&self, error: &BrokerError) -> Failure {
        let last = self.last_read;
        let reached = match (self.unconfirmed.first(), self.from_stdin) {
            (None, false) if last > 0 => "The command is queued.".to_owned(),
            (_, false) => "The command may or may not be queued.".to_owned(),
            (None, true) => format!("The input is queued up to line {last}."),
            (Some(first), true) => format!(
                "The input is queued before line {first}; lines {first} to {last} may or may not be."
            ),
        };
        Failure::Running(format!("{} {reached}", error.problem()))
    }
}

fn why_no_object(line: &[u8]) -> String {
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
