//! The broker contract, implemented on JetStream.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::{self, try_join, try_join_all};
use futures_util::{FutureExt, StreamExt, TryStreamExt};

use super::blobs::NatsBlobs;
use super::bucket::Bucket;
use super::client::NatsClient;
use super::provision::{self, ResolvedStream};
use super::stream_spec::StreamSpec;
use super::wire::{self, IdScope};
use super::write_queue::stored_sequence;
use super::{inspect, log, subscription};
use crate::broker::destination_map::DestinationMap;
use crate::broker::register_lease::RegisterLease;
use crate::broker::{
    BlobStorage, BlobStore, BrokerError, Check, Connection, Consumer, Detail, Election, Lease,
    Lifecycle, Log, Messages, Observer, Offsets, Pending, Prepared, Publisher, Receipt, Removals,
    ReplyTo, Result, SavedState, SeekPosition, StateStore, Subscription,
};
use crate::config::BrokerConfig;
use crate::model::destination::{Destination, DestinationKind};
use crate::model::message::Message;

pub async fn connect(config: &BrokerConfig) -> Result<Box<dyn Connection>> {
    let client = NatsClient::connect(config).await?;
    if !client.core.is_server_compatible(2, 10, 0) {
        return Err(BrokerError::setup(
            format!("the server runs NATS {}", client.core.server_info().version),
            "Upgrade it to 2.10 or later.",
        ));
    }
    Ok(Box::new(NatsConnection { client, config: config.clone() }))
}

struct NatsConnection {
    client: NatsClient,
    config: BrokerConfig,
}

#[async_trait]
impl Connection for NatsConnection {
    async fn inspect(&self, destinations: &[Destination]) -> Result<Vec<Check>> {
        inspect::inspect(&self.client, &self.config, destinations).await
    }

    async fn prepare(self: Box<Self>, destinations: &[Destination]) -> Result<Prepared> {
        let Self { client, config } = *self;
        let provision = |spec| provision::provision(&client, &config, spec);
        let streams = try_join_all(destinations.iter().map(StreamSpec::of).map(provision));
        let (streams, bucket) = try_join(streams, provision(StreamSpec::bucket(&config))).await?;

        let all = Vec::from_iter(streams.iter().chain([&bucket]));
        let mut warnings = Vec::new();
        // Destinations that share a stream find the same faults in it.
        for warning in all.iter().flat_map(|(_, warnings)| warnings) {
            if !warnings.contains(warning) {
                warnings.push(warning.clone());
            }
        }
        let names = Vec::from_iter(all.iter().map(|(stream, _)| stream.name.as_str()));
        provision::fail_on_deletion(&client, &names).await?;

        let streams = streams.into_iter().map(|(stream, _)| stream);
        let broker = Arc::new(NatsBroker {
            streams: destinations.iter().cloned().zip(streams).collect(),
            bucket: Bucket::new(client.clone(), bucket.0),
            removals: Removals::default(),
            client,
        });
        Ok(Prepared { broker, warnings })
    }
}

pub struct NatsBroker {
    pub client: NatsClient,
    streams: DestinationMap<ResolvedStream>,
    bucket: Bucket,
    removals: Removals,
}

impl NatsBroker {
    pub fn stream(&self, destination: &Destination) -> Result<&ResolvedStream> {
        self.client.latch.check()?;
        self.streams.get(destination)
    }

    fn start_publish(&self, destination: &Destination, message: Message) -> Result<Pending> {
        let stream = self.stream(destination)?;
        let subject = match destination.kind() {
            DestinationKind::Events => {
                let event = message.attributes.as_ref();
                wire::event_subject(&stream.subject, event.map_or("", |all| &all.event_type))?
            }
            _ => stream.subject.clone(),
        };
        let headers = wire::headers(&message, &stream.id_scope, stream.size_limit)?;
        let reply = self.client.writes.write(subject, Some(headers), message.body);
        let receipt = |reply| stored_sequence(reply).map(|_| Receipt::confirmed());
        Ok(reply.map(move |reply| reply.and_then(receipt)).boxed())
    }
}

#[async_trait]
impl Publisher for NatsBroker {
    fn publish(&self, destination: &Destination, message: Message) -> Pending {
        self.start_publish(destination, message).unwrap_or_else(|error| future::err(error).boxed())
    }

    fn pipelines_in_order(&self) -> bool {
        false
    }

    fn size_limit(&self, destination: &Destination) -> Result<usize> {
        Ok(self.streams.get(destination)?.size_limit)
    }

    async fn reply(&self, to: &ReplyTo, message: Message) {
        let NatsClient { core, writes, .. } = &self.client;
        if wire::is_inbox(&to.address)
            && let Ok(headers) = wire::headers(&message, &IdScope::default(), core.max_payload())
        {
            writes.write_and_forget(to.address.clone(), Some(headers), message.body);
        }
    }
}

#[async_trait]
impl Consumer for NatsBroker {
    async fn consume(&self, destination: &Destination, window: usize) -> Result<Subscription> {
        let stream = self.stream(destination)?.clone();
        let (removals, destination) = (self.removals.clone(), destination.clone());
        let report_lost = Box::new(move |count| removals.report(&destination, count));
        subscription::consume(self.bucket.clone(), stream, window, report_lost).await
    }

    fn removals(&self) -> Option<&Removals> {
        Some(&self.removals)
    }
}

#[async_trait]
impl Observer for NatsBroker {
    async fn watch(&self, destination: &Destination) -> Result<Messages> {
        log::watch(&self.client, self.stream(destination)?).await
    }

    fn log(&self) -> Option<&dyn Log> {
        Some(self)
    }
}

#[async_trait]
impl Log for NatsBroker {
    async fn offsets(&self, destination: &Destination, position: SeekPosition) -> Result<Offsets> {
        log::seek(&self.client, self.stream(destination)?, position).await.map(Offsets::single)
    }

    async fn read(
        &self,
        destination: &Destination,
        from: &Offsets,
        until: &Offsets,
        detail: Detail,
    ) -> Result<Messages> {
        let range = from.offset(0)..until.offset(0);
        let found = log::read(&self.client, self.stream(destination)?, range, detail);
        Ok(found.map_ok(|pulled| pulled.stored).boxed())
    }
}

#[async_trait]
impl BlobStorage for NatsBroker {
    async fn open_blobs(&self, destination: &Destination) -> Result<Arc<dyn BlobStore>> {
        Ok(Arc::new(NatsBlobs::new(self.client.clone(), self.stream(destination)?.clone())))
    }
}

#[async_trait]
impl Election for NatsBroker {
    async fn lease(&self, holder: &str) -> Result<Box<dyn Lease>> {
        self.client.latch.check()?;
        Ok(Box::new(RegisterLease::new(self.bucket.clone(), holder)))
    }
}

#[async_trait]
impl StateStore for NatsBroker {
    async fn load_state(&self) -> Result<SavedState> {
        Ok(SavedState { values: self.bucket.load_state().await?, receipt: Receipt::confirmed() })
    }

    async fn save_state(&self, key: &str, value: Bytes) -> Result<()> {
        self.bucket.save_state(key, value).await
    }
}

#[async_trait]
impl Lifecycle for NatsBroker {
    async fn failed(&self) -> BrokerError {
        self.client.latch.failed().await
    }

    async fn close(&self) {
        self.client.latch.close();
    }
}
