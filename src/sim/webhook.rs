//! Signed webhooks, with Relay's retry rules.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use ring::hmac;
use url::Url;

use super::{
    Agent, Generation, Via,
    api::stream::Order,
    ids::Millis,
    state::State,
    world::{Shared, http_client},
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
    queue: VecDeque<Attempt>,
    /// For each event on its way, how many subscriptions are still trying.
    trying: HashMap<usize, usize>,
    /// Attempts from an earlier epoch are not retried.
    epoch: u64,
    couriers: usize,
    turn: usize,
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

#[derive(Clone)]
pub struct Secret {
    pub text: String,
    key: hmac::Key,
}

struct Attempt {
    event: usize,
    subscription: Arc<str>,
    number: u32,
    epoch: u64,
}

struct Parcel {
    attempt: Attempt,
    event_id: Arc<str>,
    body: Bytes,
    target: Option<Url>,
    secrets: Arc<[Secret]>,
}

impl Secret {
    pub fn random() -> Self {
        let mut key = [0; 32];
        fastrand::fill(&mut key);
        Self::new(&key)
    }

    fn parse(text: &str) -> Result<Self, WebhookError> {
        let key = text
            .trim()
            .strip_prefix("whsec_")
            .and_then(|key| STANDARD.decode(key).ok());
        key.filter(|key| !key.is_empty())
            .map(|key| Self::new(&key))
            .ok_or(WebhookError::Secret)
    }

    fn new(key: &[u8]) -> Self {
        Self {
            text: format!("whsec_{}", STANDARD.encode(key)),
            key: hmac::Key::new(hmac::HMAC_SHA256, key),
        }
    }

    fn sign(&self, id: &str, timestamp: i64, body: &[u8]) -> String {
        let mut mac = hmac::Context::with_key(&self.key);
        mac.update(format!("{id}.{timestamp}.").as_bytes());
        mac.update(body);
        format!("v1,{}", STANDARD.encode(mac.sign()))
    }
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

    pub fn abandon_attempts(&mut self) {
        self.queue.clear();
        self.trying.clear();
        self.epoch += 1;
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

    pub fn queue_for_webhooks(&mut self, event: usize) {
        let event_type = &*self.events[event].event_type;
        let Webhooks {
            subscriptions,
            queue,
            trying,
            epoch,
            ..
        } = &mut self.webhooks;
        let wanting = subscriptions.iter().filter(|subscription| {
            let types = subscription.event_types.as_ref();
            subscription.active
                && types.is_none_or(|types| types.iter().any(|wanted| wanted == event_type))
        });
        let before = queue.len();
        queue.extend(wanting.map(|wanting| Attempt {
            event,
            subscription: wanting.id.clone(),
            number: 1,
            epoch: *epoch,
        }));
        if queue.len() > before {
            trying.insert(event, queue.len() - before);
        } else if self.webhooks.enabled() > 0 {
            self.give_up(event);
        }
    }

    /// On `after` the event can still be polled, so it is not lost.
    fn give_up(&mut self, event: usize) {
        if self.generation() != Generation::After {
            self.lose(event);
        }
    }

    /// How many more [`courier`] tasks the caller must start.
    pub fn hire_couriers(&mut self) -> usize {
        let room = self.options().webhook_concurrency.max(1) - self.webhooks.couriers;
        let hired = if self.switches.hold_events {
            0
        } else {
            room.min(self.webhooks.queue.len())
        };
        self.webhooks.couriers += hired;
        hired
    }

    fn next_parcel(&mut self) -> Option<Parcel> {
        if self.switches.hold_events {
            return None;
        }
        let attempt = self.webhooks.queue.pop_front()?;
        let turn = self.webhooks.turn;
        self.webhooks.turn += 1;
        let Subscription {
            targets, secrets, ..
        } = self.webhooks.find(&attempt.subscription)?;
        Some(Parcel {
            target: targets.get(turn % targets.len().max(1)).cloned(),
            secrets: secrets.clone(),
            event_id: self.events[attempt.event].id.clone(),
            body: self.hand_over(attempt.event, Via::Webhook, Instant::now()),
            attempt,
        })
    }

    /// Takes the receiver's status, if it gave one, and says when to try again.
    fn conclude(&mut self, attempt: &Attempt, status: Option<u16>) -> Option<Duration> {
        let accepted = matches!(status, Some(200..300));
        let gap = if accepted && !self.switches.lose_acks {
            self.acknowledge(attempt.event, Via::Webhook, Instant::now());
            None
        } else {
            self.counts.webhook_failures += 1;
            retry_gap(
                self.generation(),
                attempt.number,
                status.filter(|_| !accepted),
            )
        };
        if attempt.epoch != self.webhooks.epoch {
            return None;
        }
        if gap.is_none() {
            let others = self.webhooks.trying.remove(&attempt.event)? - 1;
            match others {
                0 => self.give_up(attempt.event),
                _ => drop(self.webhooks.trying.insert(attempt.event, others)),
            }
        }
        Some(Duration::try_from_secs_f64(gap? * self.options().time_scale).unwrap_or_default())
    }
}

/// Seconds until the attempt after this failed one, unless Relay gives up.
fn retry_gap(generation: Generation, attempt: u32, status: Option<u16>) -> Option<f64> {
    let current = generation == Generation::Current;
    let passing = matches!(status, None | Some(429 | 500..)) || (status == Some(408) && !current);
    let doubled = f64::from(1 << attempt);
    match current {
        true => (passing && attempt < 11).then_some(doubled.min(600.0)),
        false => (passing && attempt < 10).then(|| doubled * (0.75 + fastrand::f64() / 2.0)),
    }
}

/// Delivers one request at a time, until the agent's queue is empty.
pub async fn courier(agent: Agent) {
    let mut up = agent.shared().up.subscribe();
    loop {
        let _sender_outlives_us = up.wait_for(|up| *up).await.map(drop);
        let parcel = agent.update(|state| {
            let parcel = state.next_parcel();
            state.webhooks.couriers -= usize::from(parcel.is_none());
            parcel
        });
        let Some(mut parcel) = parcel else { return };
        let status = post(agent.shared(), &mut parcel).await;
        if let Some(gap) = agent.update(|state| state.conclude(&parcel.attempt, status)) {
            tokio::spawn(retry(agent.clone(), parcel.attempt, gap));
        }
    }
}

async fn retry(agent: Agent, attempt: Attempt, gap: Duration) {
    tokio::time::sleep(gap).await;
    agent.update(|state| {
        if attempt.epoch == state.webhooks.epoch {
            state.webhooks.queue.push_back(Attempt {
                number: attempt.number + 1,
                ..attempt
            });
        }
    });
}

async fn post(shared: &Shared, parcel: &mut Parcel) -> Option<u16> {
    let client = shared.webhook_client.get_or_init(|| {
        http_client()
            .timeout(shared.options.webhook_timeout)
            .build()
    });
    let Parcel {
        event_id,
        body,
        secrets,
        target,
        ..
    } = parcel;
    let timestamp = Millis::now().0 / 1000;
    let signatures: Vec<_> = secrets
        .iter()
        .map(|secret| secret.sign(event_id, timestamp, body))
        .collect();
    let mut request = client
        .as_ref()
        .ok()?
        .post(target.take()?)
        .header("content-type", "application/json")
        .header("webhook-id", &**event_id)
        .header("webhook-timestamp", timestamp)
        .header("webhook-signature", signatures.join(" "));
    if shared.options.generation == Generation::After {
        let delivery = super::ids::mint(Generation::After, "dlv");
        request = request
            .header("webhook-delivery-id", &*delivery)
            .header("relay-webhook-version", "2026-08-27");
    }
    let mut response = request.body(body.clone()).send().await.ok()?;
    // Only a connection that was read to the end is used again.
    while let Ok(Some(_)) = response.chunk().await {}
    Some(response.status().as_u16())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signature_matches_a_vector_made_with_openssl() {
        let secret = Secret::parse("whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=\n").unwrap();
        assert_eq!(
            secret.sign("evt_1", 1_790_000_000, br#"{"a":1}"#),
            "v1,yAKCnZWy1UUdybS7WEEBouKEMl+vLY6Rn5VPXC7Zq2g="
        );
    }

    #[test]
    fn each_generation_retries_by_its_own_rules() {
        let gaps = |generation, status| {
            (1..)
                .map_while(|attempt| retry_gap(generation, attempt, status))
                .collect::<Vec<_>>()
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
