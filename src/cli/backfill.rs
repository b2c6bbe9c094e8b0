//! `backfill`: hands messages from Relay's history to the leader, through the inbox.

use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use jiff::Timestamp;
use serde::Serialize;
use tokio::sync::Semaphore;

use super::agents::{Agents, counted, some_of};
use super::{ConfigFlags, Failure, Outcome, connect, output, since};
use crate::admin::logging::OneLine;
use crate::admin::metrics::AgentMetrics;
use crate::broker::{BrokerError, Session};
use crate::config::AgentConfig;
use crate::inbound::{Route, history, inbox};
use crate::problem::Problem;
use crate::relay::{Agent, ErrorKind, RelayError};
use crate::state::State;

/// On some brokers a chat has one write in flight, so more chats are written than read at once.
const CHATS_AT_ONCE: usize = 128;
const READS_AT_ONCE: usize = 8;
/// Messages that have been read and wait to be written, beside those of the reads under way.
const MOST_HELD: usize = 32_768;
/// For each chat, on a broker that keeps their order.
const WRITES_AT_ONCE: usize = 32;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  relay-bridge backfill --since 2h --config bridge.toml
  relay-bridge backfill --since 2027-01-01 --config bridge.toml --agent support --json

Each message that an agent received becomes a `bridge.message.backfilled` event, which the running
bridge publishes. A second run stores none twice, except on RabbitMQ after a change of leader.")]
pub struct Args {
    /// An age (2h, 3d), a date or a time
    #[arg(long, value_name = "WHEN", value_parser = since::parse)]
    since: Timestamp,
    /// Only this one of [[agents]]
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Print one JSON object per agent
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: ConfigFlags,
}

#[derive(Default, Serialize)]
struct Summary {
    agent: String,
    chats: usize,
    messages: usize,
    /// Those of the messages that the broker would not take.
    dead_letters: u64,
    unreadable_chats: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Problem>,
}

#[derive(Debug, thiserror::Error)]
enum Stopped {
    #[error(transparent)]
    Relay(#[from] RelayError),
    #[error(transparent)]
    Broker(#[from] BrokerError),
}

struct Backfill<'a> {
    agents: &'a Agents,
    session: &'a Session,
    since: Timestamp,
    reads: Semaphore,
    held: Semaphore,
}

pub async fn run(args: Args) -> Outcome {
    let (agents, settings) = Agents::load(&args.flags, args.agent.as_deref())?;
    connect::with_session(&settings.broker()?, async |session| {
        let state = State::load(session).await;
        (state.map_err(|error| connect::failure(&error))?).admit(&agents.origin)?;
        let backfill = Backfill {
            agents: &agents,
            session,
            since: args.since,
            reads: Semaphore::new(READS_AT_ONCE),
            held: Semaphore::new(MOST_HELD),
        };
        let mut outcome = Ok(());
        for config in &agents.configs {
            let summary = backfill.summarize(config).await?;
            match args.json {
                true => output::json(&summary)?,
                false => output::line(OneLine(&summary.sentence()))?,
            }
            if summary.error.is_some() {
                outcome = Err(Failure::Reported);
            }
        }
        outcome
    })
    .await
}

impl Backfill<'_> {
    /// Trouble at Relay stops one agent; trouble at the broker stops them all.
    async fn summarize(&self, config: &AgentConfig) -> Result<Summary, Failure> {
        let mut summary = Summary {
            agent: config.name.clone(),
            ..Summary::default()
        };
        summary.error = match self.agent(config, &mut summary).await {
            Ok(()) => None,
            Err(Stopped::Relay(error)) if error.kind() == ErrorKind::Passing => {
                Some(Problem::new(error.to_string(), "Run it again."))
            }
            Err(Stopped::Relay(error)) => Some(error.problem()),
            Err(Stopped::Broker(error)) => return Err(connect::failure(&error)),
        };
        Ok(summary)
    }

    async fn agent(&self, config: &AgentConfig, summary: &mut Summary) -> Result<(), Stopped> {
        let progress = progress_bar(&config.name);
        let agent = self.agents.identify(config).await?;
        let survey = history::survey(&agent, self.since, &|_| true).await?;
        summary.unreadable_chats = survey.unreadable;
        progress.set_length(survey.chats.len() as u64);

        let route = Route {
            agent: config.name.clone(),
            metrics: AgentMetrics::default(),
            redrive: None,
        };
        let chats = stream::iter(&survey.chats).map(|chat| self.chat(&agent, &route, chat));
        let mut chats = chats.buffer_unordered(CHATS_AT_ONCE);
        while let Some(messages) = chats.try_next().await? {
            summary.chats += 1;
            summary.messages += messages;
            summary.dead_letters = route.metrics.events_dead_lettered.get();
            progress.set_message(counted(summary.messages, "message"));
            progress.inc(1);
        }
        Ok(())
    }

    async fn chat(&self, agent: &Agent, route: &Route, chat: &str) -> Result<usize, Stopped> {
        let reading = self.reads.acquire().await;
        let messages = agent
            .received(chat, self.since, usize::MAX, |_| true)
            .await?;
        let count = messages.len().min(MOST_HELD) as u32;
        let _held = self.held.acquire_many(count).await;
        drop(reading);

        let in_order = self.session.broker().pipelines_in_order();
        let writes = stream::iter(&messages).map(|message| {
            let event = history::backfilled(agent, chat, message);
            inbox::append(self.session, route, &self.agents.origin, event)
        });
        let mut writes = writes.buffered(if in_order { WRITES_AT_ONCE } else { 1 });
        while writes.try_next().await?.is_some() {}
        Ok(messages.len())
    }
}

/// Drawn on stderr, if that is a terminal.
fn progress_bar(agent: &str) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {bar:30} {pos}/{len} chats, {msg}");
    let bar = ProgressBar::no_length()
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_prefix(agent.to_owned())
        .with_message("looking for messages")
        .with_finish(ProgressFinish::AndClear);
    bar.tick();
    bar
}

impl Summary {
    fn sentence(&self) -> String {
        let (messages, chats) = (
            counted(self.messages, "message"),
            counted(self.chats, "chat"),
        );
        let mut text = format!("{}: queued {messages} from {chats}", self.agent);
        if self.dead_letters > 0 {
            text += &format!("; {} became dead letters", self.dead_letters);
        }
        if !self.unreadable_chats.is_empty() {
            text += &format!("; Relay will not show {}", some_of(&self.unreadable_chats));
        }
        if let Some(problem) = &self.error {
            text += &format!("; then failed: {problem}");
        }
        text
    }
}
