//! Which sequence may be acknowledged. It lasts for one connection, as sequences do.

use std::collections::VecDeque;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;

use crate::relay::RelayError;
use crate::source::{Acked, Halted};

/// Relay's window has been 64. Past either limit the socket is not read, and TCP holds Relay back.
const MOST_EVENTS: usize = 2048;
const MOST_BYTES: usize = 2 * 1024 * 1024;

pub struct Window<R> {
    highest: u64,
    /// Oldest first.
    open: VecDeque<Open<R>>,
    open_bytes: usize,
}

struct Open<R> {
    /// The sequence that this event completes.
    through: u64,
    bytes: usize,
    acked: Acked,
    /// Its room among the open events of all agents.
    _room: R,
}

impl<R> Window<R> {
    pub fn after(acked_through: u64) -> Self {
        Self {
            highest: acked_through,
            open: VecDeque::new(),
            open_bytes: 0,
        }
    }

    /// Offers the event, unless a hole precedes it: an ack would cover the hole too.
    pub fn admit(
        &mut self,
        sequence: u64,
        body: Bytes,
        room: R,
        offer: impl FnOnce(Bytes) -> Acked,
    ) -> Result<(), RelayError> {
        if sequence.saturating_sub(self.highest) > 1 {
            let hole = format!("sequence {sequence} follows {}", self.highest);
            return Err(RelayError::Protocol(hole));
        }
        self.highest = self.highest.max(sequence);
        self.open_bytes += body.len();
        self.open.push_back(Open {
            through: self.highest,
            bytes: body.len(),
            acked: offer(body),
            _room: room,
        });
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.open.len() < MOST_EVENTS && self.open_bytes < MOST_BYTES
    }

    /// Ready when the confirmed prefix has grown, with its end.
    pub fn poll_confirmed(&mut self, context: &mut Context) -> Poll<Result<u64, Halted>> {
        let mut through = Poll::Pending;
        while let Some(oldest) = self.open.front_mut()
            && let Poll::Ready(outcome) = oldest.acked.poll_unpin(context)
        {
            through = Poll::Ready(outcome.map(|()| oldest.through));
            if outcome.is_err() {
                break;
            }
            self.open_bytes -= oldest.bytes;
            self.open.pop_front();
        }
        through
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use proptest::prelude::*;

    use super::*;
    use crate::broker::Receipt;
    use crate::source::Ack;

    fn window_of(events: u64) -> (Window<()>, Vec<Option<Ack>>) {
        let mut window = Window::after(100);
        let acks = (1..=events).map(|number| {
            let (ack, acked) = Ack::new();
            window
                .admit(100 + number, Bytes::new(), (), |_| acked)
                .unwrap();
            Some(ack)
        });
        let acks = acks.collect();
        (window, acks)
    }

    fn confirmed(window: &mut Window<()>) -> Poll<Result<u64, Halted>> {
        window.poll_confirmed(&mut Context::from_waker(Waker::noop()))
    }

    #[test]
    fn a_hole_is_refused_before_the_event_is_offered() {
        assert!(
            Window::after(1)
                .admit(3, Bytes::new(), (), |_| unreachable!())
                .is_err()
        );
    }

    #[test]
    fn a_large_event_fills_the_window_until_it_is_confirmed() {
        let (mut window, (ack, acked)) = (Window::after(0), Ack::new());
        let large = vec![b' '; MOST_BYTES].into();
        window.admit(1, large, (), |_| acked).unwrap();
        assert!(!window.has_room());
        ack.confirm(Receipt::already_stored());
        assert!(confirmed(&mut window).is_ready() && window.has_room());
    }

    #[test]
    fn a_dropped_handle_acknowledges_nothing_after_it() {
        let (mut window, mut acks) = window_of(2);
        acks[1].take().unwrap().confirm(Receipt::already_stored());
        drop(acks);
        assert!(matches!(confirmed(&mut window), Poll::Ready(Err(Halted))));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_ack_is_the_end_of_the_confirmed_prefix(order in Just(Vec::from_iter(0..30_usize)).prop_shuffle()) {
            let (mut window, mut acks) = window_of(30);
            let mut acknowledged = 100;
            for index in order {
                acks[index].take().unwrap().confirm(Receipt::already_stored());
                if let Poll::Ready(through) = confirmed(&mut window) {
                    acknowledged = through.unwrap();
                }
                let prefix = acks.iter().take_while(|ack| ack.is_none()).count();
                prop_assert_eq!(acknowledged, 100 + prefix as u64);
            }
        }
    }
}
