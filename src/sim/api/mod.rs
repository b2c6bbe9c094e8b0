//! Relay's HTTP API.

mod accept_send;
mod action;
pub mod attachment;
pub mod dispatch;
mod error;
mod history;
mod identity;
mod parts;
mod poll;
mod rate_limit;
mod request;
pub mod response;
mod routes;
mod send;
mod socket;
mod subscription;
