//! Opens a command-line tool's session with the broker.

use super::CliError;
use crate::broker::{BrokerError, ConfiguredConnector, Session};
use crate::config::{BrokerConfig, Purpose};

/// Opens a session, which the caller closes. It creates no destination: under a mistyped prefix,
/// a tool would wait for ever on destinations that no bridge serves.
pub async fn open(config: &BrokerConfig, purpose: Purpose) -> Result<Session, BrokerError> {
    let connector = ConfiguredConnector(BrokerConfig { create: false, purpose, ..config.clone() });
    let (session, _warnings) = Session::open(&connector, &config.destinations.required()).await?;
    Ok(session)
}

/// Runs `work` in a session, and closes the session whatever the outcome.
pub async fn with_session<T>(
    config: &BrokerConfig,
    purpose: Purpose,
    work: impl AsyncFnOnce(&Session) -> Result<T, CliError>,
) -> Result<T, CliError> {
    let session = open(config, purpose).await?;
    let outcome = work(&session).await;
    session.close().await;
    outcome
}
