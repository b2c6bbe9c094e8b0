//! Delivers webhooks, with Relay's retry rules.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use tokio::time::{sleep, timeout};

use super::agent::Agent;
use super::ids::{self, Millis, instant_now};
use super::options::Generation;
use super::record::Via;
use super::signing::SigningSecret;
use super::state::AgentState;
use super::state::shared::SharedState;
use super::state::webhooks::{DeliveryTarget, WebhookAttempt};

/// An attempt that has started, with all that its request needs.
struct WebhookRequest {
    attempt: WebhookAttempt,
    event_id: Arc<str>,
    body: Bytes,
    target: Option<DeliveryTarget>,
    secrets: Arc<[SigningSecret]>,
    /// An ingress refuses it, so that it never reaches the target.
    dropped: bool,
}

impl AgentState {
    pub fn queue_for_webhooks(&mut self, event: usize) {
        let event_type = &*self.events[event].event_type;
        let webhooks = &mut self.webhooks;
        let subscribed = webhooks.subscriptions.iter().filter(|subscription| {
            let types = subscription.event_types.as_ref();
            subscription.active
                && types.is_none_or(|types| types.iter().any(|wanted| wanted == event_type))
        });
        let before = webhooks.queue.len();
        webhooks.queue.extend(subscribed.map(|subscription| WebhookAttempt {
            event,
            subscription: subscription.id.clone(),
            number: 1,
            epoch: webhooks.epoch,
        }));
        if webhooks.queue.len() > before {
            webhooks.trying.insert(event, webhooks.queue.len() - before);
        } else if webhooks.enabled() > 0 {
            self.give_up(event);
        }
    }

    /// On `after` the event can still be polled, so it is not lost.
    fn give_up(&mut self, event: usize) {
        if self.generation() != Generation::After {
            self.lose(event);
        }
    }

    fn start_attempt(&mut self) -> Option<WebhookRequest> {
        if !self.has_webhook_due() {
            return None;
        }
        let attempt = self.webhooks.queue.pop_front()?;
        let started = self.webhooks.started;
        let subscription = self.webhooks.find(&attempt.subscription)?;
        let targets = &subscription.targets;
        let request = WebhookRequest {
            target: targets.get(started % targets.len().max(1)).cloned(),
            secrets: subscription.secrets.clone(),
            event_id: self.events[attempt.event].id.clone(),
            body: self.deliver(attempt.event, Via::Webhook, instant_now()),
            dropped: self.disruptions.webhooks_to_drop > 0,
            attempt,
        };
        self.disruptions.webhooks_to_drop -= usize::from(request.dropped);
        self.webhooks.started += 1;
        self.webhooks.in_flight += 1;
        Some(request)
    }

    /// Takes the receiver's status, if it gave one. Returns the wait before a retry, if one is due.
    fn finish_attempt(
        &mut self,
        attempt: &WebhookAttempt,
        status: Option<u16>,
    ) -> Option<Duration> {
        self.webhooks.in_flight -= 1;
        let accepted = matches!(status, Some(200..300));
        let gap = if accepted && !self.disruptions.lose_acks {
            self.acknowledge(attempt.event, Via::Webhook, instant_now());
            None
        } else {
            self.counts.webhook_failures += 1;
            let status = status.filter(|_| !accepted);
            retry_gap(self.generation(), attempt.number, status)
        };
        if attempt.epoch != self.webhooks.epoch {
            return None;
        }
        if gap.is_none() {
            match self.webhooks.trying.remove(&attempt.event)? - 1 {
                0 => self.give_up(attempt.event),
                others => drop(self.webhooks.trying.insert(attempt.event, others)),
            }
        }
        Some(Duration::try_from_secs_f64(gap? * self.options().time_scale).unwrap_or_default())
    }
}

/// Seconds until the attempt after this failed one, unless Relay gives up.
fn retry_gap(generation: Generation, attempt: u32, status: Option<u16>) -> Option<f64> {
    let current = generation == Generation::Current;
    let transient = matches!(status, None | Some(429 | 500..)) || (status == Some(408) && !current);
    let doubled = f64::from(1 << attempt);
    match current {
        true => (transient && attempt < 11).then_some(doubled.min(600.0)),
        false => (transient && attempt < 10).then(|| doubled * (0.75 + fastrand::f64() / 2.0)),
    }
}

/// Starts the agent's attempts as they come due. It never returns.
pub async fn run(agent: Agent) {
    loop {
        agent.webhook_due().await;
        while let Some(request) = agent.update(AgentState::start_attempt) {
            tokio::spawn(attempt(agent.clone(), request));
        }
    }
}

/// Makes one attempt. If it is to be retried, queues the next after Relay's gap.
async fn attempt(agent: Agent, request: WebhookRequest) {
    let shared = agent.shared();
    let status = if request.dropped {
        Some(403)
    } else {
        let status = timeout(shared.options.webhook_timeout, post(shared, &request)).await;
        status.ok().flatten()
    };
    let mut attempt = request.attempt;
    let Some(gap) = agent.update(|state| state.finish_attempt(&attempt, status)) else {
        return;
    };
    sleep(gap).await;
    attempt.number += 1;
    agent.update(|state| {
        if attempt.epoch == state.webhooks.epoch {
            state.webhooks.queue.push_back(attempt);
        }
    });
}

async fn post(shared: &SharedState, webhook: &WebhookRequest) -> Option<u16> {
    let WebhookRequest { event_id, body, .. } = webhook;
    let timestamp = Millis::now().0 / 1000;
    let sign = |secret: &SigningSecret| secret.sign(event_id, timestamp, body);
    let signatures: Vec<_> = webhook.secrets.iter().map(sign).collect();
    let mut request = Request::builder()
        .method("POST")
        .header("content-type", "application/json")
        .header("webhook-id", &**event_id)
        .header("webhook-timestamp", timestamp)
        .header("webhook-signature", signatures.join(" "));
    if shared.options.generation == Generation::After {
        request = request
            .header("webhook-delivery-id", &*ids::new_id(Generation::After, "dlv"))
            .header("relay-webhook-version", "2026-08-27");
    }
    let status = match webhook.target.as_ref()? {
        DeliveryTarget::InProcess { path, handler } => {
            let request = request.uri(&**path).body(body.clone()).ok()?;
            handler(request).await?
        }
        DeliveryTarget::Http(url) => {
            let client = shared.webhook_client.get_or_init(|| http_client().build());
            let headers = std::mem::take(request.headers_mut()?);
            let request = client.as_ref().ok()?.post(url.clone()).headers(headers);
            let mut response = request.body(body.clone()).send().await.ok()?;
            // Only a connection that was read to the end is used again.
            while let Ok(Some(_)) = response.chunk().await {}
            response.status()
        }
    };
    Some(status.as_u16())
}

/// A client for plain HTTP. reqwest builds none until a TLS provider has been chosen.
pub fn http_client() -> reqwest::ClientBuilder {
    crate::util::tls::choose_provider();
    reqwest::Client::builder()
        .tls_certs_only([])
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .user_agent("relay-bridge-sim")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_api_version_retries_by_its_own_rules() {
        let gaps = |generation, status| {
            (1..).map_while(|attempt| retry_gap(generation, attempt, status)).collect::<Vec<_>>()
        };
        assert_eq!(
            gaps(Generation::Current, Some(503)),
            [2., 4., 8., 16., 32., 64., 128., 256., 512., 600.]
        );
        assert_eq!(gaps(Generation::Current, Some(408)).len(), 0);
        assert_eq!(gaps(Generation::Cursor, Some(408)).len(), 9);
        assert_eq!(gaps(Generation::After, Some(302)).len(), 0);
    }
}
