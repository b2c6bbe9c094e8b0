//! The commands `sim`, `sim say` and `sim transcript`.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use http::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::signal::unix::{SignalKind, signal};
use url::Url;

use super::control::{SayRequest, TranscriptQuery};
use super::webhook_sender::http_client;
use super::{Generation, Options, Sim, Spelling, WEBHOOK_SECRET};

pub const EXAMPLES: &str = "\
Examples:
  relay-bridge sim
  relay-bridge sim say person Hello
  relay-bridge sim transcript --json";

/// Run a simulated Relay, speak in it as a person, or read what an agent answered
#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<SimCommand>,
    #[command(flatten)]
    serve: ServeArgs,
}

#[derive(Debug, clap::Subcommand)]
enum SimCommand {
    /// Write to the agent as a person
    Say(SayArgs),
    /// Print what the agent has sent
    Transcript(TranscriptArgs),
}

#[derive(Debug, clap::Args)]
struct ServeArgs {
    /// The version of Relay's API
    #[arg(long, visible_alias = "api", value_enum, ignore_case = true, default_value_t)]
    generation: Generation,
    /// What the `after` API version calls a conversation
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    spelling: Spelling,
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8787")]
    listen: SocketAddr,
    /// A made-up Agent Token to accept; repeat it for more agents [default: rly_live_sim_1, ...]
    #[arg(long = "token", value_name = "TOKEN")]
    tokens: Vec<String>,
    /// How many agents there are
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    agents: u16,
    /// Deliver by webhook; `{agent}` becomes the agent's handle. Repeat it to take turns, as a load balancer does
    #[arg(long = "webhook-url", value_name = "URL")]
    webhook_urls: Vec<String>,
    /// The secret that signs webhooks [default: a fixed one]
    #[arg(long, value_name = "WHSEC", requires = "webhook_urls")]
    webhook_secret: Option<String>,
    /// Never answer 429
    #[arg(long)]
    no_rate_limits: bool,
    /// Do not send an agent's own messages back to it as `message.sent`
    #[arg(long)]
    no_echo: bool,
    /// Multiplies the gaps between webhook retries
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0)]
    time_scale: f64,
}

/// Which simulator, and which of its agents.
#[derive(Debug, clap::Args)]
struct ClientArgs {
    /// The running simulator
    #[arg(long, env = "RELAY_SIM_URL", default_value = "http://127.0.0.1:8787")]
    url: Url,
    /// The agent's handle or id [default: agent-1]
    #[arg(long)]
    agent: Option<String>,
    /// Print one JSON object per line
    #[arg(long)]
    json: bool,
}

#[derive(Debug, clap::Args)]
struct SayArgs {
    #[command(flatten)]
    say: SayRequest,
    #[command(flatten)]
    target: ClientArgs,
}

#[derive(Debug, clap::Args)]
struct TranscriptArgs {
    /// Only the conversation with this name or id
    conversation: Option<String>,
    /// Wait until there are this many messages in all, and fail if they do not come
    #[arg(long, value_name = "N")]
    wait: Option<usize>,
    /// How long to wait: seconds, or a duration such as 2m
    #[arg(long, default_value = "30s", value_parser = parse_timeout)]
    timeout: Duration,
    #[command(flatten)]
    target: ClientArgs,
}

fn parse_timeout(text: &str) -> Result<Duration, humantime::DurationError> {
    text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text))
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    match args.command {
        None => serve(args.serve).await,
        Some(SimCommand::Say(args)) => say(args).await,
        Some(SimCommand::Transcript(args)) => transcript(args).await,
    }
}

async fn serve(args: ServeArgs) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (listen, tokens) = (args.listen, args.tokens.iter());
    let sim = Sim::start(Options {
        spelling: args.spelling,
        listen,
        tokens: tokens.map(|token| token.trim().into()).collect(),
        agents: args.agents.into(),
        rate_limits: !args.no_rate_limits,
        echo_sends: !args.no_echo,
        time_scale: args.time_scale,
        frugal: true,
        ..Options::new(args.generation)
    })
    .with_context(|| format!("cannot listen on {listen}; choose another address with --listen"))?;

    let mut exports = vec![
        ("RELAY_SIM_URL", sim.url().to_owned()),
        ("RELAY_API_URL", sim.url().to_owned()),
        ("RELAY_AGENT_TOKEN", sim.agent().token()),
    ];
    if !args.webhook_urls.is_empty() {
        let secret = args.webhook_secret.as_deref();
        let secret = secret.unwrap_or(WEBHOOK_SECRET).trim();
        for agent in sim.agents() {
            let fill_in = |url: &String| url.replace("{agent}", agent.handle());
            let urls: Vec<_> = args.webhook_urls.iter().map(fill_in).collect();
            agent.add_balanced_webhook(&urls, secret)?;
        }
        exports.push(("RELAY_WEBHOOK_SECRET", secret.into()));
    }
    let exports =
        exports.iter().map(|(name, value)| format!("export {name}={}", shell_word(value)));
    let others = sim.agents().into_iter().skip(1);
    let others = others.map(|it| format!("# {}: {}", it.handle(), it.token().escape_debug()));
    print(exports.chain(others))?;
    let address = sim.address();
    eprintln!("Simulating Relay on {address}. Try: relay-bridge sim say person Hello");

    tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

fn shell_word(text: &str) -> String {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "_-+=/:.".contains(it);
    if text.chars().all(is_plain) {
        return text.into();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

async fn say(SayArgs { mut say, target }: SayArgs) -> anyhow::Result<()> {
    #[derive(Deserialize)]
    struct SayResponse {
        events: Vec<Value>,
    }
    say.agent = target.agent.clone();
    let url = target.url.join("/sim/say")?;
    let request = http_client().build()?.post(url).json(&say);
    let SayResponse { events } = target.send(request, Duration::ZERO).await?;
    print(events.iter().map(|event| match event["event_id"].as_str() {
        Some(id) if !target.json => id.into(),
        _ => event.to_string(),
    }))
}

async fn transcript(args: TranscriptArgs) -> anyhow::Result<()> {
    #[derive(Deserialize)]
    struct RawTranscript {
        messages: Vec<Box<RawValue>>,
    }
    let (target, wait, timeout) = (args.target, args.wait, args.timeout);
    let query = TranscriptQuery {
        agent: target.agent.clone(),
        conversation: args.conversation,
        wait,
        timeout: Some(timeout.as_secs_f64()),
    };
    let url = target.url.join("/sim/transcript")?;
    let request = http_client().build()?.get(url).query(&query);
    let RawTranscript { messages } = target.send(request, timeout).await?;
    // A line break between JSON tokens is only spacing, and within a string it is escaped.
    print(messages.iter().map(|message| {
        if target.json { message.get().replace(['\r', '\n'], " ") } else { readable(message) }
    }))?;
    let (got, wanted) = (messages.len(), wait.unwrap_or(0));
    let limit = humantime::format_duration(timeout);
    ensure!(got >= wanted, "got {got} of {wanted} messages within {limit}");
    Ok(())
}

/// One line, with no control character that could drive a terminal.
fn readable(message: &RawValue) -> String {
    let message: Value = serde_json::from_str(message.get()).unwrap_or_default();
    let text = message["text"].as_str().filter(|text| !text.is_empty());
    let text = text.map_or_else(|| message["parts"].to_string(), Into::into);
    let conversation = message["conversation"].as_str().unwrap_or_default();
    let escape = |character: char| match character.is_control() {
        true => character.escape_debug().to_string(),
        false => character.into(),
    };
    let line = format!("{conversation}: {text}");
    line.chars().map(escape).collect()
}

impl ClientArgs {
    async fn send<T: DeserializeOwned>(
        &self,
        request: reqwest::RequestBuilder,
        held: Duration,
    ) -> anyhow::Result<T> {
        let timeout = held.saturating_add(Duration::from_secs(60));
        let response = request.timeout(timeout).send().await;
        let origin = self.url.origin().ascii_serialization();
        let response = response.map_err(reqwest::Error::without_url).with_context(|| {
            format!(
                "no simulator answers at {origin}; start one with `relay-bridge sim`, or give --url"
            )
        })?;
        let status = response.status();
        if !matches!(status, StatusCode::OK | StatusCode::REQUEST_TIMEOUT) {
            let reason = response.text().await?;
            bail!("the simulator answered {status}: {}", reason.trim());
        }
        Ok(response.json().await?)
    }
}

/// A reader that has seen enough, such as `head`, is no failure.
fn print(lines: impl Iterator<Item = String>) -> anyhow::Result<()> {
    let text: String = lines.map(|line| line + "\n").collect();
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
