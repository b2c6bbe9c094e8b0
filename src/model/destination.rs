//! Where messages are published: a topic, a subject, or an exchange with its queue.

use std::fmt;
use std::sync::Arc;

/// A broker serves any number of destinations of each kind, and tells them apart by name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Destination {
    name: Arc<str>,
    kind: DestinationKind,
}

/// What a destination carries. It decides the retention and other settings of a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DestinationKind {
    Events,
    Commands,
    Results,
    DeadLetters,
    /// Events that standbys and command-line tools hand to the leader, which alone publishes them.
    Inbox,
    /// Pages of commands that the leader has taken off their destination, while they wait.
    Backlog,
}

impl Destination {
    pub fn new(kind: DestinationKind, name: impl Into<Arc<str>>) -> Self {
        let name = name.into();
        Self { name, kind }
    }

    /// The name in the broker, such as `relay.events`.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn kind(&self) -> DestinationKind {
        self.kind
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name)
    }
}

/// The destinations that one bridge uses.
#[derive(Clone, Debug)]
pub struct Destinations {
    pub events: Destination,
    pub commands: Destination,
    pub results: Destination,
    pub dead_letters: Destination,
    pub inbox: Destination,
    /// Only a leader uses it, and it can do without.
    pub backlog: Destination,
}

impl Destinations {
    /// The default names.
    pub fn under(prefix: &str) -> Self {
        let named = |kind, name| Destination::new(kind, format!("{prefix}.{name}"));
        Self {
            events: named(DestinationKind::Events, "events"),
            commands: named(DestinationKind::Commands, "outbound"),
            results: named(DestinationKind::Results, "results"),
            dead_letters: named(DestinationKind::DeadLetters, "dead-letters"),
            inbox: named(DestinationKind::Inbox, "inbox"),
            backlog: named(DestinationKind::Backlog, "backlog"),
        }
    }

    /// All but the backlog.
    pub fn required(&self) -> Vec<Destination> {
        let Self { events, commands, results, dead_letters, inbox, backlog: _ } = self.clone();
        vec![events, commands, results, dead_letters, inbox]
    }

    pub fn all(&self) -> Vec<Destination> {
        [self.required(), vec![self.backlog.clone()]].concat()
    }
}
