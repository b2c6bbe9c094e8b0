//! Finds which API version Relay serves, and which agent a token belongs to.

use http::StatusCode;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::adapter::Api;
use super::version_after::AfterApi;
use super::version_current::{self, CurrentApi};
use super::version_cursor::CursorApi;
use crate::model::api::ApiVersion;
use crate::relay::call::Call;
use crate::relay::client::AgentClient;
use crate::relay::error::{ErrorKind, RelayError};
use crate::util::problem::Problem;

#[derive(Debug, Deserialize)]
pub struct AgentIdentity {
    pub id: String,
    pub handle: Option<String>,
}

/// Finds the API version, unless it is `known`, and the agent. It never asks for real events: that
/// would evict a running consumer, or mark messages as delivered.
pub async fn probe(
    client: &AgentClient,
    known: Option<ApiVersion>,
) -> Result<(Box<dyn Api>, AgentIdentity), RelayError> {
    let is_current = match known {
        Some(version) => version == ApiVersion::Current,
        None => exists(client, &["v1", version_current::PROFILE.subscriptions]).await?,
    };
    if is_current {
        return Ok((Box::new(CurrentApi), current_identity(client).await?));
    }
    let identity = older_identity(client).await?;
    let is_after = match known {
        Some(version) => version == ApiVersion::After,
        None => polls_without_a_timeout(client).await?,
    };
    let api: Box<dyn Api> = match is_after {
        true if exists(client, &["v1", "chats"]).await? => Box::new(AfterApi::Chats),
        true => Box::new(AfterApi::Conversations),
        false => Box::new(CursorApi),
    };
    Ok((api, identity))
}

async fn exists(client: &AgentClient, path: &[&str]) -> Result<bool, RelayError> {
    match client.call(&Call::get(path)).await {
        Ok(response) => response.json().map(|_: &RawValue| true),
        Err(error) if error.is_not_found() => Ok(false),
        Err(error) => Err(error),
    }
}

/// Tells `after` from `cursor` by a poll far past the end of the log. `after` gives an empty page.
/// `cursor` refuses, because it requires a `timeout`.
async fn polls_without_a_timeout(client: &AgentClient) -> Result<bool, RelayError> {
    let far_ahead = Call::get(&["v1", "events"]).query("after", "2147483647");
    let response = match client.call(&far_ahead).await {
        Ok(response) => response,
        Err(error) if error.kind() != ErrorKind::Permanent => return Err(error),
        Err(error) if error.status() == Some(StatusCode::FORBIDDEN) => return Err(error),
        Err(_) => return Ok(false),
    };
    match response.json::<serde_json::Value>()?.get("latest") {
        Some(_) => Ok(true),
        // A wrong guess would silently double sends.
        None => Err(RelayError::Setup(Problem::new(
            "Relay's answers fit neither the `cursor` nor the `after` API",
            "Set `relay.api`.",
        ))),
    }
}

async fn current_identity(client: &AgentClient) -> Result<AgentIdentity, RelayError> {
    #[derive(Deserialize)]
    struct ContactCards {
        contact_cards: [ContactCard; 1],
    }
    #[derive(Deserialize)]
    struct ContactCard {
        handle: String,
    }

    match client.call(&Call::get(&["v1", "me"])).await {
        // Early revisions tell an agent only its handle.
        Err(error) if error.is_not_found() => {
            let cards: ContactCards =
                client.call(&Call::get(&["v1", "contact_card"])).await?.json()?;
            let [ContactCard { handle }] = cards.contact_cards;
            Ok(AgentIdentity { id: handle.clone(), handle: Some(handle) })
        }
        response => response?.json(),
    }
}

/// On `cursor` and `after`.
async fn older_identity(client: &AgentClient) -> Result<AgentIdentity, RelayError> {
    #[derive(Deserialize)]
    struct MeResponse {
        agent: AgentIdentity,
    }

    let me: MeResponse = client.call(&Call::get(&["v1", "agents", "me"])).await?.json()?;
    Ok(me.agent)
}
