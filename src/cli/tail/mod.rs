//! `tail`: watch events or results without taking them from anyone.

mod follow;

use std::num::NonZeroU64;

use jiff::Timestamp;
use wildmatch::WildMatch;

use self::follow::Follower;
use super::printer::{Printer, remark};
use super::signals::stop_on_signal;
use super::wording::{CYAN, DIM, Verdict, json_line, local_time, message_text};
use super::{ConfigFlags, Failure, Outcome, since};
use crate::admin::logging::OneLine;
use crate::broker::{Destination, Message, Moment};
use crate::config::BrokerKind;
use crate::event::{Event, source_of};

pub const EXAMPLES: &str = "\
Examples:
  relay-bridge tail --broker nats://localhost:4222 --type 'message.*' --since 2h
  relay-bridge tail --results
  relay-bridge tail --json | ./my-bot | relay-bridge send";

#[derive(clap::Args)]
pub struct Args {
    /// Watch the results of commands instead of events
    #[arg(long)]
    results: bool,
    /// Print each envelope or result as one line of JSON
    #[arg(long)]
    json: bool,
    /// Only events of these types; `*` matches any text
    #[arg(
        long = "type",
        value_name = "PATTERN",
        value_delimiter = ',',
        conflicts_with = "results"
    )]
    types: Vec<String>,
    /// Only this agent's
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Begin with what was stored since then: an age (2h), a date or a time. Not on RabbitMQ
    #[arg(long, value_name = "WHEN", value_parser = since::parse)]
    since: Option<Timestamp>,
    /// Begin with the oldest that the broker keeps. Not on RabbitMQ
    #[arg(long, conflicts_with = "since")]
    from_start: bool,
    /// Exit after printing this many
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<NonZeroU64>,
    #[command(flatten)]
    flags: ConfigFlags,
}

pub async fn run(args: Args) -> Outcome {
    let config = args.flags.load()?.broker()?;
    let from = (args.since.map(Moment::At)).or(args.from_start.then_some(Moment::Start));
    if from.is_some() && config.kind == BrokerKind::RabbitMq {
        let why = "RabbitMQ keeps no log to read back: leave out `--since` and `--from-start`";
        return Err(Failure::Usage(why.to_owned()));
    }
    let destination = match args.results {
        true => Destination::Results,
        false => Destination::Events,
    };
    let pattern = |pattern: &String| WildMatch::new_case_insensitive(pattern.trim());
    let types: Vec<_> = args.types.iter().map(pattern).collect();

    let mut follower = Follower::open(&config, destination, from.unwrap_or(Moment::End)).await?;
    let stop = stop_on_signal()?;
    remark(format_args!(
        "Listening to {}",
        config.names.of(destination)
    ));
    let print = Printer::run(args.json, async |printer| {
        let mut left = args.count.map_or(u64::MAX, u64::from);
        while left > 0 {
            let message = follower.next().await?.message;
            let shown = match args.results {
                true => args.result(&message),
                false => args.event(&message, &types),
            };
            match shown {
                Ok(Some(line)) => {
                    printer.line(line).await?;
                    left -= 1;
                }
                Ok(None) => {}
                Err(Foreign) => remark("Skipped a message that the bridge did not write"),
            }
        }
        Ok(())
    });
    let outcome = stop.run_until_cancelled(print).await;
    follower.close().await;
    outcome.unwrap_or(Ok(()))
}

struct Foreign;

/// Each returns the line to print, unless the filters leave it out.
impl Args {
    fn event(&self, message: &Message, types: &[WildMatch]) -> Result<Option<String>, Foreign> {
        let event = Event::parse(message.body.clone()).map_err(|_| Foreign)?;
        let agent = message.attributes.as_ref().map_or("", |all| &all.agent);
        let is_its = |wanted: &String| {
            wanted.eq_ignore_ascii_case(agent) || source_of(wanted) == event.source
        };
        let has_type = types.is_empty() || types.iter().any(|t| t.matches(&event.event_type));
        if !has_type || !self.agent.as_ref().is_none_or(is_its) {
            return Ok(None);
        }
        if self.json {
            return json_line(&event.body).ok_or(Foreign).map(Some);
        }
        Ok(Some(format!(
            "{DIM}{}  {}{DIM:#}  {CYAN}{}{CYAN:#}  {}  {}",
            event.time().map_or("-".into(), local_time),
            OneLine(agent),
            OneLine(&event.event_type),
            OneLine(event.conversation.as_deref().unwrap_or("-")),
            OneLine(&message_text(&event.body).unwrap_or_else(|| event.id.clone())),
        )))
    }

    fn result(&self, message: &Message) -> Result<Option<String>, Foreign> {
        let verdict = Verdict::read(&message.body).ok_or(Foreign)?;
        let agent = verdict.agent.as_deref().unwrap_or("-");
        if (self.agent.as_ref()).is_some_and(|wanted| !wanted.eq_ignore_ascii_case(agent)) {
            return Ok(None);
        }
        if self.json {
            return json_line(&message.body).ok_or(Foreign).map(Some);
        }
        let (time, agent) = (local_time(verdict.time), OneLine(agent));
        let line = format!("{DIM}{time}  {agent}{DIM:#}  {}", verdict.line());
        Ok(Some(line))
    }
}
