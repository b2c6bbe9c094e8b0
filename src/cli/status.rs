//! `status`: asks a running bridge how it is.

use std::cmp::Reverse;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anstyle::Style;
use http_body_util::{BodyExt, Limited};
use url::Url;

use super::format::age;
use super::style::{BOLD, GREEN, RED, YELLOW};
use super::{CliError, CliResult, ConfigFlags, output};
use crate::admin::report::StatusReport;
use crate::telemetry::health::Condition;
use crate::telemetry::logging::OneLine;
use crate::util::problem::{Problem, describe};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RESPONSE_BYTES: usize = 32 << 20;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  relay-bridge status
  relay-bridge status --url http://bridge.internal:9464 --json

Exit status: 0 if the bridge is ready, 1 if it is not or does not answer.")]
pub struct StatusArgs {
    /// The bridge's admin address [default: that of admin.listen]
    #[arg(long)]
    url: Option<String>,
    /// Print the bridge's answer as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: ConfigFlags,
}

pub async fn run(args: StatusArgs) -> CliResult {
    let address = match args.url {
        Some(url) => url,
        None => connectable(args.flags.load()?.admin()?.listen).to_string(),
    };
    let url = status_url(address.trim());
    let url =
        url.ok_or_else(|| CliError::Usage("--url must look like http://127.0.0.1:9464".into()))?;
    let origin = url.origin().ascii_serialization();
    let answer = fetch(url).await.map_err(|cause| {
        let fix = "Check that the bridge is running, and pass its admin.listen address as --url";
        Problem::new(format!("no status from {origin}: {cause}"), fix)
    })?;
    let report: StatusReport = serde_json::from_slice(&answer).map_err(|_| {
        let fix = "Check that this is the admin port of a bridge of this version";
        Problem::new(format!("{origin} did not answer with a bridge's status"), fix)
    })?;
    let printed = match args.json {
        true => output::json(&report),
        false => print_overview(&report)
            .and_then(|()| print_totals(&report))
            .and_then(|()| print_agents(&report)),
    };
    match report.ready {
        true => printed,
        false => Err(CliError::Reported),
    }
}

/// Replaces `0.0.0.0` or `::`, to which a client cannot connect, with loopback.
fn connectable(listen: SocketAddr) -> SocketAddr {
    match listen {
        _ if !listen.ip().is_unspecified() => listen,
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, listen.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, listen.port()).into(),
    }
}

fn status_url(address: &str) -> Option<Url> {
    let scheme = if address.contains("://") { "" } else { "http://" };
    let mut url = Url::parse(&format!("{scheme}{address}")).ok()?;
    let base = url.path().trim_end_matches('/').trim_end_matches("/status");
    url.set_path(&format!("{base}/status"));
    matches!(url.scheme(), "http" | "https").then_some(url)
}

async fn fetch(url: Url) -> Result<bytes::Bytes, String> {
    // An egress proxy is for Relay, and cannot reach the admin port.
    let client = reqwest::Client::builder().no_proxy().timeout(REQUEST_TIMEOUT);
    // Plain HTTP must work on a machine that has no CA certificates.
    let client = if url.scheme() == "http" { client.tls_certs_only([]) } else { client };
    let response = client.build().map_err(describe)?.get(url).send().await;
    let response = response.and_then(reqwest::Response::error_for_status);
    let response = http::Response::from(response.map_err(|error| describe(error.without_url()))?);
    let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES).collect().await;
    Ok(body.map_err(|error| error.to_string())?.to_bytes())
}

fn print_overview(report: &StatusReport) -> CliResult {
    let status = &report.status;
    let (style, readiness) = match report.ready {
        true => (GREEN.bold(), "Ready"),
        false => (RED.bold(), "Not ready"),
    };
    let up = report.now.as_second() - status.started_at.as_second();
    let about = format!(
        "{} ({}), version {}, up {}",
        status.instance,
        format!("{:?}", status.role).to_lowercase(),
        report.version,
        humantime::format_duration(Duration::from_secs(up.try_into().unwrap_or_default())),
    );
    output::line(format_args!("{style}{readiness}{style:#}: {}\n", OneLine(&about)))?;

    let (kind, prefix, state) = (&status.broker_kind, &status.prefix, status.broker.name());
    print_row("Leader", status.leader.as_deref().unwrap_or("not known"))?;
    print_row("Relay", &status.relay_url)?;
    print_row("Broker", &format!("{kind}, prefix {prefix}, {state}"))?;
    let mut problems = status.broker.problem().into_iter().chain(&status.warnings);
    problems.try_for_each(print_problem)
}

fn print_totals(report: &StatusReport) -> CliResult {
    let totals = &report.totals;
    let events = format!(
        "{} published, {} duplicates skipped, {} excluded, {} gaps",
        totals.events_published, totals.events_duplicate, totals.events_excluded, totals.gaps,
    );
    print_row("Events", &events)?;
    let history = format!(
        "{} messages backfilled, {} requests",
        totals.messages_backfilled, totals.history_requests,
    );
    print_row("History", &history)?;
    let commands = format!(
        "{} sent, {} failed, {} cancelled",
        totals.commands_sent, totals.commands_failed, totals.commands_cancelled,
    );
    print_row("Commands", &commands)?;
    let waiting = waiting(report.commands_waiting, report.oldest_command_seconds);
    match report.commands_parked {
        0 => print_row("Waiting", &waiting)?,
        parked => print_row("Waiting", &format!("{waiting}, {parked} parked"))?,
    }
    if totals.commands_removed > 0 || totals.inbox_events_removed > 0 {
        let lost = format!(
            "{} commands and {} inbox events, removed by the broker while they waited",
            totals.commands_removed, totals.inbox_events_removed,
        );
        print_row("Lost", &lost)?;
    }
    let count = report.status.dead_letters.map(|count| count.to_string());
    print_row("Dead letters", count.as_deref().unwrap_or("not counted yet"))
}

fn waiting(count: i64, oldest_seconds: f64) -> String {
    match count {
        0 => "0".to_owned(),
        _ => format!("{count} (the oldest for {})", age(oldest_seconds)),
    }
}

/// Agents in trouble come first, and then those with the most commands waiting.
fn print_agents(report: &StatusReport) -> CliResult {
    let rank_and_style = |condition: &Condition| match condition {
        Condition::Blocked(_) => (0, RED),
        Condition::Retrying(_) => (1, YELLOW),
        Condition::Starting => (2, Style::new()),
        Condition::Working => (3, GREEN),
    };
    let mut agents: Vec<_> = report.status.agents.iter().collect();
    let backlog_of = |name: &str| {
        let summary = report.by_agent.get(name);
        summary.map_or((0, 0.0), |it| (it.commands_waiting, it.oldest_command_seconds))
    };
    agents.sort_by_key(|it| (rank_and_style(it.condition()).0, Reverse(backlog_of(&it.name).0)));
    let width = agents.iter().map(|agent| agent.name.len()).max();
    let width = width.unwrap_or_default().clamp(12, 64);
    let headings = format!("{:width$}  State     Transport  API      Waiting", "Agent");
    output::line(format_args!("\n{BOLD}{headings}{BOLD:#}"))?;
    agents.into_iter().try_for_each(|agent| {
        let (condition, style) = (agent.condition(), rank_and_style(agent.condition()).1);
        let (count, oldest_seconds) = backlog_of(&agent.name);
        output::line(format_args!(
            "{:width$}  {style}{:8}{style:#}  {:9}  {:7}  {}",
            OneLine(&agent.name).to_string(),
            condition.name(),
            agent.transport.map_or("-", |transport| transport.name()),
            agent.api.map_or("-", |api| api.name()),
            waiting(count, oldest_seconds),
        ))?;
        condition.problem().map_or(Ok(()), print_problem)
    })
}

fn print_row(label: &str, text: &str) -> CliResult {
    output::line(format_args!("{label:12}  {}", OneLine(text)))
}

fn print_problem(Problem { cause, fix }: &Problem) -> CliResult {
    print_row("  cause", cause)?;
    print_row("  fix", fix)
}
