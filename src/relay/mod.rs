//! The client of Relay's API. What differs between API versions is in `api`.

mod agent;
mod api;
mod call;
mod client;
mod error;
mod history;
mod in_process;
mod poll;
mod pool;
mod request_command;
mod response;
mod response_budget;
mod retry_delays;
mod socket;
pub mod source;
mod subscriptions;
mod text_splitting;
pub mod webhook;

pub use self::agent::{Agent, CommandResponse};
pub use self::api::{Rate, Rates};
pub use self::call::Call;
pub use self::client::Relay;
pub use self::error::{ErrorKind, RelayError};
pub use self::history::{Chat, Direction, History, HistoryMessage, Throttle};
pub use self::response_budget::{ResponseBudget, ResponsePermit};
pub use self::retry_delays::RetryDelays;
pub use self::subscriptions::WebhookSubscription;
