//! Getting past a queued message whose headers the client cannot parse.
//!
//! The server stores any bytes as headers, and the client hangs up on a name with a space in it,
//! or a value that is not UTF-8. One such command would end every session from then on. So the
//! next session looks at the message that the last one stopped before, through an API that wraps
//! it in JSON, and moves it to the end of the queue without those headers.

use std::collections::BTreeMap;

use async_nats::{HeaderMap, HeaderName, StatusCode, header};
use parking_lot::Mutex;
use serde_json::json;

use super::api::confirmation;
use super::link::{Link, in_time};
use super::streams::Stream;
use crate::broker::Result;

const ROOM_FOR_ID: usize = 128;

/// For each queue's subject, the sequence that this process's last consumer did not get to.
static STOPPED_AT: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

pub fn note_stop(stream: &Stream, sequence: u64) {
    STOPPED_AT.lock().insert(stream.subject.clone(), sequence);
}

/// Returns whether there was such a message.
pub async fn move_aside(link: &Link, stream: &Stream) -> Result<bool> {
    let Some(sequence) = STOPPED_AT.lock().get(&stream.subject).copied() else {
        return Ok(false);
    };
    let next = json!({"seq": sequence, "next_by_subj": stream.filter});
    let Some(message) = link.get(&stream.name, next).await? else {
        return Ok(false);
    };
    if is_readable(&message.headers) {
        return Ok(false);
    }
    // With an id, a crash before the removal leaves no second copy.
    let id = format!("moved {} {}", message.sequence, message.time);
    let mut headers = HeaderMap::new();
    headers.insert(header::NATS_MESSAGE_ID, id);
    let fits = message.body.len() + ROOM_FOR_ID <= stream.size_limit;
    let copy = link.write(
        stream.subject.clone(),
        fits.then_some(headers),
        message.body.into(),
    );
    confirmation(in_time(copy).await?)?;
    link.remove(&stream.name, message.sequence).await?;
    tracing::warn!(
        stream = stream.name,
        sequence = message.sequence,
        "A message had unreadable headers, and was moved to the end of its queue without them. \
         Have its sender use header names of ASCII without spaces, and values of UTF-8."
    );
    Ok(true)
}

/// Whether the client's parser takes this header block.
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
            let name = line
                .split_once(':')
                .map(|(name, _)| name.parse::<HeaderName>());
            line.is_empty() || continues || matches!(name, Some(Ok(_)))
        })
}
