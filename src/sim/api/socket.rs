//! Serves one WebSocket connection on `current`.

use std::io::Write;

use axum::extract::FromRequestParts;
use axum::extract::ws::{CloseFrame, Message, Utf8Bytes, WebSocket, WebSocketUpgrade};
use bytes::Bytes;
use futures_util::{FutureExt, SinkExt};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time;

use super::error::{CONFLICT, HandlerResult, INVALID, require};
use super::request::ApiRequest;
use super::subscription::EVENT_TYPES;
use crate::sim::agent::Agent;
use crate::sim::ids::{Millis, instant_now};
use crate::sim::options::Heartbeat;
use crate::sim::record::Via;
use crate::sim::socket_queue::error_frame;
use crate::sim::state::AgentState;
use crate::sim::state::sockets::{SocketCommand, SocketOptions};

const PING: &str = r#"{"type":"ping"}"#;
const PONG: &str = r#"{"type":"pong"}"#;

/// How long a client has to answer a close frame.
const CLOSE_TIMEOUT: time::Duration = time::Duration::from_secs(5);

pub async fn upgrade(agent: Agent, mut request: ApiRequest) -> HandlerResult {
    let observe = request.parameter("observe");
    let is_flag = matches!(observe.as_deref(), None | Some("true" | "false"));
    require(is_flag, "observe must be true or false.")?;
    let mut event_types: Vec<_> = request.parameters("subscribed_events").collect();
    let fits = event_types.len() <= 64;
    require(fits, "subscribed_events takes 64 names at most.")?;
    event_types.retain(|name| EVENT_TYPES.contains(&name.as_str()));
    if agent.read(|state| !state.webhooks.subscriptions.is_empty()) {
        return Err(CONFLICT
            .because("This agent has a webhook subscription; delete it to use the WebSocket."));
    }
    let requested = SocketOptions { observe: observe.as_deref() == Some("true"), event_types };
    let upgrade = WebSocketUpgrade::from_request_parts(&mut request.head, &()).await;
    let upgrade = upgrade.map_err(|rejection| INVALID.because(rejection.body_text()))?;
    Ok(upgrade
        .read_buffer_size(4096)
        .max_message_size(64 << 10)
        .on_upgrade(|socket| serve(agent, requested, socket)))
}

async fn serve(agent: Agent, requested: SocketOptions, mut socket: WebSocket) {
    let (sender, commands) = mpsc::unbounded_channel();
    let mut served = agent.update(|state| ServedSocket::open(state, requested, sender));
    let close_code = served.run(&agent, &mut socket, commands).await;
    agent.update(|state| state.remove_socket(served.id));
    if let Ok(Some(code)) = close_code {
        let _client_may_be_gone = time::timeout(CLOSE_TIMEOUT, close(socket, code)).await;
    }
}

async fn close(mut socket: WebSocket, code: u16) -> Result<(), axum::Error> {
    let reason = match code {
        1011 | 1012 => "restart",
        4401 => "revoked",
        4408 => "heartbeat_timeout",
        4410 => "webhook_configured",
        _ => "",
    };
    if !reason.is_empty() {
        let disconnect = json!({"type": "disconnect", "reason": reason});
        socket.feed(Message::text(disconnect.to_string())).await?;
    }
    let reason = reason.into();
    let frame = CloseFrame { code, reason };
    socket.send(Message::Close(Some(frame))).await?;
    // Closing with unread data would reset the connection, and could cost the client these frames.
    while socket.recv().await.transpose()?.is_some() {}
    Ok(())
}

struct ServedSocket {
    id: u64,
    observing: bool,
    sent_through: u64,
    /// Ahead of the checkpoint while acknowledgements are being lost.
    acked_through: u64,
    last_heartbeat: time::Instant,
    outbox: Vec<Message>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClientFrame {
    r#type: String,
    through_sequence: Option<String>,
}

impl ServedSocket {
    fn open(
        state: &mut AgentState,
        requested: SocketOptions,
        commands: mpsc::UnboundedSender<SocketCommand>,
    ) -> Self {
        let observing = requested.observe;
        let id = state.add_socket(requested, commands);
        // Either may have changed since the upgrade was answered.
        if !state.webhooks.subscriptions.is_empty() {
            state.close_all_sockets(&SocketCommand::Close(4410));
        } else if !state.shared.is_up() {
            state.close_all_sockets(&SocketCommand::Cut);
        }
        let acked_through = state.sockets.acked_through;
        let full_sync = state.sockets.full_sync_through.filter(|_| !observing);
        let full_sync = full_sync.map(|through| through.to_string());
        let mut ready = json!({
            "type": "ready",
            "connection_id": state.new_id("con"),
            "acked_through": acked_through.to_string(),
            "full_sync_required": full_sync.is_some(),
            "full_sync_through": full_sync,
            "heartbeat_interval_ms": state.options().heartbeat_interval.as_millis(),
            "max_in_flight": state.options().max_in_flight,
        });
        if observing {
            ready["observational"] = true.into();
        }
        let full_sync_frame = full_sync
            .map(|through| json!({"type": "full_sync", "through_sequence": through, "reason": "checkpoint_outside_retention"}));
        let frames = [ready].into_iter().chain(full_sync_frame);
        let outbox = frames.map(|json| Message::text(json.to_string())).collect();
        Self {
            id,
            observing,
            sent_through: acked_through,
            acked_through,
            last_heartbeat: time::Instant::now(),
            outbox,
        }
    }

    /// Serves until the connection ends. Returns the close code to send, if any.
    async fn run(
        &mut self,
        agent: &Agent,
        socket: &mut WebSocket,
        mut commands: mpsc::UnboundedReceiver<SocketCommand>,
    ) -> Result<Option<u16>, axum::Error> {
        let options = &agent.shared().options;
        let period = options.heartbeat_interval.max(time::Duration::from_millis(1));
        let mut heartbeats = time::interval_at(time::Instant::now() + period, period);
        heartbeats.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        loop {
            let changed = agent.changed();
            agent.update(|state| self.fill_window(state));
            // A client that has stopped reading is as dead as one that has stopped pinging.
            let Ok(written) = time::timeout(options.heartbeat_timeout, self.write(socket)).await
            else {
                return Ok(None);
            };
            written?;
            tokio::select! {
                biased;
                command = commands.recv() => match command {
                    Some(SocketCommand::Frame(frame)) => self.outbox.push(Message::text(frame)),
                    Some(SocketCommand::Close(code)) => return Ok(Some(code)),
                    Some(SocketCommand::Cut) | None => return Ok(None),
                },
                first = socket.recv() => {
                    // Reading all that has arrived lets one write answer many acknowledgements.
                    let mut arrived = Some(first);
                    while let Some(message) = arrived {
                        match message.transpose()? {
                            None => return Ok(None),
                            Some(Message::Close(_)) => return socket.flush().await.map(|()| None),
                            Some(message) => agent.update(|state| self.handle_message(state, &message)),
                        }
                        arrived = socket.recv().now_or_never();
                    }
                }
                _ = heartbeats.tick() => {
                    if self.last_heartbeat.elapsed() >= options.heartbeat_timeout {
                        return Ok(Some(4408));
                    }
                    if options.heartbeat == Heartbeat::ServerPings && !agent.read(|state| state.disruptions.ignore_pings) {
                        self.outbox.push(Message::text(json!({"type": "ping", "sent_at": Millis::now()}).to_string()));
                    }
                }
                () = changed => {}
            }
        }
    }

    async fn write(&mut self, socket: &mut WebSocket) -> Result<(), axum::Error> {
        for message in self.outbox.drain(..) {
            socket.feed(message).await?;
        }
        socket.flush().await
    }

    fn fill_window(&mut self, state: &mut AgentState) {
        let sockets = &state.sockets;
        if !sockets.is_open(self.id)
            || sockets.full_sync_through.is_some()
            || state.disruptions.hold_events
        {
            return;
        }
        let checkpoint = sockets.acked_through;
        let head = checkpoint + sockets.queue.len() as u64;
        let window_end =
            checkpoint.max(self.acked_through).saturating_add(state.options().max_in_flight);
        let last = if self.observing { head } else { head.min(window_end) };
        let now = instant_now();
        for sequence in self.sent_through.max(checkpoint) + 1..=last {
            let index = state.sockets.queue[(sequence - checkpoint - 1) as usize];
            let body = if self.observing {
                state.events[index].body.clone()
            } else {
                state.deliver(index, Via::Socket, now)
            };
            self.outbox.push(event_frame(sequence, &body));
            self.sent_through = sequence;
        }
    }

    fn handle_message(&mut self, state: &mut AgentState, message: &Message) {
        let outcome = match message {
            _ if !state.sockets.is_open(self.id) => Ok(()),
            Message::Text(text) => self.handle_frame(state, text),
            Message::Binary(_) => Err(("invalid_frame", "Frames must be text.")),
            _ => Ok(()),
        };
        if let Err((code, rule)) = outcome {
            state.violation(format!("{code}: {rule}"));
            self.outbox.push(Message::text(error_frame(code, rule)));
        }
    }

    fn handle_frame(
        &mut self,
        state: &mut AgentState,
        text: &str,
    ) -> Result<(), (&'static str, &'static str)> {
        const MALFORMED: (&str, &str) =
            ("invalid_frame", "The frame is not one that this connection may send.");
        // Relay's edge matches a ping's exact bytes.
        if text == PING {
            self.heartbeat(state, Heartbeat::ClientPings);
            if !state.disruptions.ignore_pings {
                self.outbox.push(Message::text(PONG));
            }
            return Ok(());
        }
        let frame: ClientFrame = serde_json::from_str(text).map_err(|_| MALFORMED)?;
        let parse = |text: String| parse_sequence(&text).ok_or(MALFORMED);
        let through = frame.through_sequence.map(parse).transpose()?;
        match (&*frame.r#type, through, state.sockets.full_sync_through) {
            ("pong", None, _) => self.heartbeat(state, Heartbeat::ServerPings),
            _ if self.observing => return Err(MALFORMED),
            ("ack", Some(_), Some(_)) => {
                return Err(("full_sync_required", "Complete the FULL sync first."));
            }
            ("ack", Some(through), None) if through > self.sent_through => {
                return Err(("ack_out_of_range", "This connection was not sent that sequence."));
            }
            ("ack", Some(through), None) => {
                self.acked_through = self.acked_through.max(through);
                if !state.disruptions.lose_acks {
                    state.checkpoint(through);
                }
            }
            ("full_sync_complete", Some(through), Some(due)) if through == due => {
                state.complete_full_sync(through);
                self.sent_through = through;
            }
            ("full_sync_complete", Some(_), _) => {
                return Err(("full_sync_mismatch", "No FULL sync ends at that sequence."));
            }
            _ => return Err(MALFORMED),
        }
        Ok(())
    }

    fn heartbeat(&mut self, state: &mut AgentState, style: Heartbeat) {
        state.counts.heartbeats += 1;
        if state.options().heartbeat == style {
            self.last_heartbeat = time::Instant::now();
        }
    }
}

/// Decimal, with no sign and no leading zero.
fn parse_sequence(text: &str) -> Option<u64> {
    text.parse().ok().filter(|_| text == "0" || !text.starts_with(['0', '+']))
}

fn event_frame(sequence: u64, envelope: &[u8]) -> Message {
    let mut frame = Vec::with_capacity(envelope.len() + 64);
    write!(frame, r#"{{"type":"event","sequence":"{sequence}","#).ok();
    frame.extend_from_slice(br#""event":"#);
    frame.extend_from_slice(envelope);
    frame.push(b'}');
    let frame = Bytes::from(frame);
    Utf8Bytes::try_from(frame.clone()).map_or(Message::Binary(frame), Message::Text)
}
