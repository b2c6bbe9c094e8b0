//! Opens the socket through the HTTP client, so that its proxy and CA settings apply.

use http::header::{
    CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE,
};
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use crate::relay::call::Call;
use crate::relay::client::AgentClient;
use crate::relay::error::RelayError;
use crate::relay::response::{MAX_RESPONSE_BYTES, RelayResponse};

pub type WebSocket = WebSocketStream<reqwest::Upgraded>;

/// Divided among the agents. Each socket's share stays within the bounds below.
const TOTAL_READ_BUFFER_BYTES: usize = 16 * 1024 * 1024;
const READ_BUFFER_BOUNDS: (usize, usize) = (4 * 1024, 16 * 1024);

pub async fn open(client: &AgentClient, agents: usize) -> Result<WebSocket, RelayError> {
    let key = generate_key();
    let headers = HeaderMap::from_iter([
        (CONNECTION, HeaderValue::from_static("Upgrade")),
        (UPGRADE, HeaderValue::from_static("websocket")),
        (SEC_WEBSOCKET_VERSION, HeaderValue::from_static("13")),
        (SEC_WEBSOCKET_KEY, key.parse().map_err(RelayError::connection)?),
    ]);
    // No `subscribed_events`: Relay would delete the queued events of every other type.
    let call = Call::get(&["v1", "websocket"]);
    let response = client.upgrade(&call, headers).await?;
    let accept = response.headers().get(SEC_WEBSOCKET_ACCEPT);
    let accepted = accept.is_some_and(|value| *value == derive_accept_key(key.as_bytes()));
    match response.status() {
        StatusCode::SWITCHING_PROTOCOLS if accepted => {}
        StatusCode::CONFLICT => return Err(RelayError::webhook_in_the_way()),
        status => {
            RelayResponse::read(response).await?;
            return Err(RelayError::unexpected(status));
        }
    }
    let (min, max) = READ_BUFFER_BOUNDS;
    let config = WebSocketConfig::default()
        .read_buffer_size((TOTAL_READ_BUFFER_BYTES / agents.max(1)).clamp(min, max))
        .max_message_size(Some(MAX_RESPONSE_BYTES))
        .max_frame_size(Some(MAX_RESPONSE_BYTES));
    let stream = response.upgrade().await?;
    Ok(WebSocketStream::from_raw_socket(stream, Role::Client, Some(config)).await)
}
