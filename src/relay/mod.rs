//! All that knows Relay's wire. What differs between API generations is in `generation`.

mod agent;
mod answer_budget;
mod client;
mod error;
mod generation;
mod history;
mod poll;
mod pool;
mod request;
mod retries;
mod socket;
mod subscriptions;
mod text;
pub mod webhook;

pub use self::agent::{Agent, Outcome};
pub use self::answer_budget::{AnswerBudget, AnswerRoom};
pub use self::client::{Call, Relay};
pub use self::error::{ErrorKind, Refusal, RelayError};
pub use self::generation::{Rate, Rates};
pub use self::history::{Chat, Direction, History, HistoryMessage, Throttle};
pub use self::retries::Retries;
pub use self::subscriptions::Subscription;
