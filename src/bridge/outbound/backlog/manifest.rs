//! The list of the backlog's pages, in the broker's state. A page counts only once it is listed,
//! so one that a deposed leader stores late changes nothing.

use std::iter::repeat_n;

use serde::{Deserialize, Serialize};

use super::page::MAX_COMMANDS;
use crate::broker::BlobAddress;

pub const KIND: &str = "backlog";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ManifestEntry {
    /// Counts up in the order of parking.
    pub order: u64,
    #[serde(flatten)]
    pub address: PageAddress,
    pub progress: PageProgress,
    /// Whether the broker has confirmed that the original commands are acknowledged.
    pub acknowledged: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PageAddress {
    pub id: String,
    /// One for each blob of the page.
    pub offsets: Vec<u64>,
}

impl PageAddress {
    pub fn blob_id(page: &str, piece: usize) -> String {
        format!("{page}-{piece}")
    }

    /// The id of the page that a blob is part of.
    pub fn page_of(blob: &BlobAddress) -> &str {
        blob.id.rsplit_once('-').map_or("", |(page, _)| page)
    }

    pub fn blobs(&self) -> impl Iterator<Item = BlobAddress> {
        let offsets = self.offsets.iter().enumerate();
        offsets.map(|(piece, &offset)| BlobAddress { id: Self::blob_id(&self.id, piece), offset })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Waiting,
    /// Relay may have had a request for it, so it can no longer be cancelled.
    Started,
    /// All that it still needs is its result.
    Cancelled,
    Finished,
}

const LETTERS: [(Progress, char); 4] = [
    (Progress::Waiting, 'w'),
    (Progress::Started, 's'),
    (Progress::Cancelled, 'c'),
    (Progress::Finished, 'f'),
];

/// One for each command of a page. Stored as runs, such as `f120sw135`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct PageProgress(pub Vec<Progress>);

impl PageProgress {
    pub fn unfinished(&self) -> usize {
        self.0.iter().filter(|&&progress| progress != Progress::Finished).count()
    }
}

impl From<PageProgress> for String {
    fn from(progress: PageProgress) -> Self {
        let mut text = String::new();
        for run in progress.0.chunk_by(PartialEq::eq) {
            text.push(LETTERS[run[0] as usize].1);
            if run.len() > 1 {
                text += &run.len().to_string();
            }
        }
        text
    }
}

impl TryFrom<String> for PageProgress {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (mut rest, mut all) = (text.as_str(), Vec::new());
        while !rest.is_empty() {
            let starts = |&(progress, letter)| Some((progress, rest.strip_prefix(letter)?));
            let (progress, after) = LETTERS.iter().find_map(starts).ok_or("an unknown progress")?;
            rest = after.trim_start_matches(|digit: char| digit.is_ascii_digit());
            let count = match &after[..after.len() - rest.len()] {
                "" => Some(1),
                digits => digits.parse().ok(),
            };
            let count = count.filter(|&count| count <= MAX_COMMANDS - all.len());
            all.extend(repeat_n(progress, count.ok_or("too many commands for a page")?));
        }
        Ok(Self(all))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Progress::*;
    use super::*;

    #[test]
    fn format_1_is_read() {
        let json =
            r#"{"order":7,"id":"a-7","offsets":[3,4],"progress":"f2scw","acknowledged":true}"#;
        let entry: ManifestEntry = serde_json::from_str(json).unwrap();
        assert_eq!(entry.progress.0, [Finished, Finished, Started, Cancelled, Waiting]);
        let last = entry.address.blobs().last().unwrap();
        assert_eq!((&*last.id, last.offset, PageAddress::page_of(&last)), ("a-7-1", 4, "a-7"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_progress_comes_back(picks in prop::collection::vec(0..4_usize, 0..=MAX_COMMANDS)) {
            let progress = PageProgress(picks.into_iter().map(|pick| LETTERS[pick].0).collect());
            let text = String::from(progress.clone());
            prop_assert!(text.len() <= MAX_COMMANDS);
            prop_assert_eq!(PageProgress::try_from(text), Ok(progress));
        }

        #[test]
        fn any_text_is_refused_or_fits_a_page(text in "[wscfé0-9]{0,30}") {
            let progress = PageProgress::try_from(text);
            prop_assert!(progress.map_or(true, |progress| progress.0.len() <= MAX_COMMANDS));
        }
    }
}
