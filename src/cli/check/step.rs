//! What `check` found, and how it is shown.

use std::collections::HashMap;

use anstyle::{AnsiColor, Style};
use serde::Serialize;

use crate::admin::logging::OneLine;
use crate::cli::agents::{counted, some_of};
use crate::cli::{Outcome, output};
use crate::problem::Problem;

/// A longer subject pushes only its own line aside.
const WIDEST_COLUMN: usize = 32;

#[derive(Serialize)]
pub struct Step {
    subject: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    agent: Option<String>,
    #[serde(flatten)]
    verdict: Verdict,
    /// What sets this agent apart from others with the same verdict.
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<String>,
}

#[derive(PartialEq, Eq, Hash, Serialize)]
#[serde(tag = "result", rename_all = "snake_case")]
enum Verdict {
    Ok { found: String },
    Failed { cause: String, fix: String },
    Skipped { cause: String },
}

impl Step {
    pub fn new(subject: &str, outcome: Result<String, Problem>) -> Self {
        let verdict = match outcome {
            Ok(found) => Verdict::Ok { found },
            Err(Problem { cause, fix }) => Verdict::Failed { cause, fix },
        };
        Self::with(subject, verdict)
    }

    pub fn skipped(subject: &str, cause: &str) -> Self {
        let cause = cause.to_owned();
        Self::with(subject, Verdict::Skipped { cause })
    }

    fn with(subject: &str, verdict: Verdict) -> Self {
        Self {
            subject: subject.to_owned(),
            agent: None,
            verdict,
            detail: None,
        }
    }

    pub fn of_agent(self, name: &str) -> Self {
        let agent = Some(name.to_owned());
        Self { agent, ..self }
    }

    pub fn detail(self, detail: String) -> Self {
        let detail = Some(detail).filter(|detail| !detail.is_empty());
        Self { detail, ..self }
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.verdict, Verdict::Failed { .. })
    }
}

/// Agents with the same verdict share a line.
pub fn print(steps: &[Step]) -> Outcome {
    let (mut lines, mut subjects) = (HashMap::<_, (_, Vec<_>)>::new(), HashMap::new());
    for (index, step) in steps.iter().enumerate() {
        let place = (*subjects.entry(&step.subject).or_insert(index), index);
        let line = lines.entry((&step.subject, &step.verdict));
        line.or_insert((place, Vec::new())).1.push(step);
    }
    let mut lines: Vec<_> = lines.into_values().collect();
    lines.sort_by_key(|(place, _)| *place);

    let widths = subjects.keys().map(|subject| subject.len());
    let width = widths.filter(|width| *width <= WIDEST_COLUMN).max();
    let mut agents = steps.iter().filter_map(|step| step.agent.as_ref());
    let several = (agents.next()).is_some_and(|first| agents.any(|other| other != first));
    for (_, alike) in &lines {
        print_line(alike, width.unwrap_or_default(), several)?;
    }
    let failures = lines.iter().filter_map(|(_, alike)| alike.first());
    match failures.filter(|step| step.has_failed()).count() {
        0 => output::line("\nNothing stands in the way of `relay-bridge run`."),
        count => output::line(format_args!("\n{} to fix.", counted(count, "problem"))),
    }
}

fn print_line(alike: &[&Step], width: usize, several_agents: bool) -> Outcome {
    let Some(step) = alike.first() else {
        return Ok(());
    };
    let (label, style, text) = match &step.verdict {
        Verdict::Ok { found } => ("ok", AnsiColor::Green.on_default(), found),
        Verdict::Failed { cause, .. } => ("FAIL", AnsiColor::Red.on_default().bold(), cause),
        Verdict::Skipped { cause } => ("skip", Style::new().dimmed(), cause),
    };
    let names: Vec<_> = alike.iter().flat_map(|step| &step.agent).collect();
    let whose = match names.len() {
        count if count == 0 || !several_agents => String::new(),
        count if count == 1 || step.has_failed() => format!("{}: ", some_of(names)),
        count => format!("{count} agents: "),
    };
    let detail = step.detail.as_ref().filter(|_| alike.len() == 1);
    let detail = detail.map(|it| format!(" ({it})")).unwrap_or_default();
    output::line(format_args!(
        "{style}{label:4}{style:#}  {:width$}  {}",
        OneLine(&step.subject).to_string(),
        OneLine(&format!("{whose}{text}{detail}")),
    ))?;
    match &step.verdict {
        Verdict::Failed { fix, .. } => {
            output::line(format_args!("      {:width$}  fix: {}", "", OneLine(fix)))
        }
        _ => Ok(()),
    }
}
