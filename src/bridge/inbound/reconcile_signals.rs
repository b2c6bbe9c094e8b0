//! What an agent's source and its history checks tell each other.

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::Instant;

use crate::relay::source::Halted;

#[derive(Default)]
pub struct ReconcileSignals {
    /// A gap is suspected or certain, and needs a check.
    pub opened_gap: Notify,
    /// Relay has reported a gap, and the source waits.
    pub reported_gap: Notify,
    /// The sources that wait for history to be staged.
    pub staging: Mutex<Vec<oneshot::Sender<()>>>,
    pub caught_up_at: watch::Sender<Option<Instant>>,
    awaits_catch_up: watch::Sender<bool>,
}

impl ReconcileSignals {
    pub fn gap_opened(&self) {
        // Ask now, or the next long poll would delay the check.
        self.request_catch_up();
        self.opened_gap.notify_one();
    }

    /// Resolves once the gap is announced, and its history is staged in the broker.
    pub async fn stage_history(&self) -> Result<(), Halted> {
        let (sender, staged) = oneshot::channel();
        self.staging.lock().push(sender);
        self.reported_gap.notify_one();
        staged.await.map_err(|_| Halted)
    }

    pub fn caught_up(&self) {
        self.caught_up_at.send_replace(Some(Instant::now()));
    }

    pub fn awaits_catch_up(&self) -> watch::Receiver<bool> {
        self.awaits_catch_up.subscribe()
    }

    /// Asks the source to report when it has caught up.
    pub fn request_catch_up(&self) {
        self.awaits_catch_up.send_replace(true);
    }

    pub fn stop_awaiting(&self) {
        self.awaits_catch_up.send_if_modified(std::mem::take);
    }
}
