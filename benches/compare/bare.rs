//! The baselines: each broker's Rust client alone, and behind a minimal webhook handler.
//! They keep no order, skip no repeat, add no header and survive no failure.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::serve::ListenerExt;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use lapin::{BasicProperties, Channel, Connection};
use rdkafka::ClientConfig;
use rdkafka::producer::{FutureProducer, FutureRecord};
use ring::hmac;

use crate::events::{Events, USUAL};
use crate::load;
use crate::measure::{Figures, rounds};
use crate::rig::Rig;

enum Client {
    Kafka(FutureProducer),
    Nats(async_nats::jetstream::Context),
    RabbitMq { channel: Channel, _open: Connection },
}

struct Publisher {
    client: Client,
    events: String,
}

impl Publisher {
    async fn connect(url: &str, events: String) -> Self {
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
            ("nats", _) => Client::Nats(async_nats::jetstream::new(
                async_nats::connect(url).await.unwrap(),
            )),
            _ => {
                let connection = Connection::connect(url, Default::default()).await.unwrap();
                let channel = connection.create_channel().await.unwrap();
                channel.confirm_select(Default::default()).await.unwrap();
                Client::RabbitMq {
                    channel,
                    _open: connection,
                }
            }
        };
        Self { client, events }
    }

    async fn publish(&self, id: &str, body: Bytes) {
        match &self.client {
            Client::Kafka(producer) => {
                let record = FutureRecord::to(&self.events).key(id).payload(&body[..]);
                producer.send(record, Duration::ZERO).await.unwrap();
            }
            Client::Nats(jetstream) => {
                let message = async_nats::jetstream::message::PublishMessage::build();
                let subject = format!("{}.message.received", self.events);
                let sent = jetstream.send_publish(subject, message.message_id(id).payload(body));
                sent.await.unwrap().await.unwrap();
            }
            Client::RabbitMq { channel, .. } => {
                let properties = BasicProperties::default()
                    .with_delivery_mode(2)
                    .with_message_id(id.into());
                let (exchange, key) = (self.events.as_str().into(), "message.received".into());
                let sent =
                    channel.basic_publish(exchange, key, Default::default(), &body, properties);
                assert!(sent.await.unwrap().await.unwrap().is_ack());
            }
        }
    }
}

/// The client alone, with so many confirmed publishes in flight.
pub async fn ceiling(rig: &Rig<'_>, in_flight: usize) -> Figures {
    let (broker, mut events) = (rig.fresh().await, Events::new(USUAL));
    let figures = load::alone(async {
        let publisher = &Publisher::connect(&broker.url, format!("{}.events", broker.prefix)).await;
        let round = async |count| {
            let (made, started) = (Vec::from_iter(events.make(count)), Instant::now());
            let publish =
                |(id, body): (String, Bytes)| async move { publisher.publish(&id, body).await };
            stream::iter(made)
                .for_each_concurrent(in_flight, publish)
                .await;
            started.elapsed()
        };
        rounds(rig, None, Duration::ZERO, round).await
    });
    events.assert_stored(&broker).await;
    figures
}

/// A single-threaded axum handler: the signature, then one confirmed publish.
#[tokio::main(flavor = "current_thread")]
pub async fn serve() {
    async fn take(
        State(state): State<Arc<(Publisher, hmac::Key)>>,
        headers: HeaderMap,
        body: Bytes,
    ) -> StatusCode {
        let [id, time, signature] = ["webhook-id", "webhook-timestamp", "webhook-signature"]
            .map(|name| headers[name].to_str().unwrap());
        let signed = [id.as_bytes(), b".", time.as_bytes(), b".", &body].concat();
        hmac::verify(
            &state.1,
            &signed,
            &STANDARD.decode(&signature[3..]).unwrap(),
        )
        .unwrap();
        state.0.publish(id, body).await;
        StatusCode::OK
    }

    let variable = |name| std::env::var(name).unwrap();
    let publisher = Publisher::connect(&variable("BROKER_URL"), variable("EVENTS")).await;
    let routes = axum::Router::new()
        .route("/webhooks/relay", axum::routing::post(take))
        .with_state(Arc::new((publisher, load::signing_key())));
    let listener = tokio::net::TcpListener::bind(format!("127.0.0.1:{}", variable("PORT"))).await;
    let listener = listener
        .unwrap()
        .tap_io(|stream| stream.set_nodelay(true).unwrap());
    axum::serve(listener, routes).await.unwrap();
}
