//! One agent at Relay, on whichever API version serves it.

use serde::Deserialize;
use serde_json::value::RawValue;
use tokio_util::sync::CancellationToken;

use super::api::{self, Api, IdempotencyKey, Rates};
use super::call::Call;
use super::client::{AgentClient, Relay};
use super::error::{ErrorKind, RelayError};
use super::poll::{self, PollStyle};
use super::response_budget::ResponsePermit;
use super::source::{Sink, SourceError};
use super::{request_command, socket};
use crate::config::AgentConfig;
use crate::model::api::{ApiVersion, Transport};
use crate::model::command::{Action, Failure, PathSegment};
use crate::util::json::Loose;
use crate::util::problem::Problem;

pub struct Agent {
    pub id: String,
    pub handle: Option<String>,
    pub transport: Transport,
    pub(super) client: AgentClient,
    pub(super) api: Box<dyn Api>,
}

/// Relay's response to a command.
#[derive(Default)]
pub struct CommandResponse {
    pub message_ids: Vec<String>,
    pub conversation_id: Option<String>,
    pub response: Option<Box<RawValue>>,
    /// The share of the response budget that `response` takes.
    pub response_permit: Option<ResponsePermit>,
}

impl CommandResponse {
    /// Merges in the outcome of the same command's next call.
    pub fn add(&mut self, next: Self) {
        self.message_ids.extend(next.message_ids);
        (self.conversation_id, self.response) = (next.conversation_id, next.response);
        self.response_permit = next.response_permit;
    }
}

impl Agent {
    /// Finds the token's agent and API version. Changes nothing at Relay.
    pub async fn identify(relay: &Relay, config: &AgentConfig) -> Result<Self, RelayError> {
        let client = relay.client(&config.token)?;
        let (api, identity) = api::probe(&client, config.api).await?;
        Ok(Self {
            id: identity.id,
            handle: identity.handle,
            transport: config.transport.unwrap_or(api.profile().transport),
            client,
            api,
        })
    }

    /// Fails if Relay will not deliver events by this agent's transport. Consumes no event.
    pub async fn check_transport(&self) -> Result<(), RelayError> {
        let profile = self.api.profile();
        if self.transport == Transport::Webhook {
            return Ok(());
        }
        if self.transport != profile.transport {
            let (api, transport) = (profile.version.name(), self.transport.name());
            return Err(RelayError::Setup(Problem::new(
                format!("Relay serves the `{api}` API, which has no `{transport}` transport"),
                format!("Set `relay.transport` to `auto` or `{}`.", profile.transport.name()),
            )));
        }
        if !profile.webhook_stops_pull {
            return Ok(());
        }
        match self.subscriptions().await {
            Ok(webhooks) if webhooks.iter().any(|webhook| webhook.stops_pull) => {
                Err(RelayError::webhook_in_the_way())
            }
            Err(error) if error.kind() == ErrorKind::Transient => Err(error),
            // If the list cannot be read, the socket or poll will report a webhook in the way.
            Ok(_) | Err(_) => Ok(()),
        }
    }

    pub fn api_version(&self) -> ApiVersion {
        self.api.profile().version
    }

    /// Whether registering a webhook takes events away from a socket or poll.
    pub fn webhook_stops_pull(&self) -> bool {
        self.api.profile().webhook_stops_pull
    }

    /// Feeds `sink` from the socket or poll. On `stop`, acknowledges what is in flight and returns.
    pub async fn pull(&self, sink: &dyn Sink, stop: &CancellationToken) -> Result<(), SourceError> {
        match self.api_version() {
            // Boxed, or every idle poll's future would be as large as a socket's.
            ApiVersion::Current => Box::pin(socket::run(&self.client, sink, stop)).await,
            ApiVersion::Cursor => poll::run(&self.client, PollStyle::Cursor, sink, stop).await,
            ApiVersion::After => poll::run(&self.client, PollStyle::After, sink, stop).await,
        }
    }

    /// The calls that perform `action`, in order. The same key gives the same calls.
    pub fn plan(&self, action: &Action, key: &str) -> Result<Vec<Call>, Failure> {
        let key = IdempotencyKey { base: key, agent_id: &self.id };
        let call = match action {
            Action::Send(send) => return self.api.send(send, &key),
            Action::React(reaction) => self.api.react(reaction)?,
            Action::Typing { conversation, started, invocation_id } => {
                self.api.typing(conversation.as_str(), *started, invocation_id.as_deref())
            }
            Action::Read { conversation, message } => {
                self.api.read(conversation.as_str(), message.as_ref().map(PathSegment::as_str))?
            }
            Action::Request(request) => request_command::call(&*self.api, request, &key)?,
            Action::Control(_) => return Ok(Vec::new()),
        };
        Ok(vec![call])
    }

    pub fn rates(&self, action: &Action) -> Rates {
        self.api.rates(action)
    }

    /// Makes one call of `action`'s plan. The response body is kept only if `room` is given.
    pub async fn perform(
        &self,
        action: &Action,
        call: &Call,
        mut response_permit: Option<ResponsePermit>,
    ) -> Result<CommandResponse, RelayError> {
        let response = match &mut response_permit {
            Some(response_permit) => {
                Box::pin(self.client.call_budgeted(call, response_permit)).await?
            }
            None => self.client.call(call).await?,
        };
        Ok(match action {
            Action::Send(_) => response.json::<SendResponse>()?.into(),
            _ if response.body.is_empty() => CommandResponse::default(),
            _ => CommandResponse {
                response: Some(response.into_json()?).filter(|_| response_permit.is_some()),
                response_permit,
                ..CommandResponse::default()
            },
        })
    }
}

/// The response to a send, in the shape of any API version.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct SendResponse<'a> {
    id: Loose<'a>,
    chat_id: Loose<'a>,
    message_id: Loose<'a>,
    message: Loose<'a>,
    messages: Loose<'a>,
}

impl From<SendResponse<'_>> for CommandResponse {
    fn from(sent: SendResponse<'_>) -> Self {
        let messages = sent.messages.read().unwrap_or_else(|| vec![sent.message]);
        let ids =
            messages.into_iter().filter_map(|message| message.object::<SendResponse>().id.text());
        let mut message_ids: Vec<String> = ids.collect();
        if message_ids.is_empty() {
            message_ids.extend(sent.message_id.text());
        }
        Self { message_ids, conversation_id: sent.chat_id.text(), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn message_ids_are_read_from_every_shape_of_answer() {
        for (response, ids) in [
            (r#"{"chat_id":"c","message":{"id":"a"}}"#, &["a"][..]),
            (r#"{"messages":[{"id":"a"},{"id":"b"}],"message_id":"a"}"#, &["a", "b"]),
            (r#"{"message_id":"a"}"#, &["a"]),
        ] {
            let sent: SendResponse = serde_json::from_str(response).unwrap();
            assert_eq!(CommandResponse::from(sent).message_ids, ids);
        }
    }
}
