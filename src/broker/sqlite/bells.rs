//! Waking the readers of a file, whichever session of this process they belong to.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::broker::Destination;

/// One bell per destination. A ring means "look again", and may be for another prefix.
#[derive(Default)]
pub struct Bells([watch::Sender<()>; Destination::ALL.len()]);

impl Bells {
    pub fn of(canonical_path: &Path) -> Arc<Self> {
        static OPEN: Mutex<BTreeMap<PathBuf, Weak<Bells>>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        open.retain(|_, bells| bells.strong_count() > 0);
        let known = open.entry(canonical_path.to_owned()).or_default();
        let bells = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&bells);
        bells
    }

    pub fn ring(&self, destination: Destination) {
        self.0[destination as usize].send_replace(());
    }

    pub fn listen(&self, destination: Destination) -> watch::Receiver<()> {
        self.0[destination as usize].subscribe()
    }
}
