//! The demo's words.

use std::io::{IsTerminal, stdout};
use std::net::SocketAddr;
use std::sync::Arc;

use anstyle::{AnsiColor, Style};

use super::{Args, PREFIX};
use crate::admin::logging::OneLine;
use crate::cli::wording::{BOLD, CYAN, DIM, GREEN, RED};
use crate::cli::{Outcome, output};
use crate::command::Failure;
use crate::config::{BrokerConfig, BrokerKind, Names};

const PROMPT: &str = "› ";
const YELLOW: Style = AnsiColor::Yellow.on_default();

pub enum Step {
    Said(String),
    Delivered(Arc<str>),
    Stored,
    Acknowledged,
    Commanded,
    Replied(String),
    Acted(&'static str),
    Concluded(Option<Failure>),
}

pub struct Narrator<'a> {
    names: &'a Names,
    is_prompting: bool,
    has_invited: bool,
}

impl<'a> Narrator<'a> {
    pub fn new(names: &'a Names) -> Self {
        Self {
            names,
            is_prompting: false,
            has_invited: false,
        }
    }

    pub fn tell(&mut self, step: Step) -> Outcome {
        let named = |name: &str| format!("{CYAN}{name}{CYAN:#}");
        let quoted = |text: &str, colour: Style| {
            let style = colour.bold();
            format!("{style}“{}”{style:#}", OneLine(text))
        };
        let (from, to, what) = match &step {
            Step::Said(text) => ("person", "Relay", quoted(text, YELLOW)),
            Step::Delivered(kind) => ("Relay", "bridge", format!("{kind}, over the WebSocket")),
            Step::Stored => {
                let events = named(&self.names.events);
                ("bridge", "broker", format!("event stored in {events}"))
            }
            Step::Acknowledged => {
                let what = "acknowledged, now that the broker has it";
                ("bridge", "Relay", what.to_owned())
            }
            Step::Commanded => {
                let outbound = named(&self.names.outbound);
                ("bot", "broker", format!("reply queued in {outbound}"))
            }
            Step::Replied(text) => ("bridge", "Relay", quoted(text, GREEN)),
            Step::Acted(action) => ("bridge", "Relay", (*action).to_owned()),
            Step::Concluded(None) => {
                let results = named(&self.names.results);
                ("bridge", "broker", format!("result stored in {results}"))
            }
            Step::Concluded(Some(Failure { code, message })) => {
                let (code, message) = (OneLine(code), OneLine(message));
                let what = format!("{RED}a command failed{RED:#} ({code}): {message}");
                ("bridge", "broker", what)
            }
        };
        let gap = if matches!(step, Step::Said(_)) {
            // What was typed stays on the screen.
            self.is_prompting = false;
            "\n"
        } else {
            self.erase_prompt()?;
            ""
        };
        output::line(format_args!(
            "{gap}  {DIM}{from:<6} → {to:<6}{DIM:#}  {what}"
        ))
    }

    pub fn prompt(&mut self) -> Outcome {
        if self.is_prompting || !stdout().is_terminal() {
            return Ok(());
        }
        self.invite("Now you are the person: type a message. Ctrl-D ends the demo.")?;
        self.is_prompting = true;
        output::bytes(format!("\n{PROMPT}").as_bytes())
    }

    pub fn repeat_prompt(&self) -> Outcome {
        match self.is_prompting {
            true => output::bytes(PROMPT.as_bytes()),
            false => Ok(()),
        }
    }

    /// Goes back over the prompt and the line before it.
    pub fn erase_prompt(&mut self) -> Outcome {
        match std::mem::take(&mut self.is_prompting) {
            true => output::bytes(b"\r\x1b[2K\x1b[A\x1b[2K"),
            false => Ok(()),
        }
    }

    pub fn await_bot(&mut self) -> Outcome {
        self.invite("Waiting for your bot's answers. Ctrl-C ends the demo.")
    }

    fn invite(&mut self, words: &str) -> Outcome {
        match std::mem::replace(&mut self.has_invited, true) {
            true => Ok(()),
            false => output::line(format_args!("\n{words}")),
        }
    }
}

pub fn introduce(args: &Args, broker: &BrokerConfig, status_page: SocketAddr) -> Outcome {
    let place = match (broker.kind, &args.broker) {
        (BrokerKind::Sqlite, None) => "embedded, in a temporary folder".to_owned(),
        (BrokerKind::Sqlite, Some(_)) => format!("embedded, in {}", broker.path),
        (kind, _) => format!("{} at {}", kind.name(), broker.servers.join(",")),
    };
    let bot = match args.no_bot {
        false => "built in; it echoes".to_owned(),
        true => {
            let (events, outbound) = (&broker.names.events, &broker.names.outbound);
            format!("yours: read {events}, write {outbound}")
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
             export RELAY_BRIDGE_BROKER__PREFIX={PREFIX}\n  \
             relay-bridge tail --json{from_start} | ./my-bot | relay-bridge send"
        ))?;
    }
    Ok(())
}

pub fn conclude() -> Outcome {
    output::line(format_args!(
        "\n{BOLD}To do the same with your own agent and broker:{BOLD:#}\n\n  \
         export RELAY_AGENT_TOKEN=...\n  \
         relay-bridge run --broker kafka://localhost:9092\n\n\
         The broker can also be nats://HOST, amqp://HOST or sqlite:FILE. Your bot reads\n\
         {CYAN}relay.events{CYAN:#} and writes {CYAN}relay.outbound{CYAN:#}; examples/ has one in four languages."
    ))
}
