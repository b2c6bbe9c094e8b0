//! From a new connection to a broker that is ready for use.

use std::sync::Arc;

use async_trait::async_trait;

use super::blobs::BlobStorage;
use super::consume::Consumer;
use super::dead_letters::DeadLetterStore;
use super::error::{BrokerError, Result};
use super::lease::Election;
use super::log::Observer;
use super::publish::Publisher;
use super::state::StateStore;
use crate::model::destination::Destination;
use crate::util::problem::Problem;

/// Opens connections to one broker.
#[async_trait]
pub trait Connector: Send + Sync {
    async fn connect(&self) -> Result<Box<dyn Connection>>;
}

/// A connection that has not been prepared. Dropping it closes it.
#[async_trait]
pub trait Connection: Send + Sync {
    /// Checks destinations, settings and permissions. Changes and consumes nothing.
    async fn inspect(&self, destinations: &[Destination]) -> Result<Vec<Check>>;

    /// Creates the missing destinations, or with `broker.create = false` fails on them. Overrules
    /// no setting of those that exist. Safe to run from several processes at once.
    async fn prepare(self: Box<Self>, destinations: &[Destination]) -> Result<Prepared>;
}

pub struct Prepared {
    /// Serves the destinations that were prepared, and fails on any other.
    pub broker: Arc<dyn Broker>,
    /// Settings of existing destinations that break a guarantee.
    pub warnings: Vec<Problem>,
}

/// One line of `check`: what was looked at, and what was found.
#[derive(Debug)]
pub struct Check {
    pub subject: String,
    pub outcome: std::result::Result<String, Problem>,
}

impl Check {
    /// A failure that someone has to act on is a finding. Any other ends the inspection.
    pub fn of(subject: String, outcome: Result<String>) -> Result<Self> {
        let outcome = match outcome {
            Ok(found) => Ok(found),
            Err(BrokerError::Setup(problem)) => Err(problem),
            Err(other) => return Err(other),
        };
        Ok(Self { subject, outcome })
    }
}

#[async_trait]
pub trait Lifecycle: Send + Sync {
    /// Resolves when the adapter learns that the connection has failed, even while idle.
    async fn failed(&self) -> BrokerError;

    /// Closes within a second, whatever state the broker is in. Writes that have not left the
    /// process never will, and every open call fails.
    async fn close(&self);
}

/// All that an adapter implements.
pub trait Broker:
    Publisher + Consumer + Observer + DeadLetterStore + BlobStorage + Election + StateStore + Lifecycle
{
}

impl<T> Broker for T where
    T: Publisher
        + Consumer
        + Observer
        + DeadLetterStore
        + BlobStorage
        + Election
        + StateStore
        + Lifecycle
{
}
