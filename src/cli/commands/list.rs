//! `commands list`.

use jiff::Timestamp;

use super::args::ListArgs;
use super::client::{LeaderClient, list_command};
use crate::cli::format::{age, json_line};
use crate::cli::result_view::listing_summary;
use crate::cli::style::{BOLD, DIM};
use crate::cli::{CliError, CliResult, output};
use crate::model::command::{Groups, Listing};
use crate::telemetry::logging::OneLine;

pub async fn run(ListArgs { limit, common }: &ListArgs) -> CliResult {
    let config = common.flags.load()?.broker()?;
    let command = list_command(&common.filter, *limit, common.timeout)?;
    let listing: Listing = LeaderClient::run(&config, common.timeout, async |leader| {
        let ticket = leader.publish(command).await?;
        leader.answer(&ticket).await?.ok_or_else(|| CliError::Running(leader.no_answer()))
    })
    .await?;
    if common.json {
        let line = json_line(&serde_json::to_vec(&listing)?).unwrap_or_default();
        return output::bytes((line + "\n").as_bytes());
    }
    output::line(listing_summary(&listing))?;
    print_table(None, &listing.agents)?;
    print_table(Some("Batch"), &listing.batches)?;
    print_table(Some("Conversation"), &listing.conversations)
}

/// The name comes last, because it may be of any length.
fn print_table(name_heading: Option<&str>, Groups { total, largest }: &Groups) -> CliResult {
    if *total == 0 {
        return Ok(());
    }
    let width = largest.iter().map(|group| group.agent.len()).max();
    let width = width.unwrap_or_default().clamp("Agent".len(), 64);
    let row = |waiting: &str, oldest: &str, agent: &str, name: Option<&str>| {
        let agent = OneLine(agent).to_string();
        match name {
            Some(name) => format!("{waiting:>7}  {oldest:>7}  {agent:width$}  {}", OneLine(name)),
            None => format!("{waiting:>7}  {oldest:>7}  {agent}"),
        }
    };
    let headings = row("Waiting", "Oldest", "Agent", name_heading);
    output::line(format_args!("\n{BOLD}{headings}{BOLD:#}"))?;
    for group in largest {
        let oldest = age(Timestamp::now().duration_since(group.oldest).as_secs_f64());
        let waiting = group.waiting.to_string();
        output::line(row(&waiting, &oldest, &group.agent, group.name.as_deref()))?;
    }
    match total.saturating_sub(largest.len() as u64) {
        0 => Ok(()),
        rest => output::line(format_args!("{DIM}{rest} more not shown{DIM:#}")),
    }
}
