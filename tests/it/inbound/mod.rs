//! Relay to broker, through the real binary.

mod awkward_events;
mod broker_faults;
mod crashes;
mod dropped_webhooks;
mod gaps;
mod old_events;
mod other_consumer;
mod overload;
mod poll;
mod socket;
pub mod stage;
mod stored_state;
mod unreadable_history;
mod webhooks;
