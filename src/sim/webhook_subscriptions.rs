//! Adds, changes and removes an agent's webhook subscriptions.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, StatusCode};
use url::Url;

use super::agent::Agent;
use super::ids::Millis;
use super::signing::{SigningSecret, WebhookError};
use super::state::AgentState;
use super::state::sockets::SocketCommand;
use super::state::webhooks::{DeliveryTarget, StoredSubscription};

/// A well-formed signing secret, for when any will do.
pub const WEBHOOK_SECRET: &str = "whsec_cmVsYXktYnJpZGdlIHNpbXVsYXRvciBzZWNyZXQgMDE=";

/// A webhook target. Dropping this handle leaves it in place.
#[derive(Clone)]
pub struct Webhook {
    agent: Agent,
    id: Arc<str>,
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
        let url = urls.first().ok_or(WebhookError::Url)?;
        self.subscribe(url.as_ref(), parse_targets(urls)?, secret)
    }

    /// Like [`add_webhook`](Self::add_webhook), with a function in place of a server. `handler` gets
    /// each request for `path`, and gives the status, or `None` for a failed connection.
    pub fn add_webhook_handler<F>(
        &self,
        path: &str,
        secret: &str,
        handler: impl Fn(Request<Bytes>) -> F + Send + Sync + 'static,
    ) -> Result<Webhook, WebhookError>
    where
        F: Future<Output = Option<StatusCode>> + Send + 'static,
    {
        let target = DeliveryTarget::InProcess {
            path: path.into(),
            handler: Arc::new(move |request| handler(request).boxed()),
        };
        self.subscribe(&format!("http://bridge.invalid{path}"), vec![target], secret)
    }

    fn subscribe(
        &self,
        url: &str,
        targets: Vec<DeliveryTarget>,
        secret: &str,
    ) -> Result<Webhook, WebhookError> {
        let (url, secret) = (parse_url(url)?.into(), SigningSecret::parse(secret)?);
        let id = self.update(|state| state.subscribe(url, targets, secret, None));
        Ok(Webhook { agent: self.clone(), id })
    }
}

fn parse_url(url: &str) -> Result<Url, WebhookError> {
    let url = Url::parse(url).ok().filter(|url| url.scheme() == "http");
    url.ok_or(WebhookError::Url)
}

fn parse_targets(urls: &[impl AsRef<str>]) -> Result<Vec<DeliveryTarget>, WebhookError> {
    urls.iter().map(|url| parse_url(url.as_ref()).map(DeliveryTarget::Http)).collect()
}

impl Webhook {
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Changes the load balancer's targets. With none, attempts fail and are retried.
    pub fn set_urls(&self, urls: &[impl AsRef<str>]) -> Result<(), WebhookError> {
        let targets = parse_targets(urls)?;
        self.change(|subscription| subscription.targets = targets);
        Ok(())
    }

    /// Signs with each of these from now on.
    pub fn set_secrets(&self, secrets: &[&str]) -> Result<(), WebhookError> {
        let secrets = secrets.iter().map(|secret| SigningSecret::parse(secret));
        let secrets = secrets.collect::<Result<_, _>>()?;
        self.change(|subscription| subscription.secrets = secrets);
        Ok(())
    }

    fn change(&self, change: impl FnOnce(&mut StoredSubscription)) {
        self.agent.update(|state| state.webhooks.find(&self.id).map(change));
    }

    /// Deletes the subscription. After the last one, pending events go back to socket or poll.
    pub fn remove(&self) {
        self.agent.update(|state| state.unsubscribe(&self.id));
    }
}

impl AgentState {
    pub fn subscribe(
        &mut self,
        url: String,
        targets: Vec<DeliveryTarget>,
        secret: SigningSecret,
        event_types: Option<Vec<String>>,
    ) -> Arc<str> {
        let id = self.new_id("whk");
        self.webhooks.subscriptions.push(StoredSubscription {
            id: id.clone(),
            url,
            targets,
            secrets: [secret].into(),
            event_types,
            active: true,
            created_at: Millis::now(),
        });
        self.close_all_sockets(&SocketCommand::Close(4410));
        self.reroute();
        id
    }

    pub fn unsubscribe(&mut self, id: &str) {
        if self.webhooks.find(id).is_some() {
            self.webhooks.subscriptions.retain(|subscription| &*subscription.id != id);
            self.reroute();
        }
    }
}
