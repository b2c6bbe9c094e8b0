//! A strict stand-in for Relay.
