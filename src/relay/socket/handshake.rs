//! Opening the socket through the HTTP client, so that its proxy and CA settings apply.

use http::StatusCode;
use http::header::{
    CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE,
};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use crate::relay::RelayError;
use crate::relay::client::{Answer, Call, Client, MAX_ANSWER_BYTES};

pub type Socket = WebSocketStream<reqwest::Upgraded>;

/// All agents' read buffers together, within the bounds for one.
const READ_BUFFERS_BYTES: usize = 16 * 1024 * 1024;
const READ_BUFFER_BOUNDS: (usize, usize) = (4 * 1024, 16 * 1024);

pub async fn open(client: &Client, agents: usize) -> Result<Socket, RelayError> {
    let key = generate_key();
    // No `subscribed_events`: Relay would delete the queued events of every other type.
    let request = client
        .upgrading(&Call::get(&["v1", "websocket"]))
        .header(CONNECTION, "Upgrade")
        .header(UPGRADE, "websocket")
        .header(SEC_WEBSOCKET_VERSION, "13")
        .header(SEC_WEBSOCKET_KEY, &key);
    let response = request.send().await?;
    let accept = response.headers().get(SEC_WEBSOCKET_ACCEPT);
    let accepted = accept.is_some_and(|value| *value == derive_accept_key(key.as_bytes()));
    match response.status() {
        StatusCode::SWITCHING_PROTOCOLS if accepted => {}
        StatusCode::CONFLICT => return Err(RelayError::webhook_in_the_way()),
        status => {
            Answer::read(response).await?;
            let retry_after = None;
            return Err(RelayError::Foreign {
                status,
                retry_after,
            });
        }
    }
    let (least, most) = READ_BUFFER_BOUNDS;
    let config = WebSocketConfig::default()
        .read_buffer_size((READ_BUFFERS_BYTES / agents.max(1)).clamp(least, most))
        .max_message_size(Some(MAX_ANSWER_BYTES))
        .max_frame_size(Some(MAX_ANSWER_BYTES));
    let stream = response.upgrade().await?;
    Ok(WebSocketStream::from_raw_socket(stream, Role::Client, Some(config)).await)
}
