//! A client that knows nothing of Relay, so that tests can get things wrong on purpose.

use futures_util::{SinkExt, StreamExt};
use relay_bridge::sim::{Agent, Generation, Options, Sim};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{self, Message};

use crate::support::TEST_TIMEOUT;

pub struct Client {
    pub sim: Sim,
    pub agent: Agent,
    http: reqwest::Client,
}

impl Client {
    pub fn quiet(version: Generation) -> Self {
        Self::new(Options::quiet(version))
    }

    pub fn new(options: Options) -> Self {
        relay_bridge::internals::util::tls::choose_provider();
        let sim = Sim::start(options).unwrap();
        let http = reqwest::Client::builder()
            .tls_certs_only([])
            .no_proxy()
            .timeout(TEST_TIMEOUT)
            .build()
            .unwrap();
        Self { agent: sim.agent(), sim, http }
    }

    pub fn request(&self, method: &str, path: &str) -> reqwest::RequestBuilder {
        let url = format!("{}{path}", self.sim.url());
        self.http.request(method.parse().unwrap(), url).bearer_auth(self.agent.token())
    }

    pub async fn get(&self, path: &str) -> (u16, Value) {
        answer(self.request("GET", path)).await
    }

    pub async fn post(&self, path: &str, body: Value) -> (u16, Value) {
        answer(self.request("POST", path).json(&body)).await
    }

    pub async fn post_keyed(&self, path: &str, key: &str, body: Value) -> (u16, Value) {
        answer(self.request("POST", path).header("idempotency-key", key).json(&body)).await
    }

    /// A socket and its `ready` frame, or the status that refused it.
    pub async fn connect(&self, query: &str) -> Result<(Socket, Value), u16> {
        let address = self.sim.address();
        let mut request =
            format!("ws://{address}/v1/websocket{query}").into_client_request().unwrap();
        let bearer = format!("Bearer {}", self.agent.token());
        request.headers_mut().insert("authorization", bearer.parse().unwrap());
        match tokio_tungstenite::client_async(request, TcpStream::connect(address).await.unwrap())
            .await
        {
            Ok((stream, _)) => {
                let mut socket = Socket(stream);
                let ready = socket.next().await;
                Ok((socket, ready))
            }
            Err(tungstenite::Error::Http(response)) => Err(response.status().as_u16()),
            Err(error) => panic!("{error}"),
        }
    }
}

pub async fn answer(request: reqwest::RequestBuilder) -> (u16, Value) {
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap_or_default())
}

/// The status and `error.code` of a refusal, such as `409 conflict`.
pub fn refusal((status, body): (u16, Value)) -> String {
    format!("{status} {}", body["error"]["code"]).replace('"', "")
}

/// A send's body on `current`.
pub fn text_message(text: &str) -> Value {
    json!({"message": {"parts": [{"type": "text", "value": text}]}})
}

pub struct Socket(WebSocketStream<TcpStream>);

impl Socket {
    /// The next frame; a close frame is `{"closed": code}`, and a cut connection `null`.
    pub async fn next(&mut self) -> Value {
        match tokio::time::timeout(TEST_TIMEOUT, self.0.next()).await.unwrap() {
            Some(Ok(Message::Text(text))) => serde_json::from_str(&text).unwrap(),
            Some(Ok(Message::Close(Some(frame)))) => json!({"closed": u16::from(frame.code)}),
            _ => Value::Null,
        }
    }

    pub async fn send(&mut self, frame: &str) {
        self.0.send(Message::text(frame)).await.unwrap();
    }

    pub async fn ack(&mut self, sequence: &str) {
        self.send(&json!({"type": "ack", "through_sequence": sequence}).to_string()).await;
    }

    /// Proves that all frames sent before were handled, and that none was waiting.
    pub async fn expect_quiet(&mut self) {
        self.send(r#"{"type":"ping"}"#).await;
        assert_eq!(self.next().await, json!({"type": "pong"}));
    }
}
