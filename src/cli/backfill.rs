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
use crate::relay::{Agent, Chat, ErrorKind, RelayError};
use crate::state::State;

const WRITES_AT_ONCE: usize = 256;
/// Of those, for one chat, on a broker that keeps their order. On the others it is one.
const WRITES_PER_CHAT: usize = 32;
const READS_AT_ONCE: usize = 8;
/// A chat that has been read waits for this room, or for all of it, before the next is read.
const ROOM_IN_MESSAGES: usize = 32_768;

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
    room: Semaphore,
}

pub async fn run(args: Args) -> Outcome {
    let (agents, settings) = Agents::load(&args.flags, args.agent.as_deref())?;
    connect::with_session(
        &settings.broker()?,
        connect::Purpose::Other,
        async |session| {
            let state = State::load(session).await;
            (state.map_err(|error| connect::failure(&error))?).admit(&agents.origin)?;
            let backfill = Backfill {
                agents: &agents,
                session,
                since: args.since,
                reads: Semaphore::new(READS_AT_ONCE),
                room: Semaphore::new(ROOM_IN_MESSAGES),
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
        },
    )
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
        let survey = history::survey(&agent, self.since).await?;
        summary.unreadable_chats = survey.unreadable;
        progress.set_length(survey.chats.len() as u64);

        let route = Route {
            agent: config.name.clone(),
            metrics: AgentMetrics::default(),
            redrive: None,
        };
        let chats = stream::iter(&survey.chats).map(|chat| self.chat(&agent, &route, chat));
        let mut chats = chats.buffer_unordered(WRITES_AT_ONCE / self.writes_per_chat());
        while let Some(messages) = chats.try_next().await? {
            summary.chats += 1;
            summary.messages += messages;
            summary.dead_letters = route.metrics.events_dead_lettered.get();
            progress.set_message(counted(summary.messages, "message"));
            progress.inc(1);
        }
        Ok(())
    }

    fn writes_per_chat(&self) -> usize {
        match self.session.broker().pipelines_in_order() {
            true => WRITES_PER_CHAT,
            false => 1,
        }
    }

    async fn chat(&self, agent: &Agent, route: &Route, chat: &Chat) -> Result<usize, Stopped> {
        let reading = self.reads.acquire().await;
        let messages = history::received(agent, chat, self.since, usize::MAX).await?;
        let count = messages.len().min(ROOM_IN_MESSAGES) as u32;
        let _room = self.room.acquire_many(count).await;
        drop(reading);

        let writes = stream::iter(&messages).map(|message| {
            let event = history::backfilled(agent, &chat.id, message);
            inbox::append(self.session, route, &self.agents.origin, event)
        });
        let mut writes = writes.buffered(self.writes_per_chat());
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
