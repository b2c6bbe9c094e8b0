//! Which routes each API version has.

use http::Method;

use super::error::HandlerResult;
use super::request::ApiRequest;
use super::{action, attachment, history, identity, poll, send, subscription};
use crate::sim::options::Generation::{After, Current, Cursor};
use crate::sim::options::Options;
use crate::sim::record::Route;
use crate::sim::state::AgentState;
use crate::sim::state::shared::SharedState;

pub type RouteEntry = (Route, RouteHandler);

#[derive(Clone, Copy)]
pub enum RouteHandler {
    /// Needs no token.
    Open(fn(&SharedState, &ApiRequest) -> HandlerResult),
    /// Answers at once, from the agent's state.
    Agent(fn(&mut AgentState, &ApiRequest) -> HandlerResult),
    Poll,
    Socket,
}

/// The endpoint, and the id in the path (or nothing).
pub fn resolve<'a>(
    options: &Options,
    method: &Method,
    path: &'a str,
) -> (Option<RouteEntry>, &'a str) {
    let mut segments: Vec<&str> = path.split('/').skip(1).collect();
    let mut id = "";
    if let [_, collection, rest @ ..] = segments.as_mut_slice() {
        match (*collection, options.says_chat()) {
            ("conversations", false) => *collection = "chats",
            ("chats", false) => return (None, id),
            _ => {}
        }
        if let (Some(segment), false) =
            (rest.first_mut(), matches!(*collection, "agents" | "events"))
        {
            id = std::mem::replace(segment, "{id}");
        }
    }
    (endpoint(options, method.as_str(), &segments.join("/")), id)
}

/// `path` says `chats` in every API version.
#[rustfmt::skip]
fn endpoint(options: &Options, method: &str, path: &str) -> Option<RouteEntry> {
    use RouteHandler::{Agent, Open};
    let single = options.generation == After && options.single_webhook;
    Some(match (options.generation, method, path) {
        (Current, "GET", "v1/me") if !options.early_revision => (Route::Identity, Agent(identity::me)),
        (Current, "GET", "v1/contact_card") => (Route::Identity, Agent(identity::contact_card)),
        (Cursor | After, "GET", "v1/agents/me") => (Route::Identity, Agent(identity::agent)),

        (Current, "GET", "v1/websocket") => (Route::Socket, RouteHandler::Socket),
        (Cursor | After, "GET", "v1/events") => (Route::Poll, RouteHandler::Poll),
        (Cursor, "POST", "v1/events/reconcile") => (Route::Reconcile, Agent(poll::reconcile)),

        (Current, "POST", "v1/chats/{id}/messages" | "v1/messages" | "v1/chats") => (Route::Send, Agent(send::current)),
        (Cursor, "POST", "v1/messages") => (Route::Send, Agent(send::cursor)),
        (After, "POST", "v1/messages" | "v1/chats/{id}/messages" | "v2/chats/{id}/messages") => (Route::Send, Agent(send::after)),

        (_, "POST", "v1/messages/{id}/reactions") => (Route::React, Agent(action::react)),
        (_, "POST", "v1/chats/{id}/typing") | (Current, "DELETE", "v1/chats/{id}/typing") => (Route::Typing, Agent(action::typing)),
        (_, "POST", "v1/chats/{id}/read")
        | (Cursor | After, "POST", "v1/chats/{id}/delivered")
        | (Cursor, "POST", "v1/chats/{id}/responding") => (Route::Read, Agent(action::receipt)),

        (_, "GET", "v1/chats") => (Route::Chats, Agent(history::chats)),
        (_, "GET", "v1/chats/{id}") => (Route::Chats, Agent(history::chat)),
        (_, "GET", "v1/chats/{id}/messages") => (Route::History, Agent(history::messages)),
        (Current, "GET", "v1/messages/{id}") => (Route::History, Agent(history::message)),

        (Current, "POST", "v1/attachments") => (Route::Attachment, Agent(attachment::allocate)),
        (Cursor | After, "POST", "v1/attachments") => (Route::Attachment, Agent(attachment::store)),
        (Current, "GET", "v1/attachments/{id}") => (Route::Attachment, Agent(attachment::describe)),
        (Current, "PUT", "media/uploads/{id}") => (Route::Attachment, Open(attachment::upload)),
        (_, "GET", "media/files/{id}") => (Route::Attachment, Open(attachment::download)),

        (Current, "GET", "v1/webhook-events") => (Route::Webhooks, Agent(subscription::event_types)),
        (Current, "GET", "v1/webhook-subscriptions") => (Route::Webhooks, Agent(subscription::list)),
        (Current, "POST", "v1/webhook-subscriptions") => (Route::Webhooks, Agent(subscription::create)),
        (Current, "GET", "v1/webhook-subscriptions/{id}") => (Route::Webhooks, Agent(subscription::show)),
        (Current, "PUT", "v1/webhook-subscriptions/{id}") => (Route::Webhooks, Agent(subscription::change)),
        (Current, "DELETE", "v1/webhook-subscriptions/{id}") => (Route::Webhooks, Agent(subscription::delete)),
        (_, "GET" | "PUT" | "DELETE", "v1/webhook") if single => (Route::Webhooks, Agent(subscription::single)),
        _ if single => return None,
        (Cursor | After, "GET", "v1/webhooks") => (Route::Webhooks, Agent(subscription::list)),
        (Cursor | After, "POST", "v1/webhooks") => (Route::Webhooks, Agent(subscription::create)),
        (Cursor | After, "PATCH", "v1/webhooks/{id}") => (Route::Webhooks, Agent(subscription::change)),
        (Cursor | After, "DELETE", "v1/webhooks/{id}") => (Route::Webhooks, Agent(subscription::delete)),
        (Cursor | After, "POST", "v1/webhooks/{id}/rotate-secret") => (Route::Webhooks, Agent(subscription::rotate)),
        _ => return None,
    })
}
