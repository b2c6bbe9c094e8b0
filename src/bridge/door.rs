//! Where a verified webhook goes: to the writer on the leader, to the inbox on any other replica.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::broker::Session;
use crate::inbound::{Intake, Route, inbox};
use crate::relay::webhook::Endpoint;
use crate::roster::Roster;
use crate::source::Halted;

#[derive(Clone)]
pub enum Way {
    Writer(Intake),
    Inbox(Session),
}

pub struct Door {
    /// `None` while there is no session with the broker.
    way: watch::Sender<Option<Way>>,
    origin: String,
    stop: CancellationToken,
}

impl Door {
    pub fn new(origin: String, stop: CancellationToken) -> Self {
        Self {
            way: watch::Sender::new(None),
            origin,
            stop,
        }
    }

    pub fn lead_to(&self, way: Option<Way>) {
        self.way.send_replace(way);
    }

    /// An endpoint for each agent that has a webhook secret, by path.
    pub fn endpoints(self: &Arc<Self>, roster: &Roster) -> HashMap<String, Endpoint> {
        let endpoints = roster.members.iter().filter_map(|member| {
            let (config, door, route) = (&member.config, self.clone(), Route::of(member));
            let deliver = Box::new(move |body| door.clone().deliver(route.clone(), body).boxed());
            let refused = member.metrics.signatures_refused.clone();
            let endpoint = Endpoint::new(
                &config.name,
                config.webhook_secrets.clone()?,
                refused,
                deliver,
            );
            Some((config.webhook_path.clone(), endpoint))
        });
        endpoints.collect()
    }

    async fn deliver(self: Arc<Self>, route: Arc<Route>, body: Bytes) -> Result<(), Halted> {
        let open = self.way.borrow().clone();
        match open {
            Some(way) => self.pass(way, route, body).await,
            // A refusal costs one of Relay's few attempts, so a short outage is waited out.
            None => {
                let mut ways = self.way.subscribe();
                let opened = self
                    .stop
                    .run_until_cancelled(ways.wait_for(Option::is_some));
                let way = opened
                    .await
                    .and_then(|way| way.ok()?.clone())
                    .ok_or(Halted)?;
                self.pass(way, route, body).await
            }
        }
    }

    async fn pass(&self, way: Way, route: Arc<Route>, body: Bytes) -> Result<(), Halted> {
        match way {
            // A stopping leader's writer may be gone before the answer.
            Way::Writer(intake) if self.stop.is_cancelled() => {
                self.append(intake.session(), &route, body).await
            }
            Way::Writer(intake) => intake.offer(route, body).await,
            Way::Inbox(session) => self.append(&session, &route, body).await,
        }
    }

    async fn append(&self, session: &Session, route: &Route, body: Bytes) -> Result<(), Halted> {
        Box::pin(inbox::append(session, route, &self.origin, body)).await?;
        Ok(())
    }
}
