//! A command-line tool's session with the broker.

use super::Failure;
use crate::broker::{self, BrokerError, Result, Session};
use crate::config::BrokerConfig;

/// What a tool does in its session.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    PublishCommands,
    Other,
}

/// Opens a prepared session, which the caller closes. It creates nothing: under a mistyped
/// prefix, a tool would wait for ever on destinations that no bridge serves.
pub async fn open(config: &BrokerConfig, purpose: Purpose) -> Result<Session> {
    let config = BrokerConfig {
        create: false,
        needs_command_route: purpose == Purpose::PublishCommands,
        ..config.clone()
    };
    let session = Session::new(broker::connect(&config).await?);
    if let Err(mut error) = session.call(session.broker().prepare()).await {
        session.broker().close().await;
        // An adapter's advice for a missing destination is meant for `run`.
        if let BrokerError::Setup(problem) = &mut error
            && problem.to_string().contains("`broker.create")
        {
            problem.fix =
                "Check `--broker` and `--prefix`. Only `run` creates destinations.".into();
        }
        return Err(error);
    }
    Ok(session)
}

/// Runs `work` in a session, and closes that whatever the outcome.
pub async fn with_session<T>(
    config: &BrokerConfig,
    purpose: Purpose,
    work: impl AsyncFnOnce(&Session) -> std::result::Result<T, Failure>,
) -> std::result::Result<T, Failure> {
    let session = open(config, purpose)
        .await
        .map_err(|error| failure(&error))?;
    let outcome = work(&session).await;
    session.broker().close().await;
    outcome
}

/// The error, with what to do about it.
pub fn failure(error: &BrokerError) -> Failure {
    Failure::Running(error.problem().to_string())
}
