//! Where a verified webhook goes: to the writer on the leader, to the inbox on any other replica.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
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
            let deliver = Box::new(move |body| door.deliver(route.clone(), body));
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

    fn deliver(
        self: &Arc<Self>,
        route: Arc<Route>,
        body: Bytes,
    ) -> BoxFuture<'static, Result<(), Halted>> {
        if let Some(way) = &*self.way.borrow() {
            return self.pass(way, route, body);
        }
        // A refusal costs one of Relay's few attempts, so a short outage is waited out.
        let door = self.clone();
        Box::pin(async move {
            let mut ways = door.way.subscribe();
            let opened = door
                .stop
                .run_until_cancelled(ways.wait_for(Option::is_some));
            let way = opened.await.and_then(|way| way.ok()?.clone());
            door.pass(&way.ok_or(Halted)?, route, body).await
        })
    }

    fn pass(
        &self,
        way: &Way,
        route: Arc<Route>,
        body: Bytes,
    ) -> BoxFuture<'static, Result<(), Halted>> {
        let session = match way {
            // A stopping leader's writer may be gone before the answer.
            Way::Writer(intake) if self.stop.is_cancelled() => intake.session(),
            Way::Writer(intake) => return intake.offer(route, body).boxed(),
            Way::Inbox(session) => session,
        };
        let (session, origin) = (session.clone(), self.origin.clone());
        Box::pin(async move {
            inbox::append(&session, &route, &origin, body).await?;
            Ok(())
        })
    }
}
