//! What a running command and the schedule tell each other.

use parking_lot::Mutex;

use super::lanes::PlaceInLine;
use super::sort_keys::Priority;
use crate::util::watched::Watched;

pub struct Turn {
    /// Whether many other conversations wait behind it.
    pub is_crowded: bool,
    /// `None` once the command has been cancelled.
    priority: Watched<Option<Priority>>,
    place: Mutex<Option<PlaceInLine>>,
}

impl Turn {
    pub fn new(priority: Priority, place: Option<PlaceInLine>, is_crowded: bool) -> Self {
        let turn = Self { is_crowded, priority: Watched::default(), place: Mutex::new(place) };
        turn.priority.set(Some(priority));
        turn
    }

    pub fn priority(&self) -> Priority {
        self.priority.get().unwrap_or_default()
    }

    /// Lets the lane start another command. Call it when this one no longer waits for something
    /// that the others in its lane would wait for too.
    pub fn leave_line(&self) {
        self.place.lock().take();
    }

    pub fn promote(&self, priority: Priority) {
        self.priority.set(Some(priority));
    }

    pub async fn promoted_from(&self, priority: Priority) {
        self.priority.wait_for(|now| now.filter(|&now| now != priority)).await;
    }

    pub fn cancel(&self) {
        self.priority.set(None);
    }

    pub async fn cancelled(&self) {
        self.priority.wait_for(|priority| priority.is_none().then_some(())).await;
    }
}
