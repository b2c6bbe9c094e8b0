//! Takes blobs from the queue one at a time, on behalf of all the calls that wait for one.

use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::held_blobs::{HeldBlobs, Others};
use crate::broker::{BrokerError, Result};

/// How long an empty queue is searched if the server counts no other message, but may be wrong.
const SEARCH_UNCOUNTED_FOR: Duration = Duration::from_secs(4);
/// The same if it counts some. That is longer than it takes to notice a silent connection.
const SEARCH_COUNTED_FOR: Duration = Duration::from_secs(15);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub enum Request {
    Search(Wanted),
    /// Blobs are taken as they come, so that a later search need not pass them.
    TakeNew,
}

pub enum Wanted {
    Body(String, oneshot::Sender<Result<Option<Bytes>>>),
    Removal(String, oneshot::Sender<()>),
    AllIds(oneshot::Sender<Vec<String>>),
}

struct Search {
    wanted: Wanted,
    /// When it first found the queue empty.
    empty_since: Option<Instant>,
}

pub struct BlobSearch {
    held: HeldBlobs,
    searches: Vec<Search>,
    /// Whether to go on until the queue is empty, although no search waits.
    takes_new: bool,
    /// When to ask the queue next. `None` while there is nothing to ask for.
    ask_at: Option<Instant>,
    /// Since when the queue has been empty with no message counted. All searches share this wait.
    uncounted_since: Option<Instant>,
}

impl BlobSearch {
    pub fn new(held: HeldBlobs) -> Self {
        Self { held, searches: Vec::new(), takes_new: false, ask_at: None, uncounted_since: None }
    }

    pub async fn serve(
        mut self,
        mut requests: mpsc::UnboundedReceiver<Request>,
        closed: CancellationToken,
    ) -> Result<()> {
        loop {
            let renew_at = self.held.oldest().map(|(_, due)| due);
            tokio::select! {
                biased;
                () = closed.cancelled() => return self.held.close().await,
                Some(request) = requests.recv() => self.start(request).await?,
                () = reached(renew_at) => self.renew_oldest().await?,
                () = reached(self.ask_at) => self.ask().await?,
            }
        }
    }

    async fn start(&mut self, request: Request) -> Result<()> {
        match request {
            Request::TakeNew => (self.takes_new, self.uncounted_since) = (true, None),
            Request::Search(Wanted::Removal(id, done)) if self.held.remove(&id) => {
                done.send(()).ok();
                return Ok(());
            }
            Request::Search(wanted) => {
                if let Wanted::Body(id, _) = &wanted {
                    self.give_back(id).await?;
                }
                self.searches.push(Search { wanted, empty_since: None });
            }
        }
        self.ask_at = Some(Instant::now());
        Ok(())
    }

    /// Gives one blob back and takes one, so that no search has to pass many renewed ones.
    async fn renew_oldest(&mut self) -> Result<()> {
        if let Some(id) = self.held.oldest().map(|(id, _)| id.to_owned()) {
            self.give_back(&id).await?;
        }
        self.ask().await
    }

    async fn give_back(&mut self, id: &str) -> Result<()> {
        if self.held.give_back(id).await? {
            self.uncounted_since = None;
        }
        Ok(())
    }

    async fn ask(&mut self) -> Result<()> {
        let Some((id, body)) = self.held.take_next().await? else {
            return self.found_empty().await;
        };
        self.uncounted_since = None;
        self.found(&id, &body);
        // With no search left, the next blob may be the one that the next call wants.
        let go_on = self.takes_new || !self.searches.is_empty();
        self.ask_at = go_on.then(Instant::now);
        Ok(())
    }

    fn found(&mut self, id: &str, body: &Bytes) {
        let wants_it = |search: &mut Search| match &search.wanted {
            Wanted::Body(wanted, _) | Wanted::Removal(wanted, _) => wanted == id,
            Wanted::AllIds(_) => false,
        };
        for search in self.searches.extract_if(.., wants_it) {
            match search.wanted {
                Wanted::Body(_, answer) => drop(answer.send(Ok(Some(body.clone())))),
                Wanted::Removal(_, done) => {
                    self.held.remove(id);
                    done.send(()).ok();
                }
                Wanted::AllIds(_) => {}
            }
        }
    }

    /// An empty queue proves nothing yet: the last leader may still hold blobs, and one that was
    /// given back may be on its way.
    async fn found_empty(&mut self) -> Result<()> {
        (self.takes_new, self.ask_at) = (false, None);
        if self.searches.is_empty() {
            return Ok(());
        }
        let (others, now) = (self.held.others().await?, Instant::now());
        self.uncounted_since =
            self.uncounted_since.or(Some(now)).filter(|_| others == Others::NoneCounted);
        let uncounted_for = self.uncounted_since.map_or(Duration::ZERO, |since| now - since);
        let waited = |search: &mut Search| now - *search.empty_since.get_or_insert(now);
        let is_over = |search: &mut Search| match others {
            Others::None => true,
            Others::NoneCounted => uncounted_for >= SEARCH_UNCOUNTED_FOR,
            Others::Counted => waited(search) >= SEARCH_COUNTED_FOR,
        };
        for search in self.searches.extract_if(.., is_over) {
            match search.wanted {
                Wanted::Body(_, answer) if others == Others::Counted => {
                    answer.send(Err(held_elsewhere(self.held.queue()))).ok();
                }
                Wanted::Body(_, answer) => drop(answer.send(Ok(None))),
                // What these two miss is left for the next leader to remove.
                Wanted::Removal(_, done) => drop(done.send(())),
                Wanted::AllIds(answer) => drop(answer.send(self.held.ids())),
            }
        }
        let newest = self.searches.iter_mut().map(waited).min();
        self.ask_at = newest.map(|waited| now + waited.clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        Ok(())
    }
}

/// Unlike a sleep, it is ready at once if the time has come.
async fn reached(time: Option<Instant>) {
    match time {
        Some(time) if time <= Instant::now() => {}
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}

fn held_elsewhere(queue: &str) -> BrokerError {
    BrokerError::unavailable(format!(
        "waiting commands are missing from queue `{queue}`, and may come back: another program \
         holds messages of that queue, or held them through a node that is down"
    ))
}
