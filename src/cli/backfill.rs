//! `backfill`: hands messages from Relay's history to the leader, through the inbox.

use std::collections::VecDeque;
use std::panic::resume_unwind;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use jiff::Timestamp;
use serde::Serialize;
use tokio_util::task::AbortOnDropHandle;

use super::agent_selection::Agents;
use super::format::{counted, some_of};
use super::{CliError, CliResult, ConfigFlags, connect, output, since};
use crate::bridge::inbound::{ReceivingAgent, backfill, inbox};
use crate::bridge::state::State;
use crate::broker::{BrokerError, OrderedPublisher, Session};
use crate::config::{AgentConfig, Purpose};
use crate::model::destination::Destinations;
use crate::model::message::Message;
use crate::relay::{Agent, Chat, ErrorKind, RelayError};
use crate::telemetry::logging::OneLine;
use crate::telemetry::metrics::AgentMetrics;
use crate::util::problem::Problem;

const READS_AT_ONCE: usize = 8;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  relay-bridge backfill --since 2h --config bridge.toml
  relay-bridge backfill --since 2027-01-01 --config bridge.toml --agent support --json

Each message that an agent received becomes a `bridge.message.backfilled` event, which the running
bridge publishes. A second run stores none twice, except on RabbitMQ after a change of leader.")]
pub struct BackfillArgs {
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
enum BackfillError {
    #[error(transparent)]
    Relay(#[from] RelayError),
    #[error(transparent)]
    Broker(#[from] BrokerError),
}

struct Backfill<'a> {
    agents: &'a Agents,
    session: &'a Session,
    since: Timestamp,
    destinations: &'a Destinations,
}

pub async fn run(args: BackfillArgs) -> CliResult {
    let (agents, settings) = Agents::load(&args.flags, args.agent.as_deref())?;
    let broker = settings.broker()?;
    connect::with_session(&broker, Purpose::OtherTool, async |session| {
        State::load(session).await?.admit(&agents.origin)?;
        let destinations = &broker.destinations;
        let backfill = Backfill { agents: &agents, session, since: args.since, destinations };
        let mut outcome = Ok(());
        for config in &agents.configs {
            let summary = backfill.summarize(config).await?;
            match args.json {
                true => output::json(&summary)?,
                false => output::line(OneLine(&summary.sentence()))?,
            }
            if summary.error.is_some() {
                outcome = Err(CliError::Reported);
            }
        }
        outcome
    })
    .await
}

impl Backfill<'_> {
    /// Trouble at Relay stops one agent; trouble at the broker stops them all.
    async fn summarize(&self, config: &AgentConfig) -> Result<Summary, CliError> {
        let mut summary = Summary { agent: config.name.clone(), ..Summary::default() };
        summary.error = match self.agent(config, &mut summary).await {
            Ok(()) => None,
            Err(BackfillError::Relay(error)) if error.kind() == ErrorKind::Transient => {
                Some(Problem::new(error.to_string(), "Run it again."))
            }
            Err(BackfillError::Relay(error)) => Some(error.problem()),
            Err(BackfillError::Broker(error)) => return Err(error.into()),
        };
        Ok(summary)
    }

    async fn agent(
        &self,
        config: &AgentConfig,
        summary: &mut Summary,
    ) -> Result<(), BackfillError> {
        let progress = progress_bar(&config.name);
        let agent = Arc::new(Agent::identify(&self.agents.relay, config).await?);
        let survey = backfill::survey(&agent, self.since).await?;
        summary.unreadable_chats = survey.unreadable;
        progress.set_length(survey.chats.len() as u64);

        let recipient = ReceivingAgent {
            agent: config.name.clone(),
            metrics: AgentMetrics::default(),
            redrive: None,
        };
        // As tasks, or a read would time out unpolled while a large chat is being published.
        let read = |chat: Chat| {
            let (agent, since) = (agent.clone(), self.since);
            let (name, origin) = (config.name.clone(), self.agents.origin.clone());
            AbortOnDropHandle::new(tokio::spawn(async move {
                let messages = backfill::received(&agent, &chat, since, usize::MAX).await?;
                let events = messages.iter().map(|message| Message {
                    // Only each chat's order matters, so chats need not wait for each other.
                    order_key: Some(chat.id.clone()),
                    ..inbox::from_relay(
                        &name,
                        &origin,
                        backfill::backfilled(&agent, &chat.id, message),
                    )
                });
                Ok(events.collect())
            }))
        };
        let mut chats = stream::iter(survey.chats).map(read).buffer_unordered(READS_AT_ONCE);
        let mut publisher = OrderedPublisher::new(self.session);
        let (mut unpublished, mut outcome) = (VecDeque::<Message>::new(), Ok(()));
        loop {
            while publisher.has_room()
                && let Some(message) = unpublished.pop_front()
            {
                let label = (message.body.clone(), unpublished.is_empty());
                publisher.push(&self.destinations.inbox, message, label);
            }
            tokio::select! {
                biased;
                Some(published) = publisher.next() => {
                    let (body, ends_chat) = published.label;
                    let (session, destinations) = (self.session, self.destinations);
                    inbox::dead_letter_if_refused(session, destinations, &recipient, body, published.outcome).await?;
                    summary.messages += 1;
                    summary.chats += usize::from(ends_chat);
                    summary.dead_letters = recipient.metrics.events_dead_lettered.get();
                    if ends_chat {
                        progress.set_message(counted(summary.messages, "message"));
                        progress.inc(1);
                    }
                }
                Some(read) = chats.next(), if unpublished.is_empty() && outcome.is_ok() => match read.unwrap_or_else(|error| resume_unwind(error.into_panic())) {
                    Ok(messages) => unpublished = messages,
                    // What has been read is still published.
                    Err(error) => outcome = Err(BackfillError::Relay(error)),
                },
                else => return outcome,
            }
        }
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
        let (messages, chats) = (counted(self.messages, "message"), counted(self.chats, "chat"));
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
