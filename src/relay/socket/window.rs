//! Tracks which sequence may be acknowledged. Sequences are valid for one connection only.

use std::collections::VecDeque;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;

use crate::relay::error::RelayError;
use crate::relay::source::{Acked, Halted};

/// Relay's window has been 64. Past either limit the socket is not read, and TCP holds Relay back.
const MAX_EVENTS: usize = 2048;
const MAX_BYTES: usize = 2 * 1024 * 1024;

pub struct AckWindow<R> {
    highest: u64,
    /// Oldest first.
    in_flight: VecDeque<InFlightEvent<R>>,
    in_flight_bytes: usize,
}

struct InFlightEvent<R> {
    /// The sequence to acknowledge once this event and all before it are stored.
    through: u64,
    bytes: usize,
    acked: Acked,
    /// Its share of the capacity of all agents.
    _reservation: R,
}

impl<R> AckWindow<R> {
    pub fn after(acked_through: u64) -> Self {
        Self { highest: acked_through, in_flight: VecDeque::new(), in_flight_bytes: 0 }
    }

    /// Offers the event, unless a sequence before it is missing: an ack would cover that one too.
    pub fn admit(
        &mut self,
        sequence: u64,
        body: Bytes,
        reservation: R,
        offer: impl FnOnce(Bytes) -> Acked,
    ) -> Result<(), RelayError> {
        if sequence.saturating_sub(self.highest) > 1 {
            let gap = format!("sequence {sequence} follows {}", self.highest);
            return Err(RelayError::Protocol(gap));
        }
        self.highest = self.highest.max(sequence);
        self.in_flight_bytes += body.len();
        self.in_flight.push_back(InFlightEvent {
            through: self.highest,
            bytes: body.len(),
            acked: offer(body),
            _reservation: reservation,
        });
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.in_flight.len() < MAX_EVENTS && self.in_flight_bytes < MAX_BYTES
    }

    /// Ready when more events at the front are stored. Gives the sequence to acknowledge.
    pub fn poll_confirmed(&mut self, context: &mut Context) -> Poll<Result<u64, Halted>> {
        let mut through = Poll::Pending;
        while let Some(oldest) = self.in_flight.front_mut()
            && let Poll::Ready(outcome) = oldest.acked.poll_unpin(context)
        {
            through = Poll::Ready(outcome.map(|_| oldest.through));
            if outcome.is_err() {
                break;
            }
            self.in_flight_bytes -= oldest.bytes;
            self.in_flight.pop_front();
        }
        through
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use proptest::prelude::*;

    use super::*;
    use crate::broker::Settlement;
    use crate::relay::source::Ack;

    fn window_of(events: u64) -> (AckWindow<()>, Vec<Option<Ack>>) {
        let mut window = AckWindow::after(100);
        let acks = (1..=events).map(|number| {
            let (ack, acked) = Ack::new();
            window.admit(100 + number, Bytes::new(), (), |_| acked).unwrap();
            Some(ack)
        });
        let acks = acks.collect();
        (window, acks)
    }

    fn confirmed(window: &mut AckWindow<()>) -> Poll<Result<u64, Halted>> {
        window.poll_confirmed(&mut Context::from_waker(Waker::noop()))
    }

    #[test]
    fn a_hole_is_refused_before_the_event_is_offered() {
        assert!(AckWindow::after(1).admit(3, Bytes::new(), (), |_| unreachable!()).is_err());
    }

    #[test]
    fn a_large_event_fills_the_window_until_it_is_confirmed() {
        let (mut window, (ack, acked)) = (AckWindow::after(0), Ack::new());
        let large = vec![b' '; MAX_BYTES].into();
        window.admit(1, large, (), |_| acked).unwrap();
        assert!(!window.has_room());
        ack.settle(Settlement::Excluded);
        assert!(confirmed(&mut window).is_ready() && window.has_room());
    }

    #[test]
    fn a_dropped_handle_acknowledges_nothing_after_it() {
        let (mut window, mut acks) = window_of(2);
        acks[1].take().unwrap().settle(Settlement::Excluded);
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
                acks[index].take().unwrap().settle(Settlement::Excluded);
                if let Poll::Ready(through) = confirmed(&mut window) {
                    acknowledged = through.unwrap();
                }
                let prefix = acks.iter().take_while(|ack| ack.is_none()).count();
                prop_assert_eq!(acknowledged, 100 + prefix as u64);
            }
        }
    }
}
