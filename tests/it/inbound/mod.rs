//! Relay to broker, through the real binary.

mod broker_faults;
mod crashes;
mod dropped_webhooks;
mod gaps;
mod old_events;
mod other_consumer;
mod overload;
mod poll;
mod refused_events;
mod socket;
mod stored_state;
pub mod testbed;
mod unreadable_history;
mod webhooks;
