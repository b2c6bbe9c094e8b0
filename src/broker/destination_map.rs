//! What an adapter keeps for each prepared destination.

use super::error::{BrokerError, Result};
use crate::model::destination::Destination;

pub struct DestinationMap<T>(foldhash::HashMap<Destination, T>);

impl<T> DestinationMap<T> {
    /// Fails on a destination that was not given to `prepare`.
    pub fn get(&self, destination: &Destination) -> Result<&T> {
        let unknown = || BrokerError::unavailable(format!("{destination} is not in use here"));
        self.0.get(destination).ok_or_else(unknown)
    }

    /// In no particular order.
    #[cfg(any(feature = "rabbitmq", feature = "sqlite"))]
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.values()
    }
}

impl<T> FromIterator<(Destination, T)> for DestinationMap<T> {
    fn from_iter<I: IntoIterator<Item = (Destination, T)>>(entries: I) -> Self {
        Self(entries.into_iter().collect())
    }
}
