//! One finding of `check`, and the table that shows them all.

use std::collections::HashMap;

use serde::Serialize;

use crate::cli::format::{counted, some_of};
use crate::cli::style::{DIM, GREEN, RED, YELLOW};
use crate::cli::{CliResult, output};
use crate::telemetry::logging::OneLine;
use crate::util::problem::Problem;

/// A longer subject does not widen the column for the other lines.
const MAX_SUBJECT_WIDTH: usize = 32;

#[derive(Serialize)]
pub struct CheckStep {
    subject: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    agent: Option<String>,
    #[serde(flatten)]
    result: StepResult,
    /// Such as the agent's id. The table leaves it out where several agents share a line.
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<String>,
}

#[derive(PartialEq, Eq, Hash, Serialize)]
#[serde(tag = "result", rename_all = "snake_case")]
enum StepResult {
    Ok { found: String },
    Failed { cause: String, fix: String },
    Warning { cause: String, fix: String },
    Skipped { cause: String },
}

impl CheckStep {
    pub fn new(subject: &str, outcome: Result<String, Problem>) -> Self {
        let result = match outcome {
            Ok(found) => StepResult::Ok { found },
            Err(Problem { cause, fix }) => StepResult::Failed { cause, fix },
        };
        Self::with(subject, result)
    }

    /// A problem that does not fail the check.
    pub fn warning(subject: &str, Problem { cause, fix }: Problem) -> Self {
        Self::with(subject, StepResult::Warning { cause, fix })
    }

    pub fn skipped(subject: &str, cause: &str) -> Self {
        let cause = cause.to_owned();
        Self::with(subject, StepResult::Skipped { cause })
    }

    fn with(subject: &str, result: StepResult) -> Self {
        Self { subject: subject.to_owned(), agent: None, result, detail: None }
    }

    pub fn for_agent(self, name: &str) -> Self {
        Self { agent: Some(name.to_owned()), ..self }
    }

    pub fn detail(self, detail: String) -> Self {
        let detail = Some(detail).filter(|detail| !detail.is_empty());
        Self { detail, ..self }
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.result, StepResult::Failed { .. })
    }
}

/// Prints the steps by subject. Agents with the same result share a line.
pub fn print(steps: &[CheckStep]) -> CliResult {
    let (mut lines, mut subjects) = (HashMap::<_, (_, Vec<_>)>::new(), HashMap::new());
    for (index, step) in steps.iter().enumerate() {
        let sort_key = (*subjects.entry(&step.subject).or_insert(index), index);
        let line = lines.entry((&step.subject, &step.result));
        line.or_insert((sort_key, Vec::new())).1.push(step);
    }
    let mut lines: Vec<_> = lines.into_values().collect();
    lines.sort_by_key(|(sort_key, _)| *sort_key);

    let widths = subjects.keys().map(|subject| subject.len());
    let width = widths.filter(|width| *width <= MAX_SUBJECT_WIDTH).max();
    let mut agents = steps.iter().filter_map(|step| step.agent.as_ref());
    let several = agents.next().is_some_and(|first| agents.any(|other| other != first));
    for (_, group) in &lines {
        print_line(group, width.unwrap_or_default(), several)?;
    }
    match lines.iter().filter(|(_, group)| group[0].has_failed()).count() {
        0 => output::line("\nNothing stands in the way of `relay-bridge run`."),
        count => output::line(format_args!("\n{} to fix.", counted(count, "problem"))),
    }
}

/// `group` is never empty.
fn print_line(group: &[&CheckStep], width: usize, several_agents: bool) -> CliResult {
    let step = group[0];
    let (label, style, text) = match &step.result {
        StepResult::Ok { found } => ("ok", GREEN, found),
        StepResult::Failed { cause, .. } => ("FAIL", RED.bold(), cause),
        StepResult::Warning { cause, .. } => ("warn", YELLOW, cause),
        StepResult::Skipped { cause } => ("skip", DIM, cause),
    };
    let names: Vec<_> = group.iter().flat_map(|step| &step.agent).collect();
    let whose = match names.len() {
        count if count == 0 || !several_agents => String::new(),
        count if count == 1 || step.has_failed() => format!("{}: ", some_of(names)),
        count => format!("{count} agents: "),
    };
    let detail = step.detail.as_ref().filter(|_| group.len() == 1);
    let detail = detail.map(|it| format!(" ({it})")).unwrap_or_default();
    output::line(format_args!(
        "{style}{label:4}{style:#}  {:width$}  {}",
        OneLine(&step.subject).to_string(),
        OneLine(&format!("{whose}{text}{detail}")),
    ))?;
    match &step.result {
        StepResult::Failed { fix, .. } | StepResult::Warning { fix, .. } => {
            output::line(format_args!("      {:width$}  fix: {}", "", OneLine(fix)))
        }
        _ => Ok(()),
    }
}
