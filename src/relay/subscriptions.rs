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

    /// Subscribes `url` to every event type. Relay shows the signing secret only this once.
    pub async fn subscribe(&self, url: &str) -> Result<(Subscription, Secret), RelayError> {
        #[derive(Deserialize)]
        struct Types {
            events: Vec<String>,
        }
        #[derive(Deserialize)]
        struct Created {
            signing_secret: String,
            webhook: Option<Subscription>,
        }

        let body = if self.generation() == Generation::Current {
            let types = self
                .client
                .call(&Call::get(&["v1", "webhook-events"]))
                .await?;
            json!({"target_url": url, "subscribed_events": types.json::<Types>()?.events})
        } else {
            json!({"url": url})
        };
        let add = Call::post(&["v1", self.api.traits().subscriptions], &body);
        let set = Call::new(Method::PUT, &["v1", SINGLE]).json(&body);
        let answer = self.call_either(add, set).await?;
        let created: Created = answer.json()?;
        let subscription = created.webhook.map_or_else(|| answer.json(), Ok)?;
        Ok((subscription, Secret::new(created.signing_secret)))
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
