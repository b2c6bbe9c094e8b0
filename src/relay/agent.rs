//! One agent at Relay, whichever generation serves it.

use serde::Deserialize;
use serde_json::value::RawValue;
use tokio_util::sync::CancellationToken;

use super::client::{Call, Client, Relay};
use super::generation::{self, Api, Key, Rates};
use super::{AnswerRoom, ErrorKind, RelayError, poll, request, socket};
use crate::command::{Action, Failure, Id};
use crate::config::{AgentConfig, Generation, Transport};
use crate::json::Loose;
use crate::problem::Problem;
use crate::source::{Sink, SourceError};

pub struct Agent {
    pub id: String,
    pub handle: Option<String>,
    pub transport: Transport,
    pub(super) client: Client,
    pub(super) api: Box<dyn Api>,
}

/// What Relay said to a command's request.
#[derive(Default)]
pub struct Outcome {
    pub message_ids: Vec<String>,
    pub conversation_id: Option<String>,
    pub response: Option<Box<RawValue>>,
    /// What `response` takes of the budget.
    pub room: Option<AnswerRoom>,
}

impl Outcome {
    /// Takes in the outcome of the same command's next request.
    pub fn add(&mut self, next: Self) {
        self.message_ids.extend(next.message_ids);
        (self.conversation_id, self.response) = (next.conversation_id, next.response);
        self.room = next.room;
    }
}

impl Agent {
    /// Finds out who the token stands for. Changes nothing at Relay.
    pub async fn identify(relay: &Relay, config: &AgentConfig) -> Result<Self, RelayError> {
        let client = relay.client(&config.token)?;
        let (api, identity) = generation::probe(&client, config.api).await?;
        Ok(Self {
            id: identity.id,
            handle: identity.handle,
            transport: config.transport.unwrap_or(api.traits().pull),
            client,
            api,
        })
    }

    /// Fails if Relay will not deliver events by this agent's transport. Takes no event.
    pub async fn check_transport(&self) -> Result<(), RelayError> {
        let traits = self.api.traits();
        if self.transport == Transport::Webhook {
            return Ok(());
        }
        if self.transport != traits.pull {
            let (api, transport) = (traits.generation.name(), self.transport.name());
            return Err(RelayError::Setup(Problem::new(
                format!("Relay serves the `{api}` API, which has no `{transport}` transport"),
                format!(
                    "Set `relay.transport` to `auto` or `{}`.",
                    traits.pull.name()
                ),
            )));
        }
        if !traits.webhook_stops_pull {
            return Ok(());
        }
        match self.subscriptions().await {
            Ok(webhooks) if webhooks.iter().any(|webhook| webhook.stops_pull) => {
                Err(RelayError::webhook_in_the_way())
            }
            Err(error) if error.kind() == ErrorKind::Passing => Err(error),
            // Without the list, the socket or poll will find out.
            Ok(_) | Err(_) => Ok(()),
        }
    }

    pub fn generation(&self) -> Generation {
        self.api.traits().generation
    }

    /// Whether registering a webhook takes events away from a socket or poll.
    pub fn webhook_stops_pull(&self) -> bool {
        self.api.traits().webhook_stops_pull
    }

    /// Feeds `sink` from the socket or poll. On `stop`, acknowledges what is in flight and returns.
    pub async fn pull(&self, sink: &dyn Sink, stop: &CancellationToken) -> Result<(), SourceError> {
        match self.generation() {
            Generation::Current => socket::run(&self.client, sink, stop).await,
            Generation::Cursor => poll::run(&self.client, poll::Style::Cursor, sink, stop).await,
            Generation::After => poll::run(&self.client, poll::Style::After, sink, stop).await,
        }
    }

    /// The requests that perform `action`, in order. The same key gives the same requests.
    pub fn plan(&self, action: &Action, key: &str) -> Result<Vec<Call>, Failure> {
        let key = Key {
            base: key,
            agent_id: &self.id,
        };
        let call = match action {
            Action::Send(send) => return self.api.send(send, &key),
            Action::React(reaction) => self.api.react(reaction)?,
            Action::Typing {
                conversation,
                started,
                invocation_id,
            } => (self.api).typing(conversation.as_str(), *started, invocation_id.as_deref()),
            Action::Read {
                conversation,
                message,
            } => (self.api).read(conversation.as_str(), message.as_ref().map(Id::as_str))?,
            Action::Request(request) => request::call(&*self.api, request, &key)?,
        };
        Ok(vec![call])
    }

    pub fn rates(&self, action: &Action) -> Rates {
        self.api.rates(action)
    }

    /// Makes one call of `action`'s plan. The answer itself is kept only if there is `room` for it.
    pub async fn perform(
        &self,
        action: &Action,
        call: &Call,
        mut room: Option<AnswerRoom>,
    ) -> Result<Outcome, RelayError> {
        let answer = match &mut room {
            Some(room) => Box::pin(self.client.call_in(call, room)).await?,
            None => self.client.call(call).await?,
        };
        Ok(match action {
            Action::Send(_) => answer.json::<Sent>()?.into(),
            _ if answer.body.is_empty() => Outcome::default(),
            _ => Outcome {
                response: Some(answer.into_json()?).filter(|_| room.is_some()),
                room,
                ..Outcome::default()
            },
        })
    }
}

/// A send's answer, in any of the shapes that it has had.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Sent<'a> {
    id: Loose<'a>,
    chat_id: Loose<'a>,
    message_id: Loose<'a>,
    message: Loose<'a>,
    messages: Loose<'a>,
}

impl From<Sent<'_>> for Outcome {
    fn from(sent: Sent<'_>) -> Self {
        let messages = sent.messages.read().unwrap_or_else(|| vec![sent.message]);
        let ids = messages
            .into_iter()
            .filter_map(|message| message.object::<Sent>().id.text());
        let mut message_ids: Vec<String> = ids.collect();
        if message_ids.is_empty() {
            message_ids.extend(sent.message_id.text());
        }
        Self {
            message_ids,
            conversation_id: sent.chat_id.text(),
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn message_ids_are_read_from_every_shape_of_answer() {
        for (answer, ids) in [
            (r#"{"chat_id":"c","message":{"id":"a"}}"#, &["a"][..]),
            (
                r#"{"messages":[{"id":"a"},{"id":"b"}],"message_id":"a"}"#,
                &["a", "b"],
            ),
            (r#"{"message_id":"a"}"#, &["a"]),
        ] {
            let sent: Sent = serde_json::from_str(answer).unwrap();
            assert_eq!(Outcome::from(sent).message_ids, ids);
        }
    }
}
