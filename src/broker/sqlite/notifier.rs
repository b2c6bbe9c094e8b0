//! Wakes a destination's readers when any connection of this process appends to it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::watch;

/// By the file's canonical path and the destination's name.
static IN_USE: Mutex<BTreeMap<(PathBuf, String), Weak<Notifier>>> = Mutex::new(BTreeMap::new());

/// A notification only means "read again". There may be nothing new.
pub type Notifier = watch::Sender<()>;

pub fn shared(canonical_path: &Path, destination: &str) -> Arc<Notifier> {
    let mut in_use = IN_USE.lock();
    in_use.retain(|_, notifier| notifier.strong_count() > 0);
    let key = (canonical_path.to_owned(), destination.to_owned());
    let known = in_use.entry(key).or_default();
    let notifier = known.upgrade().unwrap_or_default();
    *known = Arc::downgrade(&notifier);
    notifier
}
