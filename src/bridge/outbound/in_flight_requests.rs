//! The requests in flight that must not be repeated, because their routes take no idempotency key.
//!
//! Each is saved before it is made, so that a new leader does not make it a second time.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::command_identity::CommandIdentity;
use super::command_record::CommandNumber;
use super::job::Job;
use super::paged_table::{PagedTable, Slot};
use crate::bridge::state::State;
use crate::broker::{Offsets, Result};

const KIND: &str = "requests";
/// Without a log, nothing shows that an inherited request's command was acknowledged.
const EXPECT_FOR: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct InFlightRequest {
    identity: CommandIdentity,
    /// The command's partition and offset.
    position: Option<(u32, u64)>,
}

pub struct InFlightRequests {
    pub table: PagedTable<InFlightRequest>,
    slots: Mutex<Slots>,
    loaded_at: Instant,
}

#[derive(Default)]
struct Slots {
    /// Left by earlier leaders, and not delivered again so far.
    inherited: HashMap<CommandIdentity, Vec<(Slot, InFlightRequest)>>,
    open: HashMap<CommandNumber, Slot>,
    /// The open ones that an earlier leader began.
    in_doubt: HashSet<CommandNumber>,
    /// Those that have a result, and wait for a commit.
    finished: Vec<Slot>,
}

impl InFlightRequests {
    pub fn load(state: &State) -> Result<Self> {
        let (table, mut slots) =
            (PagedTable::<InFlightRequest>::load(state, KIND)?, Slots::default());
        for row @ (_, request) in table.rows() {
            slots.inherited.entry(request.identity).or_default().push(row);
        }
        Ok(Self { table, slots: Mutex::new(slots), loaded_at: Instant::now() })
    }

    /// Says whether an earlier leader began this command's request.
    pub fn inherit(&self, number: CommandNumber, identity: CommandIdentity) -> bool {
        let mut slots = self.slots.lock();
        let found = slots.inherited.get_mut(&identity).and_then(Vec::pop);
        slots.open.extend(found.map(|(slot, _)| (number, slot)));
        slots.in_doubt.extend(found.map(|_| number));
        found.is_some()
    }

    /// Whether an earlier leader began its request, which must not be repeated.
    pub fn is_in_doubt(&self, number: CommandNumber) -> bool {
        self.slots.lock().in_doubt.contains(&number)
    }

    /// The request may be made when this returns.
    pub async fn begin(&self, job: &Job) {
        let position = job.record.log_position.map(|log_position| log_position.position);
        let slot = self.table.insert(InFlightRequest {
            identity: job.record.identity,
            position: position.map(|position| (position.partition, position.offset)),
        });
        self.slots.lock().open.insert(job.number, slot);
        self.table.flush().await;
    }

    /// The answer proves that nothing was done, so any leader may try again.
    pub async fn retract(&self, job: &Job) {
        let slot = self.slots.lock().open.remove(&job.number);
        slot.into_iter().for_each(|slot| self.table.remove(slot));
        self.table.flush().await;
    }

    pub fn finish(&self, number: CommandNumber) {
        let mut slots = self.slots.lock();
        slots.in_doubt.remove(&number);
        let slot = slots.open.remove(&number);
        slots.finished.extend(slot);
    }

    /// The requests to `remove` after the next commit.
    pub fn take_finished(&self) -> Vec<Slot> {
        std::mem::take(&mut self.slots.lock().finished)
    }

    /// Also removes the inherited requests whose commands will not come again.
    pub fn remove(&self, mut gone: Vec<Slot>, committed: &Offsets) {
        let is_gone = |(_, request): &mut (Slot, InFlightRequest)| match request.position {
            Some((partition, offset)) => committed.offset(partition) > offset,
            None => self.loaded_at.elapsed() > EXPECT_FOR,
        };
        self.slots.lock().inherited.retain(|_, rows| {
            gone.extend(rows.extract_if(.., is_gone).map(|(slot, _)| slot));
            !rows.is_empty()
        });
        gone.into_iter().for_each(|slot| self.table.remove(slot));
    }
}
