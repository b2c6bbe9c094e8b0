//! Selects dead letters by id, agent, error code or age.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::letter::FoundLetter;
use super::reader::DeadLetterReader;
use crate::broker::{BrokerError, Session};
use crate::cli::{CliError, CliResult, since, values};
use crate::model::destination::Destinations;
use crate::telemetry::logging::OneLine;

#[derive(clap::Args)]
pub struct Selection {
    /// Letters by id; the start of one is enough if it is unique
    #[arg(value_name = "ID", value_parser = lower_case)]
    pub ids: Vec<String>,
    /// Only this agent's
    #[arg(long, value_name = "NAME", value_parser = lower_case)]
    agent: Option<String>,
    /// Only those with this error code
    #[arg(long, value_parser = lower_case)]
    code: Option<String>,
    /// Only those that failed since then: an age (2h), a date or a time
    #[arg(long, value_name = "WHEN", value_parser = since::parse)]
    since: Option<Timestamp>,
}

fn lower_case(text: &str) -> Result<String, &'static str> {
    values::not_blank(&text.trim().to_lowercase())
}

impl Selection {
    pub fn is_everything(&self) -> bool {
        self.ids.is_empty() && self.agent.is_none() && self.code.is_none() && self.since.is_none()
    }

    /// Opens a reader for [`Self::next`]. Any ids are first looked up, in a pass of their own.
    pub async fn open(
        &mut self,
        session: &Session,
        destinations: &Destinations,
    ) -> Result<DeadLetterReader, CliError> {
        let open = || DeadLetterReader::open(session, &destinations.dead_letters);
        if !self.ids.is_empty() {
            self.complete_ids(open().await?).await?;
        }
        Ok(open().await?)
    }

    /// The reader's next letter that is selected.
    pub async fn next(
        &self,
        reader: &mut DeadLetterReader,
    ) -> Result<Option<FoundLetter>, BrokerError> {
        loop {
            match reader.next().await? {
                Some(letter) if !self.matches(&letter) => {}
                next => return Ok(next),
            }
        }
    }

    /// Replaces each given id, which may be only a start, with the one full id that it matches.
    async fn complete_ids(&mut self, mut reader: DeadLetterReader) -> CliResult {
        let starts = self.ids.drain(..).map(|start| (start, (0, String::new())));
        // For each start, how many ids it matches, and the last of them.
        let mut found: BTreeMap<String, (usize, String)> = starts.collect();
        while let Some(FoundLetter { id, .. }) = reader.next().await? {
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
                1 => self.ids.push(id),
                0 => {
                    let why = format!("no dead letter has the id `{start}`");
                    return Err(CliError::Running(why));
                }
                _ => {
                    let why = format!("{count} ids start with `{start}`: give more of the id");
                    return Err(CliError::Usage(why));
                }
            }
        }
        self.ids.sort();
        Ok(())
    }

    fn matches(&self, letter: &FoundLetter) -> bool {
        let metadata = letter.metadata.as_ref();
        let fits = |wanted: &Option<String>, found: Option<&String>| {
            wanted.is_none() || *wanted == found.map(|found| found.to_lowercase())
        };
        (self.ids.is_empty() || self.ids.binary_search(&letter.id).is_ok())
            && fits(&self.agent, metadata.and_then(|it| it.agent.as_ref()))
            && fits(&self.code, metadata.map(|it| &it.code))
            && self.since.is_none_or(|since| metadata.is_some_and(|it| it.time >= since))
    }
}
