//! Backfill events that wait in the broker's state until it is known which are needed.
//!
//! When Relay reports a gap, it may still have events for the newer of the missing messages, and
//! sends them only once it is told to go on.

use bytes::Bytes;

use crate::bridge::inbound::agent_feed::AgentFeed;
use crate::bridge::state::agent_key;
use crate::model::event::Event;
use crate::relay::source::Halted;

/// Escaping can double it, and a state value holds 256 KiB.
pub const PAGE_BYTES: usize = 96 * 1024;

/// Numbered pages of envelopes, as text. The first page that is empty or absent ends them.
pub struct StagedEvents<'a> {
    feed: &'a AgentFeed,
    pages: usize,
}

impl<'a> StagedEvents<'a> {
    pub fn open(feed: &'a AgentFeed) -> Result<Self, Halted> {
        let mut staged = Self { feed, pages: 0 };
        while !staged.page(staged.pages)?.is_empty() {
            staged.pages += 1;
        }
        Ok(staged)
    }

    pub fn pages(&self) -> usize {
        self.pages
    }

    pub fn page(&self, number: usize) -> Result<Vec<Event>, Halted> {
        let page: Option<Vec<String>> = self.feed.inbound.term.state.get(&self.key(number))?;
        let bodies = page.into_iter().flatten();
        Ok(bodies.flat_map(|body| Event::parse(body.into())).collect())
    }

    /// None of the events may be larger than [`PAGE_BYTES`].
    pub async fn append(&mut self, events: &[Bytes]) -> Result<(), Halted> {
        let mut events = events.iter().peekable();
        while events.peek().is_some() {
            let (mut page, mut bytes) = (Vec::new(), 0);
            while let Some(event) = events.next_if(|event| bytes + event.len() <= PAGE_BYTES) {
                bytes += event.len();
                page.push(String::from_utf8_lossy(event));
            }
            let state = &self.feed.inbound.term.state;
            state.put(&self.key(self.pages), &page).await?;
            self.pages += 1;
        }
        Ok(())
    }

    /// From the end, so that a crash leaves no page behind an empty one.
    pub async fn clear(&mut self) -> Result<(), Halted> {
        while let Some(last) = self.pages.checked_sub(1) {
            let state = &self.feed.inbound.term.state;
            state.put(&self.key(last), &[""; 0]).await?;
            self.pages = last;
        }
        Ok(())
    }

    fn key(&self, number: usize) -> String {
        format!("{}.{number}", agent_key("held", &self.feed.agent_source))
    }
}
