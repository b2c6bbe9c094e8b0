//! Routes a verified webhook to the writer on the leader, and to the inbox on any other replica.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use tokio_util::sync::CancellationToken;

use super::inbound::{InboundContext, ReceivingAgent, inbox};
use super::registry::AgentRegistry;
use crate::broker::Session;
use crate::model::destination::Destinations;
use crate::relay::source::Halted;
use crate::relay::webhook::Endpoint;
use crate::util::watched::Watched;

#[derive(Clone)]
pub enum WebhookTarget {
    Writer(InboundContext),
    Inbox(Session),
}

pub struct WebhookRouter {
    /// `None` while there is no session with the broker.
    target: Watched<Option<WebhookTarget>>,
    destinations: Destinations,
    origin: String,
    stop: CancellationToken,
}

impl WebhookRouter {
    pub fn new(destinations: Destinations, origin: String, stop: CancellationToken) -> Self {
        Self { target: Watched::default(), destinations, origin, stop }
    }

    pub fn set_target(&self, target: Option<WebhookTarget>) {
        self.target.set(target);
    }

    /// An endpoint for each agent that has a webhook secret, by path.
    pub fn endpoints(self: &Arc<Self>, registry: &AgentRegistry) -> HashMap<String, Endpoint> {
        let endpoints = registry.agents().filter_map(|registered| {
            let (config, router, recipient) =
                (&registered.config, self.clone(), ReceivingAgent::of(registered));
            let deliver = Box::new(move |body| router.deliver(recipient.clone(), body));
            let refused = registered.metrics.signatures_refused.clone();
            let endpoint =
                Endpoint::new(&config.name, config.webhook_secrets.clone()?, refused, deliver);
            Some((config.webhook_path.clone(), endpoint))
        });
        endpoints.collect()
    }

    fn deliver(
        self: &Arc<Self>,
        recipient: Arc<ReceivingAgent>,
        body: Bytes,
    ) -> BoxFuture<'static, Result<(), Halted>> {
        if let Some(target) = &*self.target.get() {
            return self.forward(target, recipient, body);
        }
        // A refusal costs one of Relay's few attempts, so a short outage is waited out.
        let router = self.clone();
        Box::pin(async move {
            let target = router.target.wait_for(Option::clone);
            let target = router.stop.run_until_cancelled(target).await;
            router.forward(&target.ok_or(Halted)?, recipient, body).await
        })
    }

    fn forward(
        self: &Arc<Self>,
        target: &WebhookTarget,
        recipient: Arc<ReceivingAgent>,
        body: Bytes,
    ) -> BoxFuture<'static, Result<(), Halted>> {
        let session = match target {
            // A stopping leader's writer may be gone before the answer.
            WebhookTarget::Writer(inbound) if self.stop.is_cancelled() => inbound.session(),
            WebhookTarget::Writer(inbound) => {
                return inbound.offer(recipient, body).map_ok(drop).boxed();
            }
            WebhookTarget::Inbox(session) => session,
        };
        let (session, router) = (session.clone(), self.clone());
        Box::pin(async move {
            inbox::append(&session, &router.destinations, &recipient, &router.origin, body).await?;
            Ok(())
        })
    }
}
