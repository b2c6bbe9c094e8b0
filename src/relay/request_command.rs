//! Turns a `request` command into a call: refuses closed routes, and decides if it may be retried.

use serde::Deserialize;

use super::api::{Api, IdempotencyKey, WriteRoute};
use super::call::Call;
use crate::model::command::{Failure, PathSegment, Request};
use crate::util::json::Loose;

/// The fields in which a body may carry its own idempotency key.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct BodyKeys<'a> {
    idempotency_key: Loose<'a>,
    message_id: Loose<'a>,
    message: Loose<'a>,
}

pub fn call(api: &dyn Api, request: &Request, key: &IdempotencyKey) -> Result<Call, Failure> {
    let path: Vec<&str> = request.path.iter().map(PathSegment::as_str).collect();
    let lower_case: Vec<String> = path.iter().map(|segment| segment.to_lowercase()).collect();
    let route: Vec<&str> = lower_case.iter().map(String::as_str).collect();
    // Routes that take or redirect events stay closed, whatever wildcard `outbound.allow` holds.
    let collection = route.get(1).copied().unwrap_or_default();
    if ["event", "webhook", "websocket"].iter().any(|closed| collection.starts_with(closed)) {
        let message = "no command may reach Relay's event or webhook routes";
        return Err(Failure::new("not_allowed", message));
    }

    let mut call = Call::new(request.method.clone(), &path);
    call.query.clone_from(&request.query);
    let mut call = request.body.iter().fold(call, Call::json);
    if request.method.is_safe() {
        return Ok(call);
    }
    let body = request.body.as_deref().and_then(|body| serde_json::from_str(body.get()).ok());
    let keys: BodyKeys = body.map(Loose::object).unwrap_or_default();
    let has_own_key = keys.message.object::<BodyKeys>().idempotency_key.text().is_some();
    // Relay refuses a header that differs from the body's key.
    call.idempotency_key = (!has_own_key).then(|| key.header(0, 8));
    call.repeatable = match api.write_route(request.method.as_str(), &route) {
        WriteRoute::Repeatable | WriteRoute::Keyed => true,
        WriteRoute::KeyedByMessageId => keys.message_id.text().is_some(),
        WriteRoute::Unkeyed => false,
        WriteRoute::Upload => {
            return Err(Failure::unsupported(
                "on this API version the body of an upload is the file itself, \
                 which a command cannot carry; send a media part with a `url`",
            ));
        }
    };
    Ok(call)
}
