//! Delivers webhooks, with Relay's retry rules.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use url::Url;

use super::{
    Agent, Generation, Via,
    ids::Millis,
    signing::Secret,
    state::State,
    webhook::Subscription,
    world::{Shared, http_client},
};

#[derive(Default)]
pub struct Deliveries {
    queue: VecDeque<Attempt>,
    /// For each event on its way, how many subscriptions are still trying.
    trying: HashMap<usize, usize>,
    /// Attempts from an earlier epoch are not retried.
    epoch: u64,
    couriers: usize,
    turn: usize,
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
    /// An ingress refuses it, so that it never reaches the target.
    dropped: bool,
}

impl Deliveries {
    pub fn abandon(&mut self) {
        self.queue.clear();
        self.trying.clear();
        self.epoch += 1;
    }
}

impl State {
    pub fn queue_for_webhooks(&mut self, event: usize) {
        let event_type = &*self.events[event].event_type;
        let Deliveries {
            queue,
            trying,
            epoch,
            ..
        } = &mut self.webhooks.deliveries;
        let wanting = self.webhooks.subscriptions.iter().filter(|subscription| {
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
        let room = self.options().webhook_concurrency.max(1) - self.webhooks.deliveries.couriers;
        let hired = if self.switches.hold_events {
            0
        } else {
            room.min(self.webhooks.deliveries.queue.len())
        };
        self.webhooks.deliveries.couriers += hired;
        hired
    }

    fn next_parcel(&mut self) -> Option<Parcel> {
        if self.switches.hold_events {
            return None;
        }
        let attempt = self.webhooks.deliveries.queue.pop_front()?;
        let turn = self.webhooks.deliveries.turn;
        self.webhooks.deliveries.turn += 1;
        let dropped = self.switches.webhooks_to_drop > 0;
        self.switches.webhooks_to_drop -= usize::from(dropped);
        let Subscription {
            targets, secrets, ..
        } = self.webhooks.find(&attempt.subscription)?;
        Some(Parcel {
            target: targets.get(turn % targets.len().max(1)).cloned(),
            secrets: secrets.clone(),
            event_id: self.events[attempt.event].id.clone(),
            body: self.hand_over(attempt.event, Via::Webhook, Instant::now()),
            dropped,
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
        if attempt.epoch != self.webhooks.deliveries.epoch {
            return None;
        }
        if gap.is_none() {
            let others = self.webhooks.deliveries.trying.remove(&attempt.event)? - 1;
            match others {
                0 => self.give_up(attempt.event),
                _ => drop(
                    self.webhooks
                        .deliveries
                        .trying
                        .insert(attempt.event, others),
                ),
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
            state.webhooks.deliveries.couriers -= usize::from(parcel.is_none());
            parcel
        });
        let Some(mut parcel) = parcel else { return };
        let status = match parcel.dropped {
            true => Some(403),
            false => post(agent.shared(), &mut parcel).await,
        };
        if let Some(gap) = agent.update(|state| state.conclude(&parcel.attempt, status)) {
            tokio::spawn(retry(agent.clone(), parcel.attempt, gap));
        }
    }
}

async fn retry(agent: Agent, attempt: Attempt, gap: Duration) {
    tokio::time::sleep(gap).await;
    agent.update(|state| {
        if attempt.epoch == state.webhooks.deliveries.epoch {
            state.webhooks.deliveries.queue.push_back(Attempt {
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
