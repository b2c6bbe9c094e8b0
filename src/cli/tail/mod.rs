//! `tail`: watch events or results without taking them from anyone.

mod follower;

use std::num::NonZeroU64;

use jiff::Timestamp;
use wildmatch::WildMatch;

use self::follower::Follower;
use super::background_stdout::Printer;
use super::event_text::message_text;
use super::format::{json_line, local_time};
use super::output::notice;
use super::result_view::ResultView;
use super::signals::stop_on_signal;
use super::style::{CYAN, DIM};
use super::{CliError, CliResult, ConfigFlags, since};
use crate::broker::SeekPosition;
use crate::config::BrokerKind;
use crate::model::event::{Event, source_of};
use crate::model::message::Message;
use crate::telemetry::logging::OneLine;

pub const EXAMPLES: &str = "\
Examples:
  relay-bridge tail --broker nats://localhost:4222 --type 'message.*' --since 2h
  relay-bridge tail --results
  relay-bridge tail --json | ./my-bot | relay-bridge send";

#[derive(clap::Args)]
pub struct TailArgs {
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

pub async fn run(args: TailArgs) -> CliResult {
    let config = args.flags.load()?.broker()?;
    let from = args.since.map(SeekPosition::At).or(args.from_start.then_some(SeekPosition::Start));
    if from.is_some() && config.kind == BrokerKind::RabbitMq {
        let why = "RabbitMQ keeps no log to read back: leave out `--since` and `--from-start`";
        return Err(CliError::Usage(why.to_owned()));
    }
    let destination = match args.results {
        true => &config.destinations.results,
        false => &config.destinations.events,
    };
    let pattern = |pattern: &String| WildMatch::new_case_insensitive(pattern.trim());
    let types: Vec<_> = args.types.iter().map(pattern).collect();

    let mut follower =
        Follower::open(&config, destination, from.unwrap_or(SeekPosition::End)).await?;
    let stop = stop_on_signal()?;
    notice(format_args!("Listening to {destination}"));
    let print = Printer::run(args.json, async |printer| {
        let mut left = args.count.map_or(u64::MAX, u64::from);
        while left > 0 {
            let message = follower.next().await?.message;
            let shown = match args.results {
                true => args.result_line(&message),
                false => args.event_line(&message, &types),
            };
            match shown {
                Ok(Some(line)) => {
                    printer.line(line).await?;
                    left -= 1;
                }
                Ok(None) => {}
                Err(ForeignMessage) => notice("Skipped a message that the bridge did not write"),
            }
        }
        Ok(())
    });
    let outcome = stop.run_until_cancelled(print).await;
    follower.close().await;
    outcome.unwrap_or(Ok(()))
}

/// A message that the bridge did not write.
struct ForeignMessage;

/// Each method returns the line to print, or `None` if the filters leave the message out.
impl TailArgs {
    fn event_line(
        &self,
        message: &Message,
        types: &[WildMatch],
    ) -> Result<Option<String>, ForeignMessage> {
        let event = Event::parse(message.body.clone()).map_err(|_| ForeignMessage)?;
        let agent = message.attributes.as_ref().map_or("", |all| &all.agent);
        let is_from = |wanted: &String| {
            wanted.eq_ignore_ascii_case(agent) || source_of(wanted) == event.source
        };
        let has_type = types.is_empty() || types.iter().any(|t| t.matches(&event.event_type));
        if !has_type || !self.agent.as_ref().is_none_or(is_from) {
            return Ok(None);
        }
        if self.json {
            return json_line(&event.body).ok_or(ForeignMessage).map(Some);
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

    fn result_line(&self, message: &Message) -> Result<Option<String>, ForeignMessage> {
        let result = ResultView::parse(&message.body).ok_or(ForeignMessage)?;
        let agent = result.agent.as_deref().unwrap_or("-");
        if self.agent.as_ref().is_some_and(|wanted| !wanted.eq_ignore_ascii_case(agent)) {
            return Ok(None);
        }
        if self.json {
            return json_line(&message.body).ok_or(ForeignMessage).map(Some);
        }
        let (time, agent) = (local_time(result.time), OneLine(agent));
        let line = format!("{DIM}{time}  {agent}{DIM:#}  {}", result.line());
        Ok(Some(line))
    }
}
