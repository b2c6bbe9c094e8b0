//! How a broker fails.

use std::fmt::Display;

use crate::config::{BrokerConfig, Purpose};
use crate::util::problem::Problem;

pub type Result<T> = std::result::Result<T, BrokerError>;

/// The three kinds of failure, as a broker reports them. None holds a secret or a body.
#[derive(Clone, Debug, thiserror::Error)]
pub enum BrokerError {
    /// Down, blocked or too slow: a later session may work.
    #[error("the broker is unavailable: {0}")]
    Unavailable(String),
    /// This one message can never be stored here.
    #[error("the broker refuses the message: {0}")]
    Refused(String),
    /// Wrong credentials, a missing permission or destination: someone has to act.
    #[error(transparent)]
    Setup(Problem),
}

impl BrokerError {
    pub fn unavailable(cause: impl Display) -> Self {
        Self::Unavailable(cause.to_string())
    }

    pub fn setup(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Setup(Problem::new(cause, fix))
    }

    pub fn not_holder() -> Self {
        Self::unavailable("this replica does not hold the lease")
    }

    /// A destination is missing, and may not be created. `fix` is the advice for `run`.
    pub fn missing(
        config: &BrokerConfig,
        cause: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        match config.purpose {
            Purpose::Bridge => Self::setup(cause, fix),
            Purpose::PublishCommands | Purpose::OtherTool => Self::setup(
                cause,
                "Check `--broker` and `--prefix`. Only `run` creates destinations.",
            ),
        }
    }

    pub fn problem(&self) -> Problem {
        match self {
            Self::Setup(problem) => problem.clone(),
            Self::Unavailable(_) => Problem::new(
                self.to_string(),
                "Check that the broker is running and reachable at `broker.url`.",
            ),
            Self::Refused(_) => {
                Problem::new(self.to_string(), "Raise the destination's message size limit.")
            }
        }
    }
}
