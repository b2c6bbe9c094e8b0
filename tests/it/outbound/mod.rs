//! Commands, through the real binary: from a bot's publish to Relay, and back as a result.

mod actions;
mod agents;
mod backlog;
mod broken_brokers;
mod damaged_logs;
mod indicators;
mod keyless;
mod queues;
mod refusals;
mod requests;
mod restarts;
mod results;
mod testbed;
mod volume;
