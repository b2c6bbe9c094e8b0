//! Decides which queue runs its next command, and bounds the memory of those that run.
//!
//! A lane holds the queues of one agent whose next commands have the same kind and priority. They
//! take turns. Only a few commands of a lane wait in line for the agent's rate, so a backlog costs
//! no tasks, and no lane waits for another.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::sync::mpsc;

use super::sort_keys::{ActionKind, Priority, QueueId};
use crate::util::chunked_deque::ChunkedDeque;
use crate::util::seeded_map::{SeededMap, seeded_map};

const MAX_LINE_LENGTH: usize = 32;
/// With many lanes the lines are shorter, or they alone would use up the memory.
const SHARE_KIB_PER_PLACE: usize = 20;
/// A lane with more waiting queues than this is crowded.
const CROWDED_LENGTH: usize = 200;
/// The memory for running commands. Once it is used up, a lane still gets an equal share.
const RUNNING_KIB: usize = 32 * 1024;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LaneKey {
    pub agent: Arc<str>,
    pub kind: ActionKind,
    pub priority: Priority,
    /// A few large commands that hang use up their lane's memory, so small ones have another.
    pub is_large: bool,
}

#[derive(Default)]
struct Lane {
    /// One whose next command has changed since is skipped when its turn comes.
    queues: ChunkedDeque<QueueId>,
    in_line: usize,
    running_kib: usize,
    /// Whether it is in [`Lanes::ready`], and in [`Lanes::short_of_memory`].
    is_ready: bool,
    is_short_of_memory: bool,
}

pub struct Lanes {
    lanes: SeededMap<LaneKey, Lane>,
    /// Those that may be able to start a command.
    ready: VecDeque<LaneKey>,
    short_of_memory: VecDeque<LaneKey>,
    running_kib: usize,
    left_line: (mpsc::UnboundedSender<LaneKey>, mpsc::UnboundedReceiver<LaneKey>),
}

/// Dropping it makes room in the line.
pub struct PlaceInLine {
    lane: LaneKey,
    left_line: mpsc::UnboundedSender<LaneKey>,
}

impl Drop for PlaceInLine {
    fn drop(&mut self) {
        self.left_line.send(self.lane.clone()).ok();
    }
}

impl Default for Lanes {
    fn default() -> Self {
        Self {
            lanes: seeded_map(),
            ready: VecDeque::new(),
            short_of_memory: VecDeque::new(),
            running_kib: 0,
            left_line: mpsc::unbounded_channel(),
        }
    }
}

impl Lanes {
    pub fn push(&mut self, key: &LaneKey, queue: QueueId) {
        self.update(key, |lane| lane.queues.push_back(queue));
    }

    /// The next queue of a lane that has room.
    pub fn pop(&mut self) -> Option<(LaneKey, QueueId)> {
        loop {
            let (key, share) = (self.ready.pop_front()?, RUNNING_KIB / self.lanes.len().max(1));
            let Some(lane) = self.lanes.get_mut(&key) else { continue };
            let has_memory = self.running_kib < RUNNING_KIB || lane.running_kib <= share;
            if lane.in_line < (share / SHARE_KIB_PER_PLACE).clamp(1, MAX_LINE_LENGTH)
                && has_memory
                && let Some(queue) = lane.queues.pop_front()
            {
                self.ready.push_back(key.clone());
                return Some((key, queue));
            }
            lane.is_ready = false;
            if lane.queues.is_empty() {
                if lane.in_line == 0 && lane.running_kib == 0 {
                    self.lanes.remove(&key);
                }
            } else if !has_memory && !std::mem::replace(&mut lane.is_short_of_memory, true) {
                self.short_of_memory.push_back(key);
            }
        }
    }

    /// A command starts to run, and will take about `kib` of memory.
    pub fn begin(&mut self, key: &LaneKey, kib: usize) -> PlaceInLine {
        self.running_kib += kib;
        self.update(key, |lane| {
            lane.in_line += 1;
            lane.running_kib += kib;
        });
        PlaceInLine { lane: key.clone(), left_line: self.left_line.0.clone() }
    }

    pub fn end(&mut self, key: &LaneKey, kib: usize) {
        self.running_kib -= kib;
        if let Some(other) = self.short_of_memory.pop_front() {
            self.update(&other, |lane| lane.is_short_of_memory = false);
        }
        self.update(key, |lane| lane.running_kib -= kib);
    }

    /// Waits until a command has left its line. Cancel-safe.
    pub async fn line_moved(&mut self) {
        let mut left = self.left_line.1.recv().await;
        while let Some(key) = left {
            self.update(&key, |lane| lane.in_line -= 1);
            left = self.left_line.1.try_recv().ok();
        }
    }

    pub fn is_crowded(&self, key: &LaneKey) -> bool {
        self.lanes.get(key).is_some_and(|lane| lane.queues.len() > CROWDED_LENGTH)
    }

    /// Whether any queue of this priority waits for its turn.
    pub fn has_waiting(&self, priority: Priority) -> bool {
        self.lanes.iter().any(|(key, lane)| key.priority == priority && !lane.queues.is_empty())
    }

    fn update(&mut self, key: &LaneKey, change: impl FnOnce(&mut Lane)) {
        let lane = self.lanes.entry(key.clone()).or_default();
        change(lane);
        if !std::mem::replace(&mut lane.is_ready, true) {
            self.ready.push_back(key.clone());
        }
    }
}
