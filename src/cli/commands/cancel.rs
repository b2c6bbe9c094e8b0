//! `commands cancel`.

use serde_json::json;

use super::args::{CancelArgs, Filter};
use super::client::{LeaderClient, cancel_command, list_command};
use crate::cli::format::{counted, some_of};
use crate::cli::{CliError, CliResult, output};
use crate::model::command::{Cancelled, Failure, Groups, Listing};
use crate::telemetry::logging::OneLine;

const STAYS_QUEUED: &str =
    "The cancel stays queued, and will apply to the commands that were published before it.";

pub async fn run(args: &CancelArgs) -> CliResult {
    let common = &args.common;
    let mut filter = common.filter.clone();
    if filter.batch.is_none() && filter.conversation_id.is_none() {
        return Err(CliError::Usage("give `--batch`, `--conversation` or both".to_owned()));
    }
    let config = common.flags.load()?.broker()?;
    let list = list_command(&filter, None, common.timeout)?;
    let Cancelled { cancelled, started } =
        LeaderClient::run(&config, common.timeout, async |leader| {
            // A bridge with several agents refuses a cancel that names none, so a list finds the agent.
            if args.dry_run || filter.agent.is_none() {
                let ticket = leader.publish(list).await?;
                let Some(listing) = leader.answer::<Listing>(&ticket).await? else {
                    return match args.dry_run {
                        true => Err(CliError::Running(leader.no_answer())),
                        false => leave_queued(leader, &filter).await,
                    };
                };
                filter.agent = only_agent(&listing.agents)?.or(filter.agent.take());
                if filter.agent.is_none() {
                    return Ok(Cancelled::default());
                }
                if args.dry_run {
                    let unsupported =
                        || CliError::Running(Failure::cancel_without_backlog().message);
                    let (cancelled, started) =
                        (listing.cancellable, listing.waiting.saturating_sub(listing.cancellable));
                    return listing
                        .can_cancel
                        .then_some(Cancelled { cancelled, started })
                        .ok_or_else(unsupported);
                }
            }
            cancel(leader, &filter).await
        })
        .await?;

    let (field, verb) = match args.dry_run {
        true => ("cancellable", "Would cancel"),
        false => ("cancelled", "Cancelled"),
    };
    if common.json {
        return output::json(&json!({"agent": filter.agent, field: cancelled, "started": started}));
    }
    let whose = filter.agent.map(|agent| format!(" of agent {}", OneLine(&agent)));
    let commands = counted(cancelled as usize, "command");
    output::line(format_args!("{verb} {commands}{}", whose.unwrap_or_default()))?;
    match (cancelled, started) {
        (0, 0) => output::line(format_args!(
            "Nothing matches. `relay-bridge commands list` shows what waits."
        )),
        (_, 0) => Ok(()),
        _ => output::line(format_args!("{started} more had started, and will go on")),
    }
}

/// The agent that has matching commands, if any has.
fn only_agent(agents: &Groups) -> Result<Option<String>, CliError> {
    if agents.total > 1 {
        let names = agents.largest.iter().map(|group| OneLine(&group.agent).to_string());
        let (total, names) = (agents.total, some_of(names));
        let why = format!("{total} agents have such commands ({names}): choose one with `--agent`");
        return Err(CliError::Usage(why));
    }
    Ok(agents.largest.first().map(|group| group.agent.clone()))
}

async fn cancel(leader: &mut LeaderClient<'_>, filter: &Filter) -> Result<Cancelled, CliError> {
    let ticket = leader.publish(cancel_command(filter)?).await?;
    match leader.answer(&ticket).await? {
        Some(cancelled) => Ok(cancelled),
        None => Err(CliError::Running(format!("{} {STAYS_QUEUED}", leader.no_answer()))),
    }
}

/// Leaves a cancel that names no agent for the next leader, and fails.
async fn leave_queued(
    leader: &mut LeaderClient<'_>,
    filter: &Filter,
) -> Result<Cancelled, CliError> {
    leader.publish(cancel_command(filter)?).await?;
    Err(CliError::Running(format!(
        "{} {STAYS_QUEUED} If the bridge serves several agents, it will fail instead: run this \
         again with `--agent`.",
        leader.no_answer(),
    )))
}
