//! A value that several tasks wait on.

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

/// Wakes its waiters in a fixed order. tokio's `watch` wakes them in a random one, which no seed of
/// the simulation could replay.
#[derive(Default)]
pub struct Watched<T> {
    value: Mutex<T>,
    changed: Notify,
}

impl<T> Watched<T> {
    pub fn get(&self) -> MutexGuard<'_, T> {
        self.value.lock()
    }

    pub fn set(&self, value: T) {
        *self.value.lock() = value;
        self.changed.notify_waiters();
    }

    /// Waits until `check` finds something in the value.
    pub async fn wait_for<U>(&self, check: impl Fn(&T) -> Option<U>) -> U {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = check(&self.value.lock()) {
                return found;
            }
            changed.await;
        }
    }
}
