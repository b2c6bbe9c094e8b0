//! The simulator refuses what Relay refuses, and fails as scripted.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod cli;
mod client;
mod faults;
mod history;
mod poll;
mod sdk;
mod send;
mod socket;
mod webhook;
