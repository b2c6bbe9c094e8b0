//! NATS JetStream, 2.10 and later. `docs/nats.md` describes the streams and headers.

mod api;
mod bucket;
mod dial;
mod link;
mod plan;
mod pull;
mod queue;
mod reading;
mod requirements;
mod streams;
mod unreadable;
mod window;
mod wire;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{FutureExt, future};
use parking_lot::Mutex;

use self::api::{StreamInfo, confirmation};
use self::bucket::{Bucket, Known};
use self::link::Link;
use self::plan::Plan;
pub use self::requirements::requirements;
use self::streams::Stream;
use self::wire::IdScope;
use super::{
    Broker, BrokerError, Browser, Check, Destination, Lease, Log, Message, Messages, Pending,
    Receipt, RegisterLease, ReplyTo, Result, Subscription,
};
use crate::config::BrokerConfig;
use crate::problem::Problem;

/// For a connection, and for each request to JetStream's API.
const PATIENCE: Duration = Duration::from_secs(5);

pub async fn connect(config: &BrokerConfig) -> Result<Arc<dyn Broker>> {
    let link = Link::open(config).await?;
    if !link.client.is_server_compatible(2, 10, 0) {
        return Err(BrokerError::setup(
            format!("the server runs NATS {}", link.client.server_info().version),
            "Upgrade it to 2.10 or later.",
        ));
    }
    Ok(Arc::new(Nats {
        link,
        config: config.clone(),
        streams: OnceLock::new(),
        known: Arc::default(),
    }))
}

struct Nats {
    link: Link,
    config: BrokerConfig,
    /// In the order of [`Plan::all`].
    streams: OnceLock<Vec<Stream>>,
    known: Arc<Mutex<Known>>,
}

impl Nats {
    fn prepared(&self, index: usize) -> Result<&Stream> {
        self.link.ending.check()?;
        let stream = self.streams.get().and_then(|streams| streams.get(index));
        stream.ok_or_else(|| BrokerError::unavailable("the session has not been prepared"))
    }

    fn stream(&self, destination: Destination) -> Result<&Stream> {
        self.prepared(destination as usize)
    }

    fn bucket(&self) -> Result<Bucket> {
        Ok(Bucket {
            link: self.link.clone(),
            stream: self.prepared(Destination::ALL.len())?.clone(),
            known: self.known.clone(),
        })
    }

    async fn find_or_create(&self, plan: &Plan) -> Result<StreamInfo> {
        match streams::find(&self.link, plan).await? {
            Some(info) => Ok(window::widen(&self.config, plan, info).await),
            None if self.config.create => streams::create(&self.link, plan).await,
            None => Err(streams::missing(plan)),
        }
    }

    fn start_publish(&self, destination: Destination, message: Message) -> Result<Pending> {
        let stream = self.stream(destination)?;
        let subject = match destination {
            Destination::Events => {
                let attributes = message.attributes.as_ref();
                wire::event_subject(
                    &stream.subject,
                    attributes.map_or("", |all| &all.event_type),
                )?
            }
            _ => stream.subject.clone(),
        };
        let headers = wire::headers(&message, &stream.ids, stream.size_limit)?;
        let answer = self.link.write(subject, Some(headers), message.body);
        let receipt = |answer| confirmation(answer).map(|_| Receipt::confirmed());
        Ok(answer.map(move |answer| answer.and_then(receipt)).boxed())
    }
}

#[async_trait]
impl Broker for Nats {
    async fn prepare(&self) -> Result<Vec<Problem>> {
        let plans = Plan::all(&self.config.names);
        let infos =
            future::try_join_all(plans.iter().map(|plan| self.find_or_create(plan))).await?;
        let (max_payload, several) = (self.link.client.max_payload(), self.config.several_agents);
        let (mut found, mut problems) = (Vec::new(), Vec::new());
        for (plan, info) in plans.into_iter().zip(infos) {
            for problem in plan.problems(&info) {
                if !problems.contains(&problem) {
                    problems.push(problem);
                }
            }
            found.push(Stream::new(plan, &info, max_payload, several));
        }
        streams::end_on_deletion(&self.link, &found).await?;
        self.streams.get_or_init(|| found);
        Ok(problems)
    }

    async fn inspect(&self) -> Result<Vec<Check>> {
        requirements::inspect(&self.link, &self.config).await
    }

    fn pipelines_in_order(&self) -> bool {
        false
    }

    fn size_limit(&self, destination: Destination) -> usize {
        let stream = self
            .streams
            .get()
            .and_then(|streams| streams.get(destination as usize));
        stream.map_or_else(
            || self.link.client.max_payload(),
            |stream| stream.size_limit,
        )
    }

    fn publish(&self, destination: Destination, message: Message) -> Pending {
        self.start_publish(destination, message)
            .unwrap_or_else(|error| future::err(error).boxed())
    }

    async fn reply(&self, to: &ReplyTo, message: Message) {
        let limit = self.link.client.max_payload();
        if wire::is_inbox(&to.address)
            && let Ok(headers) = wire::headers(&message, &IdScope::default(), limit)
        {
            (self.link).write_and_forget(to.address.clone(), Some(headers), message.body);
        }
    }

    async fn consume(&self, destination: Destination, window: usize) -> Result<Subscription> {
        queue::subscribe(
            self.bucket()?,
            self.stream(destination)?,
            destination,
            window,
        )
        .await
    }

    async fn watch(&self, destination: Destination) -> Result<Messages> {
        reading::watch(&self.link, self.stream(destination)?).await
    }

    fn log(&self) -> Option<&dyn Log> {
        Some(self)
    }

    async fn browse_dead_letters(&self) -> Result<Box<dyn Browser>> {
        let stream = self.stream(Destination::DeadLetters)?;
        Ok(Box::new(
            reading::DeadLetters::new(&self.link, stream).await?,
        ))
    }

    async fn count_dead_letters(&self) -> Result<u64> {
        let Stream { name, filter, .. } = self.stream(Destination::DeadLetters)?;
        let info = self.link.subject_info(name, filter).await?;
        Ok(info.state.subjects.values().sum())
    }

    async fn lease(&self, holder: &str) -> Result<Box<dyn Lease>> {
        Ok(Box::new(RegisterLease::new(self.bucket()?, holder)))
    }

    async fn load_state(&self) -> Result<HashMap<String, Bytes>> {
        self.bucket()?.load_state().await
    }

    async fn save_state(&self, key: &str, value: Bytes) -> Result<()> {
        self.bucket()?.save_state(key, value).await
    }

    async fn broken(&self) -> BrokerError {
        self.link.ending.ended().await
    }

    async fn close(&self) {
        self.link.ending.close();
    }
}
