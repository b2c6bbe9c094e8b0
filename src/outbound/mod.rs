//! Broker to Relay: lanes, keys, pacing and results, for every broker and every generation.

mod conclusion;
mod dispatcher;
mod finished;
mod identity;
mod job;
mod pace;
mod patience;
mod sender;
mod task;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use self::dispatcher::Dispatcher;
use self::finished::Finished;
use self::identity::Identities;
use self::sender::Sender;
use crate::broker::{Destination, Result};
use crate::roster::Member;
use crate::term::Term;

const LAST_LEADER: &str = "leader";

/// What must outlast a term.
#[derive(Default)]
pub struct Outbound {
    /// By the agent's name.
    senders: Mutex<HashMap<String, Arc<Sender>>>,
    identities: Identities,
}

impl Outbound {
    fn sender(&self, member: &Arc<Member>) -> Arc<Sender> {
        let mut senders = self.senders.lock();
        let sender = senders.entry(member.config.name.clone());
        sender
            .or_insert_with(|| Arc::new(Sender::new(member.clone())))
            .clone()
    }

    /// Performs commands until the term is stopped.
    pub async fn run(self: Arc<Self>, term: Arc<Term>) -> Result<()> {
        let window = term.config.outbound.window;
        let (deliveries, commits) = term.session.consume(Destination::Commands, window).await?;
        let (finished, mut marker) = Finished::read_back(&term, &commits.commit().await?).await?;
        if term.state.get::<String>(LAST_LEADER)?.as_ref() != Some(&term.instance) {
            self.identities.forget_all();
            term.state.put(LAST_LEADER, &term.instance).await?;
        }
        self.identities.begin_term();

        let acked = Mutex::new(Vec::new());
        let commit = || async {
            let confirmed = std::mem::take(&mut *acked.lock());
            commits
                .commit()
                .await
                .inspect(|_| self.identities.forget(&confirmed))
        };
        let keep_committing = async {
            while commits.due(&term.stop).await {
                marker
                    .advance(&term, &finished, &commit().await?, false)
                    .await?;
            }
            Ok(())
        };
        let dispatcher = Dispatcher::new(&term, &self, &commits, &finished, &acked);
        tokio::try_join!(dispatcher.run(deliveries), keep_committing)?;
        marker
            .advance(&term, &finished, &commit().await?, true)
            .await
    }
}
