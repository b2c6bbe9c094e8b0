//! Prints the demo's header, each step of a round trip, and the prompt.

use std::io::{IsTerminal, stdout};
use std::net::SocketAddr;
use std::sync::Arc;

use anstyle::Style;

use super::args::DemoArgs;
use crate::cli::style::{BOLD, CYAN, DIM, GREEN, RED, YELLOW};
use crate::cli::{CliResult, output};
use crate::config::{BrokerConfig, BrokerKind};
use crate::model::command::Failure;
use crate::model::destination::{Destination, Destinations};
use crate::telemetry::logging::OneLine;

const PROMPT: &str = "› ";

/// One step of a round trip, in the order in which they happen.
pub enum TripStep {
    Said(String),
    /// With the event's type.
    Delivered(Arc<str>),
    EventStored,
    Acknowledged,
    CommandQueued,
    Replied(String),
    /// An action other than a send, by its name.
    Acted(&'static str),
    ResultStored(Option<Failure>),
}

pub struct DemoDisplay<'a> {
    destinations: &'a Destinations,
    is_prompting: bool,
    has_printed_hint: bool,
}

impl<'a> DemoDisplay<'a> {
    pub fn new(destinations: &'a Destinations) -> Self {
        Self { destinations, is_prompting: false, has_printed_hint: false }
    }

    pub fn print(&mut self, step: TripStep) -> CliResult {
        let named = |destination: &Destination| format!("{CYAN}{destination}{CYAN:#}");
        let quoted = |text: &str, colour: Style| {
            let style = colour.bold();
            format!("{style}“{}”{style:#}", OneLine(text))
        };
        let (from, to, what) = match &step {
            TripStep::Said(text) => ("person", "Relay", quoted(text, YELLOW)),
            TripStep::Delivered(kind) => ("Relay", "bridge", format!("{kind}, over the WebSocket")),
            TripStep::EventStored => {
                let events = named(&self.destinations.events);
                ("bridge", "broker", format!("event stored in {events}"))
            }
            TripStep::Acknowledged => {
                let what = "acknowledged, now that the broker has it";
                ("bridge", "Relay", what.to_owned())
            }
            TripStep::CommandQueued => {
                let commands = named(&self.destinations.commands);
                ("bot", "broker", format!("reply queued in {commands}"))
            }
            TripStep::Replied(text) => ("bridge", "Relay", quoted(text, GREEN)),
            TripStep::Acted(action) => ("bridge", "Relay", (*action).to_owned()),
            TripStep::ResultStored(None) => {
                let results = named(&self.destinations.results);
                ("bridge", "broker", format!("result stored in {results}"))
            }
            TripStep::ResultStored(Some(Failure { code, message })) => {
                let (code, message) = (OneLine(code), OneLine(message));
                let what = format!("{RED}a command failed{RED:#} ({code}): {message}");
                ("bridge", "broker", what)
            }
        };
        let gap = if matches!(step, TripStep::Said(_)) {
            // What was typed stays on the screen.
            self.is_prompting = false;
            "\n"
        } else {
            self.erase_prompt()?;
            ""
        };
        output::line(format_args!("{gap}  {DIM}{from:<6} → {to:<6}{DIM:#}  {what}"))
    }

    pub fn prompt(&mut self) -> CliResult {
        if self.is_prompting || !stdout().is_terminal() {
            return Ok(());
        }
        self.print_hint("Now you are the person: type a message. Ctrl-D ends the demo.")?;
        self.is_prompting = true;
        output::bytes(format!("\n{PROMPT}").as_bytes())
    }

    pub fn repeat_prompt(&self) -> CliResult {
        match self.is_prompting {
            true => output::bytes(PROMPT.as_bytes()),
            false => Ok(()),
        }
    }

    /// Erases the prompt and the blank line before it.
    pub fn erase_prompt(&mut self) -> CliResult {
        match std::mem::take(&mut self.is_prompting) {
            true => output::bytes(b"\r\x1b[2K\x1b[A\x1b[2K"),
            false => Ok(()),
        }
    }

    /// Only the first hint of a demo is printed.
    pub fn print_hint(&mut self, hint: &str) -> CliResult {
        match std::mem::replace(&mut self.has_printed_hint, true) {
            true => Ok(()),
            false => output::line(format_args!("\n{hint}")),
        }
    }
}

pub fn print_header(args: &DemoArgs, broker: &BrokerConfig, status_page: SocketAddr) -> CliResult {
    let place = match (broker.kind, &args.broker) {
        (BrokerKind::Sqlite, None) => "embedded, in a temporary folder".to_owned(),
        (BrokerKind::Sqlite, Some(_)) => format!("embedded, in {}", broker.path),
        (kind, _) => format!("{} at {}", kind.name(), broker.servers.join(",")),
    };
    let bot = match args.no_bot {
        false => "built in; it echoes".to_owned(),
        true => {
            let (events, commands) = (&broker.destinations.events, &broker.destinations.commands);
            format!("yours: read {events}, write {commands}")
        }
    };
    output::line(format_args!(
        "{BOLD}relay-bridge demo{BOLD:#}   person ⇄ Relay ⇄ {BOLD}bridge{BOLD:#} ⇄ broker ⇄ bot\n\n  \
         {DIM}Relay{DIM:#}        simulated, on this machine\n  \
         {DIM}Broker{DIM:#}       {place}\n  \
         {DIM}Bot{DIM:#}          {bot}\n  \
         {DIM}Status page{DIM:#}  {CYAN}http://{status_page}/{CYAN:#}"
    ))?;
    if args.no_bot {
        // A server's URL may hold a password.
        let url = match broker.kind {
            BrokerKind::Sqlite => format!("'sqlite:{}'", broker.path.replace('\'', r"'\''")),
            _ => "<the same URL>".to_owned(),
        };
        let from_start = match broker.kind {
            BrokerKind::RabbitMq => "",
            _ => " --from-start",
        };
        output::line(format_args!(
            "\nTo answer from another terminal:\n\n  \
             export RELAY_BRIDGE_BROKER__URL={url}\n  \
             export RELAY_BRIDGE_BROKER__PREFIX={}\n  \
             relay-bridge tail --json{from_start} | ./my-bot | relay-bridge send",
            broker.prefix
        ))?;
    }
    Ok(())
}

pub fn print_next_steps() -> CliResult {
    output::line(format_args!(
        "\n{BOLD}To do the same with your own agent and broker:{BOLD:#}\n\n  \
         export RELAY_AGENT_TOKEN=...\n  \
         relay-bridge run --broker kafka://localhost:9092\n\n\
         The broker can also be nats://HOST, amqp://HOST or sqlite:FILE. Your bot reads\n\
         {CYAN}relay.events{CYAN:#} and writes {CYAN}relay.outbound{CYAN:#}; examples/ has one in four languages."
    ))
}
