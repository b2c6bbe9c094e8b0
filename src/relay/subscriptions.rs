//! Lists, registers and deletes an agent's webhooks.

use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::agent::Agent;
use super::call::Call;
use super::error::RelayError;
use super::response::RelayResponse;
use crate::config::Secret;
use crate::model::api::ApiVersion;

/// Some revisions of `after` have one receiver at this route, in place of a list.
const SINGLE: &str = "webhook";

#[derive(Debug, Deserialize, Serialize)]
pub struct WebhookSubscription {
    #[serde(default = "single_id")]
    pub id: String,
    #[serde(alias = "target_url")]
    pub url: String,
    #[serde(default = "active_by_default", alias = "is_active", alias = "enabled")]
    pub active: bool,
    /// `None`: every type.
    #[serde(alias = "subscribed_events")]
    pub events: Option<Vec<String>>,
    /// Whether Relay refuses the socket or poll while it exists.
    #[serde(skip)]
    pub stops_pull: bool,
}

impl WebhookSubscription {
    pub fn covers(&self, event_type: &str) -> bool {
        self.events.as_ref().is_none_or(|types| types.iter().any(|name| name == event_type))
    }

    /// Whether this is the single receiver of a revision that allows only one, so that registering
    /// another would replace it.
    pub fn is_single_receiver(&self) -> bool {
        self.id == SINGLE
    }
}

fn single_id() -> String {
    SINGLE.to_owned()
}

fn active_by_default() -> bool {
    true
}

#[derive(Deserialize)]
struct SubscriptionList {
    #[serde(default, alias = "webhooks")]
    subscriptions: Vec<WebhookSubscription>,
    webhook: Option<WebhookSubscription>,
}

impl Agent {
    pub async fn subscriptions(&self) -> Result<Vec<WebhookSubscription>, RelayError> {
        let list = Call::get(&["v1", self.api.profile().subscriptions]);
        let listed: SubscriptionList =
            match self.call_list_or_single(list, Call::get(&["v1", SINGLE])).await {
                Err(error) if error.is_not_found() && self.api_version() == ApiVersion::After => {
                    return Ok(Vec::new());
                }
                response => response?.json()?,
            };
        let even_inactive = self.api_version() == ApiVersion::Current;
        let all = listed.subscriptions.into_iter().chain(listed.webhook);
        let all = all.map(|subscription| WebhookSubscription {
            stops_pull: self.webhook_stops_pull() && (subscription.active || even_inactive),
            ..subscription
        });
        Ok(all.collect())
    }

    /// Every event type that Relay emits, if the API version lists them.
    pub async fn event_types(&self) -> Result<Option<Vec<String>>, RelayError> {
        #[derive(Deserialize)]
        struct EventTypes {
            events: Vec<String>,
        }

        if self.api_version() != ApiVersion::Current {
            return Ok(None);
        }
        let call = Call::get(&["v1", "webhook-events"]);
        Ok(Some(self.client.call(&call).await?.json::<EventTypes>()?.events))
    }

    /// Subscribes `url` to every event type. Relay shows the signing secret only this once, and not
    /// at all if this only changes the URL of its single receiver.
    pub async fn subscribe(
        &self,
        url: &str,
    ) -> Result<(WebhookSubscription, Option<Secret>), RelayError> {
        #[derive(Deserialize)]
        struct CreatedSubscription {
            signing_secret: Option<String>,
            webhook: Option<WebhookSubscription>,
        }

        let body = match self.event_types().await? {
            Some(types) => json!({"target_url": url, "subscribed_events": types}),
            None => json!({"url": url}),
        };
        let add = Call::post(&["v1", self.api.profile().subscriptions], &body);
        let set = Call::new(Method::PUT, &["v1", SINGLE]).json(&body);
        let response = self.call_list_or_single(add, set).await?;
        let created: CreatedSubscription = response.json()?;
        let subscription = created.webhook.map_or_else(|| response.json(), Ok)?;
        Ok((subscription, created.signing_secret.map(Secret::new)))
    }

    pub async fn unsubscribe(&self, id: &str) -> Result<(), RelayError> {
        let path: &[&str] = match id {
            SINGLE => &["v1", SINGLE],
            _ => &["v1", self.api.profile().subscriptions, id],
        };
        self.client.call(&Call::new(Method::DELETE, path)).await.map(drop)
    }

    /// Calls the list route, or the single receiver's route on a revision that has no list.
    async fn call_list_or_single(
        &self,
        on_list: Call,
        on_single: Call,
    ) -> Result<RelayResponse, RelayError> {
        match self.client.call(&on_list).await {
            Err(error) if error.is_not_found() && self.api_version() == ApiVersion::After => {
                self.client.call(&on_single).await
            }
            response => response,
        }
    }
}
