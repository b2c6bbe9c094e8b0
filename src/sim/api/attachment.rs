//! Uploads and downloads. Files stay in memory.

use std::sync::Arc;

use axum::response::IntoResponse;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};

use super::error::{
    ATTACHMENT_PENDING, ApiError, FORBIDDEN, HandlerResult, INVALID, NOT_FOUND, TOO_LARGE, require,
    respond,
};
use super::request::ApiRequest;
use super::response::no_content;
use crate::sim::agent::Agent;
use crate::sim::ids::Millis;
use crate::sim::state::AgentState;
use crate::sim::state::shared::{Attachment, SharedState};

pub const MAX_BYTES: usize = 100 << 20;

fn insert(
    state: &AgentState,
    filename: &str,
    content_type: &str,
    size: usize,
    content: Option<Bytes>,
) -> Arc<str> {
    let id = state.new_id("att");
    let attachment = Attachment {
        owner: state.id.clone(),
        filename: filename.into(),
        content_type: content_type.into(),
        size,
        content,
    };
    let mut attachments = state.shared.attachments.lock();
    attachments.insert(id.clone(), attachment);
    id
}

fn not_found() -> ApiError {
    NOT_FOUND.because("No such attachment.")
}

fn find_own(state: &AgentState, id: &str) -> Result<Attachment, ApiError> {
    let found = state.shared.attachments.lock().get(id).cloned();
    let own = found.filter(|attachment| attachment.owner == state.id);
    own.ok_or_else(not_found)
}

/// The simulator's URL as this client reaches it.
fn origin(state: &AgentState, request: &ApiRequest) -> String {
    request.header("host").map_or_else(|| state.shared.url.clone(), |host| format!("http://{host}"))
}

pub fn check_complete(state: &AgentState, id: &str) -> Result<(), ApiError> {
    let pending = || ATTACHMENT_PENDING.because("The attachment is not uploaded yet.");
    find_own(state, id)?.content.map(drop).ok_or_else(pending)
}

/// Keeps a person's file, and returns its media part.
pub fn received(agent: &Agent, filename: &str, content_type: &str, content: Bytes) -> Value {
    let size = content.len();
    let id = agent.read(|state| insert(state, filename, content_type, size, Some(content)));
    let url = format!("{}/media/files/{id}", agent.shared().url);
    json!({"type": "media", "id": id, "url": url, "filename": filename, "mime_type": content_type, "size_bytes": size})
}

pub fn allocate(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    let body = request.json()?;
    let (Some(filename), Some(content_type), Some(size @ 1..)) =
        (body["filename"].as_str(), body["content_type"].as_str(), body["size_bytes"].as_u64())
    else {
        return Err(INVALID.because("filename, content_type and size_bytes are required."));
    };
    if size > MAX_BYTES as u64 {
        return Err(TOO_LARGE.because("An attachment has 100 MiB at most."));
    }
    let id = insert(state, filename, content_type, size as usize, None);
    let origin = origin(state, request);
    let answer = json!({
        "attachment_id": id,
        "upload_url": format!("{origin}/media/uploads/{id}"),
        "download_url": format!("{origin}/media/files/{id}"),
        "http_method": "PUT",
        "expires_at": Millis(Millis::now().0 + 15 * 60_000),
        "required_headers": {"Content-Type": content_type},
    });
    respond(200, answer)
}

pub fn upload(shared: &SharedState, request: &ApiRequest) -> HandlerResult {
    if request.header("authorization").is_some() {
        return Err(FORBIDDEN.because("An upload must not carry the Agent Token."));
    }
    let mut attachments = shared.attachments.lock();
    let attachment = attachments.get_mut(&*request.id).ok_or_else(not_found)?;
    let same_type = request.header("content-type") == Some(&attachment.content_type);
    require(same_type, "Send the required_headers.")?;
    let same_size = request.body.len() == attachment.size;
    require(same_size, "The upload is not size_bytes long.")?;
    attachment.content = Some(request.body.clone());
    Ok(no_content())
}

pub fn describe(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    let file = find_own(state, &request.id)?;
    let answer = json!({
        "id": request.id, "filename": file.filename, "content_type": file.content_type, "size_bytes": file.size,
        "status": if file.content.is_some() { "complete" } else { "pending" },
        "download_url": format!("{}/media/files/{}", origin(state, request), request.id),
    });
    respond(200, answer)
}

pub fn download(shared: &SharedState, request: &ApiRequest) -> HandlerResult {
    let file = shared.attachments.lock().get(&*request.id).cloned();
    let file = file.ok_or_else(not_found)?;
    let content = file.content.ok_or_else(not_found)?;
    Ok(([(CONTENT_TYPE, file.content_type)], content).into_response())
}

/// The one-step upload of `cursor` and `after`.
pub fn store(state: &mut AgentState, request: &ApiRequest) -> HandlerResult {
    let (Some(content_type), Some(_), size @ 1..) =
        (request.header("content-type"), request.header("content-length"), request.body.len())
    else {
        return Err(INVALID.because("Content-Type, Content-Length and a body are required."));
    };
    let filename = request.header("x-relay-filename").unwrap_or("file");
    let content = Some(request.body.clone());
    let id = insert(state, filename, content_type, size, content);
    let url = format!("{}/media/files/{id}", origin(state, request));
    let attachment =
        json!({"id": id, "url": url, "content_type": content_type, "size_bytes": size});
    respond(201, json!({"attachment": attachment}))
}
