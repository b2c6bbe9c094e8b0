//! Uploads and downloads. Files stay in memory.

use std::sync::Arc;

use axum::response::IntoResponse;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};

use super::{
    Answer, Call, no_content,
    refusal::{ATTACHMENT_PENDING, FORBIDDEN, INVALID, NOT_FOUND, Refusal, TOO_LARGE, require},
    reply,
};
use crate::sim::{Agent, ids::Millis, state::State, world::Shared};

pub const LARGEST: usize = 100 << 20;

#[derive(Clone)]
pub struct Attachment {
    owner: Arc<str>,
    filename: String,
    content_type: String,
    size: usize,
    /// `None` until it is uploaded.
    content: Option<Bytes>,
}

fn keep(
    state: &State,
    filename: &str,
    content_type: &str,
    size: usize,
    content: Option<Bytes>,
) -> Arc<str> {
    let id = state.mint("att");
    let attachment = Attachment {
        owner: state.id.clone(),
        filename: filename.into(),
        content_type: content_type.into(),
        size,
        content,
    };
    state
        .shared
        .attachments
        .lock()
        .insert(id.clone(), attachment);
    id
}

fn missing() -> Refusal {
    NOT_FOUND.because("No such attachment.")
}

fn owned(state: &State, id: &str) -> Result<Attachment, Refusal> {
    state
        .shared
        .attachments
        .lock()
        .get(id)
        .filter(|attachment| attachment.owner == state.id)
        .cloned()
        .ok_or_else(missing)
}

/// The simulator's URL as this client reaches it.
fn origin(state: &State, call: &Call) -> String {
    call.header("host")
        .map_or_else(|| state.shared.url.clone(), |host| format!("http://{host}"))
}

pub fn check_complete(state: &State, id: &str) -> Result<(), Refusal> {
    owned(state, id)?
        .content
        .map(drop)
        .ok_or_else(|| ATTACHMENT_PENDING.because("The attachment is not uploaded yet."))
}

/// Keeps a person's file, and returns its media part.
pub fn received(agent: &Agent, filename: &str, content_type: &str, content: Bytes) -> Value {
    let size = content.len();
    let id = agent.read(|state| keep(state, filename, content_type, size, Some(content)));
    let url = format!("{}/media/files/{id}", agent.shared().url);
    json!({"type": "media", "id": id, "url": url, "filename": filename, "mime_type": content_type, "size_bytes": size})
}

pub fn allocate(state: &mut State, call: &Call) -> Answer {
    let body = call.json()?;
    let (Some(filename), Some(content_type), Some(size @ 1..)) = (
        body["filename"].as_str(),
        body["content_type"].as_str(),
        body["size_bytes"].as_u64(),
    ) else {
        return Err(INVALID.because("filename, content_type and size_bytes are required."));
    };
    if size > LARGEST as u64 {
        return Err(TOO_LARGE.because("An attachment has 100 MiB at most."));
    }
    let (id, origin) = (
        keep(state, filename, content_type, size as usize, None),
        origin(state, call),
    );
    let answer = json!({
        "attachment_id": id,
        "upload_url": format!("{origin}/media/uploads/{id}"),
        "download_url": format!("{origin}/media/files/{id}"),
        "http_method": "PUT",
        "expires_at": Millis(Millis::now().0 + 15 * 60_000),
        "required_headers": {"Content-Type": content_type},
    });
    Ok(reply(200, answer.to_string()))
}

pub fn upload(shared: &Shared, call: &Call) -> Answer {
    if call.header("authorization").is_some() {
        return Err(FORBIDDEN.because("An upload must not carry the Agent Token."));
    }
    let mut attachments = shared.attachments.lock();
    let attachment = attachments.get_mut(call.id.as_str()).ok_or_else(missing)?;
    require(
        call.header("content-type") == Some(&attachment.content_type),
        "Send the required_headers.",
    )?;
    require(
        call.body.len() == attachment.size,
        "The upload is not size_bytes long.",
    )?;
    attachment.content = Some(call.body.clone());
    no_content()
}

pub fn describe(state: &mut State, call: &Call) -> Answer {
    let Attachment {
        filename,
        content_type,
        size,
        content,
        ..
    } = owned(state, &call.id)?;
    let answer = json!({
        "id": call.id, "filename": filename, "content_type": content_type, "size_bytes": size,
        "status": if content.is_some() { "complete" } else { "pending" },
        "download_url": format!("{}/media/files/{}", origin(state, call), call.id),
    });
    Ok(reply(200, answer.to_string()))
}

pub fn download(shared: &Shared, call: &Call) -> Answer {
    let attachment = shared
        .attachments
        .lock()
        .get(call.id.as_str())
        .cloned()
        .ok_or_else(missing)?;
    Ok((
        [(CONTENT_TYPE, attachment.content_type)],
        attachment.content.ok_or_else(missing)?,
    )
        .into_response())
}

/// The one-step upload of `cursor` and `after`.
pub fn store(state: &mut State, call: &Call) -> Answer {
    let (Some(content_type), Some(_), size @ 1..) = (
        call.header("content-type"),
        call.header("content-length"),
        call.body.len(),
    ) else {
        return Err(INVALID.because("Content-Type, Content-Length and a body are required."));
    };
    let id = keep(
        state,
        call.header("x-relay-filename").unwrap_or("file"),
        content_type,
        size,
        Some(call.body.clone()),
    );
    let url = format!("{}/media/files/{id}", origin(state, call));
    Ok(reply(201, json!({"attachment": {"id": id, "url": url, "content_type": content_type, "size_bytes": size}}).to_string()))
}
