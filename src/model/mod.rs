//! The formats of what passes through the bridge. Nothing here does I/O.

pub mod api;
pub mod command;
pub mod dead_letter;
pub mod destination;
pub mod event;
pub mod message;
