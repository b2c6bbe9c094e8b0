//! Listing, registering and deleting an agent's webhooks.

use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::client::{Answer, Call};
use super::{Agent, RelayError};
use crate::config::{Generation, Secret};

/// Some revisions of `after` have one receiver at this route, in place of a list.
const SINGLE: &str = "webhook";

#[derive(Debug, Deserialize, Serialize)]
pub struct Subscription {
    #[serde(default = "single")]
    pub id: String,
    #[serde(alias = "target_url")]
    pub url: String,
    #[serde(default = "yes", alias = "is_active", alias = "enabled")]
    pub active: bool,
    /// `None`: every type.
    #[serde(alias = "subscribed_events")]
    pub events: Option<Vec<String>>,
    /// Whether Relay refuses the socket or poll while it exists.
    #[serde(skip)]
    pub stops_pull: bool,
}

impl Subscription {
    pub fn covers(&self, event_type: &str) -> bool {
        (self.events.as_ref()).is_none_or(|types| types.iter().any(|name| name == event_type))
    }

    /// Whether a registration would replace it.
    pub fn is_the_only_one_allowed(&self) -> bool {
        self.id == SINGLE
    }
}

fn single() -> String {
    SINGLE.to_owned()
}

fn yes() -> bool {
    true
}

#[derive(Deserialize)]
struct Listed {
    #[serde(default, alias = "webhooks")]
    subscriptions: Vec<Subscription>,
    webhook: Option<Subscription>,
}

impl Agent {
    pub async fn subscriptions(&self) -> Result<Vec<Subscription>, RelayError> {
        let list = Call::get(&["v1", self.api.traits().subscriptions]);
        let listed: Listed = match self.call_either(list, Call::get(&["v1", SINGLE])).await {
            Err(error) if error.is_not_found() && self.generation() == Generation::After => {
                return Ok(Vec::new());
            }
            answer => answer?.json()?,
        };
        let even_inactive = self.generation() == Generation::Current;
        let all = listed.subscriptions.into_iter().chain(listed.webhook);
        let judged = all.map(|subscription| Subscription {
            stops_pull: self.webhook_stops_pull() && (subscription.active || even_inactive),
            ..subscription
        });
        Ok(judged.collect())
    }

    /// Every type that Relay raises, where the generation lists them.
    pub async fn event_types(&self) -> Result<Option<Vec<String>>, RelayError> {
        #[derive(Deserialize)]
        struct Types {
            events: Vec<String>,
        }

        if self.generation() != Generation::Current {
            return Ok(None);
        }
        let call = Call::get(&["v1", "webhook-events"]);
        Ok(Some(self.client.call(&call).await?.json::<Types>()?.events))
    }

    /// Subscribes `url` to every event type. Relay shows the signing secret only this once, and
    /// not at all where this changes the URL of its one receiver.
    pub async fn subscribe(&self, url: &str) -> Result<(Subscription, Option<Secret>), RelayError> {
        #[derive(Deserialize)]
        struct Created {
            signing_secret: Option<String>,
            webhook: Option<Subscription>,
        }

        let body = match self.event_types().await? {
            Some(types) => json!({"target_url": url, "subscribed_events": types}),
            None => json!({"url": url}),
        };
        let add = Call::post(&["v1", self.api.traits().subscriptions], &body);
        let set = Call::new(Method::PUT, &["v1", SINGLE]).json(&body);
        let answer = self.call_either(add, set).await?;
        let created: Created = answer.json()?;
        let subscription = created.webhook.map_or_else(|| answer.json(), Ok)?;
        Ok((subscription, created.signing_secret.map(Secret::new)))
    }

    pub async fn unsubscribe(&self, id: &str) -> Result<(), RelayError> {
        let path: &[&str] = match id {
            SINGLE => &["v1", SINGLE],
            _ => &["v1", self.api.traits().subscriptions, id],
        };
        self.client
            .call(&Call::new(Method::DELETE, path))
            .await
            .map(drop)
    }

    async fn call_either(&self, on_list: Call, on_single: Call) -> Result<Answer, RelayError> {
        match self.client.call(&on_list).await {
            Err(error) if error.is_not_found() && self.generation() == Generation::After => {
                self.client.call(&on_single).await
            }
            answer => answer,
        }
    }
}
