//! A bridge between Relay and a message broker. `docs/architecture.md` is the map.

pub mod sim;
