//! The baselines: each broker's Rust client alone, and behind a minimal webhook handler.
//! They keep no order, skip no repeat and survive no failure.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::serve::ListenerExt;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection};
use rdkafka::ClientConfig;
use rdkafka::message::Header;
use rdkafka::producer::{FutureProducer, FutureRecord};
use ring::hmac;

use crate::event_fixtures::Events;
use crate::load;
use crate::support::TestBroker;

#[derive(Clone, Copy, PartialEq)]
pub enum Headers {
    None,
    /// As many and as long as the bridge's, but constant, to show what headers alone cost.
    AsTheBridge,
}

impl Headers {
    pub fn label(self, name: &str) -> String {
        match self {
            Self::None => name.into(),
            Self::AsTheBridge => format!("{name} with headers"),
        }
    }

    fn pairs(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::None => &[],
            Self::AsTheBridge => &[
                ("ce-specversion", "1.0"),
                ("ce-id", "01a0aaaa-0000-7000-8000-000000000001"),
                ("ce-type", "message.received"),
                ("ce-source", "/relay/agents/01a0aaaa-0000-7000-8000-0000000000a1"),
                ("ce-subject", "01a0cccc-0000-7000-8000-000000000001"),
                ("ce-time", "2027-01-01T00:00:00.000Z"),
                ("ce-agent", "default"),
                ("ce-senderkind", "user"),
                ("ce-datacontenttype", "application/json"),
                ("traceparent", "00-4bf92f3577b34da6a3ce000000000001-a3ce000000000001-01"),
            ],
        }
    }
}

enum Client {
    Kafka(FutureProducer),
    Nats(async_nats::jetstream::Context),
    RabbitMq { channel: Channel, _open: Connection },
}

struct Publisher {
    client: Client,
    events: String,
    headers: Headers,
}

impl Publisher {
    async fn connect(url: &str, events: String, headers: Headers) -> Self {
        let client = match url.split_once("://").unwrap() {
            ("kafka", servers) => Client::Kafka(
                ClientConfig::new()
                    .set("bootstrap.servers", servers)
                    .set("enable.idempotence", "true")
                    .set("linger.ms", "0")
                    .set("socket.nagle.disable", "true")
                    .create()
                    .unwrap(),
            ),
            ("nats", _) => {
                Client::Nats(async_nats::jetstream::new(async_nats::connect(url).await.unwrap()))
            }
            _ => {
                let connection = Connection::connect(url, Default::default()).await.unwrap();
                let channel = connection.create_channel().await.unwrap();
                channel.confirm_select(Default::default()).await.unwrap();
                Client::RabbitMq { channel, _open: connection }
            }
        };
        Self { client, events, headers }
    }

    async fn publish(&self, id: &str, body: Bytes) {
        let pairs = self.headers.pairs();
        match &self.client {
            Client::Kafka(producer) => {
                let mut record = FutureRecord::to(&self.events).key(id).payload(&body[..]);
                for &(key, value) in pairs {
                    let (headers, value) = (record.headers.take(), Some(value));
                    record.headers =
                        Some(headers.unwrap_or_default().insert(Header { key, value }));
                }
                producer.send(record, Duration::ZERO).await.unwrap();
            }
            Client::Nats(jetstream) => {
                let mut message = async_nats::jetstream::message::PublishMessage::build();
                for &(name, value) in pairs {
                    message = message.header(async_nats::HeaderName::from_static(name), value);
                }
                let subject = format!("{}.message.received", self.events);
                let sent = jetstream.send_publish(subject, message.message_id(id).payload(body));
                sent.await.unwrap().await.unwrap();
            }
            Client::RabbitMq { channel, .. } => {
                let mut properties =
                    BasicProperties::default().with_delivery_mode(2).with_message_id(id.into());
                if !pairs.is_empty() {
                    let mut table = FieldTable::default();
                    for &(name, value) in pairs {
                        table.insert(name.into(), AMQPValue::LongString(value.into()));
                    }
                    properties = properties.with_headers(table);
                }
                let (exchange, key) = (self.events.as_str().into(), "message.received".into());
                let sent =
                    channel.basic_publish(exchange, key, Default::default(), &body, properties);
                assert!(sent.await.unwrap().await.unwrap().is_ack());
            }
        }
    }
}

/// Times `count` confirmed publishes by the client alone, `in_flight` at a time.
pub fn round(
    broker: &TestBroker,
    headers: Headers,
    in_flight: usize,
    events: &mut Events,
    count: usize,
) -> Duration {
    load::on_one_thread(async {
        let destination = format!("{}.events", broker.prefix);
        let publisher = &Publisher::connect(&broker.url, destination, headers).await;
        let publish =
            |(id, body): (String, Bytes)| async move { publisher.publish(&id, body).await };
        // The first waits for the connection.
        stream::iter(events.make(1)).for_each(publish).await;
        let (made, started) = (Vec::from_iter(events.make(count)), Instant::now());
        stream::iter(made).for_each_concurrent(in_flight, publish).await;
        started.elapsed()
    })
}

/// A single-threaded axum handler: the signature, then one confirmed publish.
#[tokio::main(flavor = "current_thread")]
pub async fn serve(headers: Headers) {
    async fn handle(
        State(state): State<Arc<(Publisher, hmac::Key)>>,
        headers: HeaderMap,
        body: Bytes,
    ) -> StatusCode {
        let [id, time, signature] = ["webhook-id", "webhook-timestamp", "webhook-signature"]
            .map(|name| headers[name].to_str().unwrap());
        let signed = [id.as_bytes(), b".", time.as_bytes(), b".", &body].concat();
        hmac::verify(&state.1, &signed, &STANDARD.decode(&signature[3..]).unwrap()).unwrap();
        state.0.publish(id, body).await;
        StatusCode::OK
    }

    let variable = |name| std::env::var(name).unwrap();
    let publisher = Publisher::connect(&variable("BROKER_URL"), variable("EVENTS"), headers).await;
    let routes = axum::Router::new()
        .route("/webhooks/relay", axum::routing::post(handle))
        .with_state(Arc::new((publisher, load::signing_key())));
    let listener = tokio::net::TcpListener::bind(format!("127.0.0.1:{}", variable("PORT"))).await;
    let listener = listener.unwrap().tap_io(|stream| stream.set_nodelay(true).unwrap());
    axum::serve(listener, routes).await.unwrap();
}
