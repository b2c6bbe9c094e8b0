//! Gets past a queued message whose headers the library cannot parse.
//!
//! The server stores any bytes as headers, but the library drops the connection on a name with a
//! space in it, or a value that is not UTF-8. One such command would end every session from then
//! on. So a new session fetches the message at which the last one stopped, through an API that
//! wraps it in JSON. If it is unreadable, it moves to the end of the queue without its headers.

use std::collections::BTreeMap;

use async_nats::{HeaderMap, HeaderName, StatusCode, header};
use parking_lot::Mutex;

use super::api::{decode, timestamp};
use super::client::NatsClient;
use super::provision::ResolvedStream;
use super::write_queue::{stored_sequence, with_write_timeout};
use crate::broker::Result;

/// The most bytes that the header block with a moved message's id takes.
const ID_HEADER_SIZE: usize = 128;

/// For each queue's subject, the first sequence that this process's last consumer did not receive.
static STOPPED_AT: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

pub fn note_stop(stream: &ResolvedStream, sequence: u64) {
    STOPPED_AT.lock().insert(stream.subject.clone(), sequence);
}

/// Returns whether there was an unreadable message to move.
pub async fn move_to_end(client: &NatsClient, stream: &ResolvedStream) -> Result<bool> {
    let Some(sequence) = STOPPED_AT.lock().get(&stream.subject).copied() else {
        return Ok(false);
    };
    let next = client.api.first_message(&stream.name, &stream.filter, sequence);
    let Some(message) = next.await? else {
        return Ok(false);
    };
    if is_readable(&decode(message.headers.as_deref().unwrap_or_default())?) {
        return Ok(false);
    }
    // With an id, a crash before the deletion leaves no second copy.
    let id = format!("moved {} {}", message.sequence, timestamp(message.time));
    let mut headers = HeaderMap::new();
    headers.insert(header::NATS_MESSAGE_ID, id);
    let body = decode(&message.payload)?;
    let headers = (body.len() + ID_HEADER_SIZE <= stream.size_limit).then_some(headers);
    let copy = client.writes.write(stream.subject.clone(), headers, body.into());
    stored_sequence(with_write_timeout(copy).await?)?;
    client.api.delete_message(&stream.name, message.sequence).await?;
    tracing::warn!(
        stream = stream.name,
        sequence = message.sequence,
        "A message had unreadable headers, and was moved to the end of its queue without them. \
         Have its sender use header names of ASCII without spaces, and values of UTF-8."
    );
    Ok(true)
}

/// Whether the library's connection would parse this header block. That parser is private.
fn is_readable(headers: &[u8]) -> bool {
    let Ok(headers) = std::str::from_utf8(headers) else {
        return false;
    };
    let mut lines = headers.lines();
    let Some(first) = lines.next() else {
        return true;
    };
    let Some(status) = first.strip_prefix("NATS/1.0").map(str::trim) else {
        return false;
    };
    let code = status.split(' ').next().unwrap_or_default();
    let mut may_continue = false;
    (code.is_empty() || code.parse::<StatusCode>().is_ok())
        && lines.all(|line| {
            let continues = may_continue && line.starts_with(char::is_whitespace);
            may_continue = !line.is_empty();
            let name = line.split_once(':').map(|(name, _)| name.parse::<HeaderName>());
            line.is_empty() || continues || matches!(name, Some(Ok(_)))
        })
}
