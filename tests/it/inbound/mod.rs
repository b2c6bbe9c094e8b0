//! Relay to broker, through the real binary.

mod awkward_events;
mod broker_faults;
mod crashes;
mod gaps;
mod poll;
mod silence;
mod socket;
pub mod stage;
mod stored_state;
mod webhooks;
