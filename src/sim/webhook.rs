//! An agent's webhook subscriptions.

use std::sync::Arc;

use url::Url;

use super::{
    Agent, api::stream::Order, courier::Deliveries, ids::Millis, signing::Secret, state::State,
};

/// A well-formed signing secret, for when any will do.
pub const WEBHOOK_SECRET: &str = "whsec_cmVsYXktYnJpZGdlIHNpbXVsYXRvciBzZWNyZXQgMDE=";

/// A webhook target. Dropping this handle leaves it in place.
#[derive(Clone)]
pub struct Webhook {
    agent: Agent,
    id: Arc<str>,
}

#[derive(Debug, thiserror::Error)]
pub enum WebhookError {
    #[error("a webhook secret is `whsec_` followed by standard base64")]
    Secret,
    #[error("the simulator delivers webhooks to http:// URLs only, and needs at least one")]
    Url,
}

#[derive(Default)]
pub struct Webhooks {
    pub subscriptions: Vec<Subscription>,
    pub deliveries: Deliveries,
}

pub struct Subscription {
    pub id: Arc<str>,
    /// As registered.
    pub url: String,
    /// Where requests go, in turn. With none, every attempt fails.
    pub targets: Vec<Url>,
    /// Newest first; each one signs.
    pub secrets: Arc<[Secret]>,
    /// `None` is every type.
    pub event_types: Option<Vec<String>>,
    pub active: bool,
    pub created_at: Millis,
}

impl Agent {
    /// Subscribes `url` to every event type. Pending events move to it, and sockets get 4410.
    pub fn add_webhook(&self, url: &str, secret: &str) -> Result<Webhook, WebhookError> {
        self.add_balanced_webhook(&[url], secret)
    }

    /// One subscription behind a load balancer: each attempt goes to the next of `urls`.
    pub fn add_balanced_webhook(
        &self,
        urls: &[impl AsRef<str>],
        secret: &str,
    ) -> Result<Webhook, WebhookError> {
        let (targets, secret) = (parse_targets(urls)?, Secret::parse(secret)?);
        let url = targets.first().ok_or(WebhookError::Url)?.to_string();
        let id = self.update(|state| state.subscribe(url, targets, secret, None));
        Ok(Webhook {
            agent: self.clone(),
            id,
        })
    }
}

fn parse_targets(urls: &[impl AsRef<str>]) -> Result<Vec<Url>, WebhookError> {
    let parse = |url: &str| Url::parse(url).ok().filter(|url| url.scheme() == "http");
    urls.iter()
        .map(|url| parse(url.as_ref()).ok_or(WebhookError::Url))
        .collect()
}

impl Webhook {
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Changes the load balancer's targets. With none, attempts fail and are retried.
    pub fn set_urls(&self, urls: &[impl AsRef<str>]) -> Result<(), WebhookError> {
        let targets = parse_targets(urls)?;
        self.agent.update(|state| {
            state
                .webhooks
                .find(&self.id)
                .map(|found| found.targets = targets)
        });
        Ok(())
    }

    /// Signs with each of these from now on.
    pub fn set_secrets(&self, secrets: &[&str]) -> Result<(), WebhookError> {
        let secrets = secrets
            .iter()
            .map(|secret| Secret::parse(secret))
            .collect::<Result<_, _>>()?;
        self.agent.update(|state| {
            state
                .webhooks
                .find(&self.id)
                .map(|found| found.secrets = secrets)
        });
        Ok(())
    }

    /// Deletes the subscription. After the last one, pending events go back to socket or poll.
    pub fn remove(&self) {
        self.agent.update(|state| state.unsubscribe(&self.id));
    }
}

impl Webhooks {
    pub fn find(&mut self, id: &str) -> Option<&mut Subscription> {
        self.subscriptions
            .iter_mut()
            .find(|subscription| &*subscription.id == id)
    }

    pub fn enabled(&self) -> usize {
        self.subscriptions
            .iter()
            .filter(|subscription| subscription.active)
            .count()
    }
}

impl State {
    pub fn subscribe(
        &mut self,
        url: String,
        targets: Vec<Url>,
        secret: Secret,
        event_types: Option<Vec<String>>,
    ) -> Arc<str> {
        let id = self.mint("whk");
        self.webhooks.subscriptions.push(Subscription {
            id: id.clone(),
            url,
            targets,
            secrets: [secret].into(),
            event_types,
            active: true,
            created_at: Millis::now(),
        });
        self.dismiss_sockets(&Order::Close(4410));
        self.reroute();
        id
    }

    pub fn unsubscribe(&mut self, id: &str) {
        if self.webhooks.find(id).is_some() {
            self.webhooks
                .subscriptions
                .retain(|subscription| &*subscription.id != id);
            self.reroute();
        }
    }
}
