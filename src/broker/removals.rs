//! Reports commands and inbox events that the broker removed before the bridge had finished them.

use std::sync::{Arc, OnceLock};

use crate::model::destination::Destination;

type Listener = Box<dyn Fn(&Destination, u64) + Send + Sync>;

/// One per session. Clones share their listener.
#[derive(Clone, Default)]
pub struct Removals(Arc<OnceLock<Listener>>);

impl Removals {
    /// `listener` hears the destination and how many it lost. Only the first call counts.
    pub fn listen(&self, listener: impl Fn(&Destination, u64) + Send + Sync + 'static) {
        self.0.set(Box::new(listener)).ok();
    }

    #[cfg(any(feature = "kafka", feature = "nats"))]
    pub(super) fn report(&self, destination: &Destination, count: u64) {
        if let Some(listener) = self.0.get().filter(|_| count > 0) {
            listener(destination, count);
        }
    }
}
