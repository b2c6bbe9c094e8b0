//! `status`: asks a running bridge how it is.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use http_body_util::{BodyExt, Limited};
use url::Url;

use super::{ConfigFlags, Failure, Outcome, output};
use crate::admin::health::Condition;
use crate::admin::logging::OneLine;
use crate::admin::report::Report;
use crate::problem::{Problem, describe};

const PATIENCE: Duration = Duration::from_secs(5);
const MAX_ANSWER: usize = 32 << 20;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  relay-bridge status
  relay-bridge status --url http://bridge.internal:9464 --json

Exit status: 0 if the bridge is ready, 1 if it is not or does not answer.")]
pub struct Args {
    /// The bridge's admin address [default: that of admin.listen]
    #[arg(long)]
    url: Option<String>,
    /// Print the bridge's answer as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: ConfigFlags,
}

pub async fn run(args: Args) -> Outcome {
    let address = match args.url {
        Some(url) => url,
        None => reachable(args.flags.load()?.admin()?.listen).to_string(),
    };
    let url = status_url(address.trim());
    let url =
        url.ok_or_else(|| Failure::Usage("--url must look like http://127.0.0.1:9464".into()))?;
    let origin = url.origin().ascii_serialization();
    let answer = fetch(url).await.map_err(|cause| {
        let fix = "Check that the bridge is running, and pass its admin.listen address as --url";
        Problem::new(format!("no status from {origin}: {cause}"), fix)
    })?;
    let report: Report = serde_json::from_slice(&answer).map_err(|_| {
        let fix = "Check that this is the admin port of a bridge of this version";
        Problem::new(
            format!("{origin} did not answer with a bridge's status"),
            fix,
        )
    })?;
    let printed = if args.json {
        output::json(&report)
    } else {
        print(&report)
    };
    if report.ready {
        printed
    } else {
        Err(Failure::Reported)
    }
}

/// One cannot connect to "every address".
fn reachable(listen: SocketAddr) -> SocketAddr {
    match listen {
        _ if !listen.ip().is_unspecified() => listen,
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, listen.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, listen.port()).into(),
    }
}

fn status_url(address: &str) -> Option<Url> {
    let scheme = if address.contains("://") {
        ""
    } else {
        "http://"
    };
    let mut url = Url::parse(&format!("{scheme}{address}")).ok()?;
    let base = url.path().trim_end_matches('/').trim_end_matches("/status");
    url.set_path(&format!("{base}/status"));
    matches!(url.scheme(), "http" | "https").then_some(url)
}

async fn fetch(url: Url) -> Result<bytes::Bytes, String> {
    // An egress proxy is for Relay, and cannot reach the admin port.
    let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE);
    // Plain HTTP must work on a machine that has no CA certificates.
    let client = if url.scheme() == "http" {
        client.tls_certs_only([])
    } else {
        client
    };
    let response = client.build().map_err(describe)?.get(url).send().await;
    let response = response.and_then(reqwest::Response::error_for_status);
    let response = http::Response::from(response.map_err(|error| describe(error.without_url()))?);
    let body = Limited::new(response.into_body(), MAX_ANSWER)
        .collect()
        .await;
    Ok(body.map_err(|error| error.to_string())?.to_bytes())
}

fn print(report: &Report) -> Outcome {
    let Report { status, totals, .. } = report;
    let (colour, verdict) = match report.ready {
        true => (AnsiColor::Green, "Ready"),
        false => (AnsiColor::Red, "Not ready"),
    };
    let style = colour.on_default().bold();
    let up = report
        .now
        .as_second()
        .saturating_sub(status.started_at.as_second());
    let about = format!(
        "{} ({}), version {}, up {}",
        status.instance,
        format!("{:?}", status.role).to_lowercase(),
        report.version,
        humantime::format_duration(Duration::from_secs(up.try_into().unwrap_or_default())),
    );
    output::line(format_args!(
        "{style}{verdict}{style:#}: {}\n",
        OneLine(&about)
    ))?;

    row("Leader", status.leader.as_deref().unwrap_or("not known"))?;
    row("Relay", &status.relay_url)?;
    row(
        "Broker",
        &format!(
            "{}, prefix {}, {}",
            status.broker_kind,
            status.prefix,
            status.broker.name()
        ),
    )?;
    for problem in status.broker.problem().into_iter().chain(&status.warnings) {
        explain(problem)?;
    }
    row(
        "Events",
        &format!(
            "{} published, {} duplicates skipped, {} excluded, {} gaps",
            totals.events_published, totals.events_duplicate, totals.events_excluded, totals.gaps,
        ),
    )?;
    row(
        "History",
        &format!(
            "{} messages backfilled, {} requests",
            totals.messages_backfilled, totals.history_requests,
        ),
    )?;
    let oldest = match report.commands_waiting {
        0 => String::new(),
        _ => format!(" (the oldest for {:.0} s)", report.oldest_command_seconds),
    };
    row(
        "Commands",
        &format!(
            "{} sent, {} failed, {} waiting{oldest}",
            totals.commands_sent, totals.commands_failed, report.commands_waiting,
        ),
    )?;
    if totals.commands_removed > 0 || totals.inbox_events_removed > 0 {
        row(
            "Lost",
            &format!(
                "{} commands and {} inbox events, removed by the broker while they waited",
                totals.commands_removed, totals.inbox_events_removed,
            ),
        )?;
    }
    row(
        "Dead letters",
        &status
            .dead_letters
            .map_or("not counted yet".into(), |n| n.to_string()),
    )?;
    print_agents(report)
}

fn print_agents(report: &Report) -> Outcome {
    let look = |condition: &Condition| match condition {
        Condition::Blocked(_) => (0, AnsiColor::Red.on_default()),
        Condition::Retrying(_) => (1, AnsiColor::Yellow.on_default()),
        Condition::Starting => (2, Style::new()),
        Condition::Working => (3, AnsiColor::Green.on_default()),
    };
    let mut agents: Vec<_> = report.status.agents.iter().collect();
    agents.sort_by_key(|agent| look(agent.condition()).0);
    let width = agents
        .iter()
        .map(|agent| agent.name.len())
        .max()
        .unwrap_or_default()
        .clamp(12, 64);
    let bold = Style::new().bold();
    output::line(format_args!(
        "\n{bold}{:width$}  State     Transport  API{bold:#}",
        "Agent"
    ))?;
    agents.into_iter().try_for_each(|agent| {
        let (condition, style) = (agent.condition(), look(agent.condition()).1);
        output::line(format_args!(
            "{:width$}  {style}{:8}{style:#}  {:9}  {}",
            OneLine(&agent.name).to_string(),
            condition.name(),
            agent.transport.map_or("-", |transport| transport.name()),
            agent.api.map_or("-", |api| api.name()),
        ))?;
        condition.problem().map_or(Ok(()), explain)
    })
}

fn row(label: &str, text: &str) -> Outcome {
    output::line(format_args!("{label:12}  {}", OneLine(text)))
}

fn explain(Problem { cause, fix }: &Problem) -> Outcome {
    row("  cause", cause)?;
    row("  fix", fix)
}
