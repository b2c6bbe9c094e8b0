//! The simulator refuses what Relay refuses, and fails as scripted.

mod cli;
mod client;
mod faults;
mod history;
mod in_process;
mod poll;
mod sdk;
mod send;
mod socket;
mod webhook;
