//! A stderr that never blocks: one thread writes, and lines that overflow its queue are dropped
//! and counted.
//!
//! `tracing-appender` does this too, but it reports a full queue at exit on stdout, which is often the
//! same full pipe.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Once;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

const QUEUE_BYTES: usize = 1 << 20;

static QUEUE: Mutex<LineQueue> =
    Mutex::new(LineQueue { lines: VecDeque::new(), bytes: 0, dropped: 0 });
static NOT_EMPTY: Condvar = Condvar::new();
static EMPTY: Condvar = Condvar::new();

struct LineQueue {
    lines: VecDeque<Vec<u8>>,
    /// The size of `lines`, plus that of the line that is being written.
    bytes: usize,
    dropped: u64,
}

/// Takes each `write` as one line.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        enqueue(line, QUEUE_BYTES);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Queues the reason for the exit, even if the queue is full.
pub fn write_last(line: &[u8]) {
    enqueue(line, usize::MAX);
}

pub fn lines_dropped() -> u64 {
    QUEUE.lock().dropped
}

/// Waits until the queue is written, but no longer than `timeout`.
pub fn flush(timeout: Duration) {
    EMPTY.wait_while_for(&mut QUEUE.lock(), |queue| queue.bytes > 0, timeout);
}

fn enqueue(line: &[u8], limit: usize) {
    static WRITER: Once = Once::new();
    WRITER.call_once(|| {
        let thread = std::thread::Builder::new().name("stderr".into());
        thread.spawn(write_queued).ok();
    });
    let mut queue = QUEUE.lock();
    if queue.bytes >= limit {
        queue.dropped += 1;
        return;
    }
    queue.bytes += line.len();
    queue.lines.push_back(line.into());
    NOT_EMPTY.notify_one();
}

fn write_queued() {
    let mut reported = 0;
    loop {
        let mut queue = QUEUE.lock();
        let Some(line) = queue.lines.pop_front() else {
            NOT_EMPTY.wait(&mut queue);
            continue;
        };
        drop(queue);
        let written = io::stderr().write_all(&line).is_ok();
        let (is_last, dropped) = {
            let mut queue = QUEUE.lock();
            queue.dropped += u64::from(!written);
            (queue.lines.is_empty(), queue.dropped)
        };
        if written && is_last && dropped > reported {
            let lines = dropped - std::mem::replace(&mut reported, dropped);
            tracing::warn!(lines, "log lines were dropped, because stderr was not read");
        }
        let mut queue = QUEUE.lock();
        queue.bytes -= line.len();
        if queue.bytes == 0 {
            EMPTY.notify_all();
        }
    }
}
