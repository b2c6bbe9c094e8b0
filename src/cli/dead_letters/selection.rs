//! Which letters a command is about.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::letter::Letter;
use super::shelf::Shelf;
use crate::admin::logging::OneLine;
use crate::broker::Session;
use crate::cli::{Failure, Outcome, since};

#[derive(clap::Args)]
pub struct Selection {
    /// Letters by id; the start of one is enough if it is unique
    #[arg(value_name = "ID", value_parser = not_blank)]
    pub ids: Vec<String>,
    /// Only this agent's
    #[arg(long, value_name = "NAME", value_parser = not_blank)]
    agent: Option<String>,
    /// Only those with this error code
    #[arg(long, value_parser = not_blank)]
    code: Option<String>,
    /// Only those that failed since then: an age (2h), a date or a time
    #[arg(long, value_name = "WHEN", value_parser = since::parse)]
    since: Option<Timestamp>,
}

/// An unset shell variable must not select everything.
fn not_blank(text: &str) -> Result<String, &'static str> {
    let text = Some(text.trim().to_lowercase()).filter(|text| !text.is_empty());
    text.ok_or("it is empty")
}

impl Selection {
    pub fn is_everything(&self) -> bool {
        self.ids.is_empty() && self.agent.is_none() && self.code.is_none() && self.since.is_none()
    }

    /// Replaces each id with that of the one letter that it starts, and sorts them.
    pub async fn resolve(&mut self, session: &Session) -> Outcome {
        if self.ids.is_empty() {
            return Ok(());
        }
        let starts = self.ids.drain(..).map(|start| (start, (0, String::new())));
        let mut found: BTreeMap<String, (usize, String)> = starts.collect();
        let mut shelf = Shelf::open(session).await?;
        while let Some(Letter { id, .. }) = shelf.next().await? {
            let lower_case = id.to_lowercase();
            for start in (1..=lower_case.len()).filter_map(|end| lower_case.get(..end)) {
                if let Some(matches) = found.get_mut(start) {
                    *matches = (matches.0 + 1, id.clone());
                }
            }
        }
        for (start, (count, id)) in found {
            let start = OneLine(&start);
            match count {
                0 => {
                    return Err(Failure::Running(format!(
                        "no dead letter has the id `{start}`"
                    )));
                }
                1 => self.ids.push(id),
                _ => {
                    let why = format!("{count} ids start with `{start}`: give more of the id");
                    return Err(Failure::Usage(why));
                }
            }
        }
        self.ids.sort();
        Ok(())
    }

    pub fn takes(&self, letter: &Letter) -> bool {
        let cover = letter.cover.as_ref();
        let fits = |wanted: &Option<String>, found: Option<&String>| {
            wanted.is_none() || *wanted == found.map(|found| found.to_lowercase())
        };
        (self.ids.is_empty() || self.ids.binary_search(&letter.id).is_ok())
            && fits(&self.agent, cover.and_then(|cover| cover.agent.as_ref()))
            && fits(&self.code, cover.map(|cover| &cover.code))
            && (self.since).is_none_or(|since| cover.is_some_and(|cover| cover.time >= since))
    }
}
