//! One WebSocket connection on `current`.

use std::{io::Write, time::Instant};

use axum::extract::{
    FromRequestParts,
    ws::{CloseFrame, Message, Utf8Bytes, WebSocket, WebSocketUpgrade},
};
use bytes::Bytes;
use futures_util::{FutureExt, SinkExt};
use serde::Deserialize;
use serde_json::json;
use tokio::{sync::mpsc, time};

use super::{
    Answer, Call,
    refusal::{CONFLICT, INVALID, require},
    stream::{Order, Wish, error_frame},
    subscription::EVENT_TYPES,
};
use crate::sim::{Agent, Heartbeat, Via, ids::Millis, state::State};

const PING: &str = r#"{"type":"ping"}"#;
const PONG: &str = r#"{"type":"pong"}"#;

/// How long a client has to answer a close frame.
const CLOSE_TIMEOUT: time::Duration = time::Duration::from_secs(5);

pub async fn upgrade(agent: Agent, mut call: Call) -> Answer {
    let observe = call.parameter("observe");
    require(
        matches!(observe.as_deref(), None | Some("true" | "false")),
        "observe must be true or false.",
    )?;
    let mut event_types: Vec<_> = call.parameters("subscribed_events").collect();
    require(
        event_types.len() <= 64,
        "subscribed_events takes 64 names at most.",
    )?;
    event_types.retain(|name| EVENT_TYPES.contains(&name.as_str()));
    if agent.read(|state| !state.webhooks.subscriptions.is_empty()) {
        return Err(CONFLICT
            .because("This agent has a webhook subscription; delete it to use the WebSocket."));
    }
    let wish = Wish {
        observe: observe.as_deref() == Some("true"),
        event_types,
    };
    let upgrade = WebSocketUpgrade::from_request_parts(&mut call.head, &()).await;
    let upgrade = upgrade.map_err(|rejection| INVALID.because(rejection.body_text()))?;
    Ok(upgrade
        .read_buffer_size(4096)
        .max_message_size(64 << 10)
        .on_upgrade(|socket| serve(agent, wish, socket)))
}

async fn serve(agent: Agent, wish: Wish, mut socket: WebSocket) {
    let (sender, orders) = mpsc::unbounded_channel();
    let mut session = agent.update(|state| Session::open(state, wish, sender));
    let ending = session.run(&agent, &mut socket, orders).await;
    agent.update(|state| state.forget_socket(session.id));
    if let Ok(Some(code)) = ending {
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
        socket
            .feed(Message::text(
                json!({"type": "disconnect", "reason": reason}).to_string(),
            ))
            .await?;
    }
    socket
        .send(Message::Close(Some(CloseFrame {
            code,
            reason: reason.into(),
        })))
        .await?;
    // Closing with unread data would reset the connection, and could cost the client these frames.
    while socket.recv().await.transpose()?.is_some() {}
    Ok(())
}

struct Session {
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

impl Session {
    fn open(state: &mut State, wish: Wish, orders: mpsc::UnboundedSender<Order>) -> Self {
        let observing = wish.observe;
        let id = state.admit_socket(wish, orders);
        // Either may have changed since the upgrade was answered.
        if !state.webhooks.subscriptions.is_empty() {
            state.dismiss_sockets(&Order::Close(4410));
        } else if !*state.shared.up.borrow() {
            state.dismiss_sockets(&Order::Vanish);
        }
        let acked_through = state.stream.acked_through;
        let full_sync = state
            .stream
            .full_sync_through
            .filter(|_| !observing)
            .map(|through| through.to_string());
        let mut ready = json!({
            "type": "ready",
            "connection_id": state.mint("con"),
            "acked_through": acked_through.to_string(),
            "full_sync_required": full_sync.is_some(),
            "full_sync_through": full_sync,
            "heartbeat_interval_ms": state.options().heartbeat_interval.as_millis(),
            "max_in_flight": state.options().max_in_flight,
        });
        if observing {
            ready["observational"] = true.into();
        }
        let demand = full_sync
            .map(|through| json!({"type": "full_sync", "through_sequence": through, "reason": "checkpoint_outside_retention"}));
        let outbox = [ready]
            .into_iter()
            .chain(demand)
            .map(|frame| Message::text(frame.to_string()))
            .collect();
        Self {
            id,
            observing,
            sent_through: acked_through,
            acked_through,
            last_heartbeat: time::Instant::now(),
            outbox,
        }
    }

    /// Ends with the code to close with, if the connection should get one.
    async fn run(
        &mut self,
        agent: &Agent,
        socket: &mut WebSocket,
        mut orders: mpsc::UnboundedReceiver<Order>,
    ) -> Result<Option<u16>, axum::Error> {
        let options = &agent.shared().options;
        let period = options
            .heartbeat_interval
            .max(time::Duration::from_millis(1));
        let mut beats = time::interval_at(time::Instant::now() + period, period);
        beats.set_missed_tick_behavior(time::MissedTickBehavior::Delay);
        loop {
            let news = agent.news();
            agent.update(|state| self.fill_window(state));
            // A client that has stopped reading is as dead as one that has stopped pinging.
            let Ok(written) = time::timeout(options.heartbeat_timeout, self.write(socket)).await
            else {
                return Ok(None);
            };
            written?;
            tokio::select! {
                biased;
                order = orders.recv() => match order {
                    Some(Order::Frame(frame)) => self.outbox.push(Message::text(frame)),
                    Some(Order::Close(code)) => return Ok(Some(code)),
                    Some(Order::Vanish) | None => return Ok(None),
                },
                first = socket.recv() => {
                    // Reading all that has arrived lets one write answer many acknowledgements.
                    let mut arrived = Some(first);
                    while let Some(message) = arrived {
                        match message.transpose()? {
                            None => return Ok(None),
                            Some(Message::Close(_)) => return socket.flush().await.map(|()| None),
                            Some(message) => agent.update(|state| self.hear(state, &message)),
                        }
                        arrived = socket.recv().now_or_never();
                    }
                }
                _ = beats.tick() => {
                    if self.last_heartbeat.elapsed() >= options.heartbeat_timeout {
                        return Ok(Some(4408));
                    }
                    if options.heartbeat == Heartbeat::ServerPings && !agent.read(|state| state.switches.ignore_pings) {
                        self.outbox.push(Message::text(json!({"type": "ping", "sent_at": Millis::now()}).to_string()));
                    }
                }
                () = news => {}
            }
        }
    }

    async fn write(&mut self, socket: &mut WebSocket) -> Result<(), axum::Error> {
        for message in self.outbox.drain(..) {
            socket.feed(message).await?;
        }
        socket.flush().await
    }

    fn fill_window(&mut self, state: &mut State) {
        let stream = &state.stream;
        if !stream.admits(self.id)
            || stream.full_sync_through.is_some()
            || state.switches.hold_events
        {
            return;
        }
        let checkpoint = stream.acked_through;
        let head = checkpoint + stream.queue.len() as u64;
        let window_end = checkpoint
            .max(self.acked_through)
            .saturating_add(state.options().max_in_flight);
        let last = if self.observing {
            head
        } else {
            head.min(window_end)
        };
        let now = Instant::now();
        for sequence in self.sent_through.max(checkpoint) + 1..=last {
            let index = state.stream.queue[(sequence - checkpoint - 1) as usize];
            let body = if self.observing {
                state.events[index].body.clone()
            } else {
                state.hand_over(index, Via::Socket, now)
            };
            self.outbox.push(event_frame(sequence, &body));
            self.sent_through = sequence;
        }
    }

    fn hear(&mut self, state: &mut State, message: &Message) {
        let outcome = match message {
            _ if !state.stream.admits(self.id) => Ok(()),
            Message::Text(text) => self.obey(state, text),
            Message::Binary(_) => Err(("invalid_frame", "Frames must be text.")),
            _ => Ok(()),
        };
        if let Err((code, rule)) = outcome {
            state.violation(format!("{code}: {rule}"));
            self.outbox.push(Message::text(error_frame(code, rule)));
        }
    }

    fn obey(&mut self, state: &mut State, text: &str) -> Result<(), (&'static str, &'static str)> {
        const MALFORMED: (&str, &str) = (
            "invalid_frame",
            "The frame is not one that this connection may send.",
        );
        // Relay's edge matches a ping's exact bytes.
        if text == PING {
            self.heartbeat(state, Heartbeat::ClientPings);
            if !state.switches.ignore_pings {
                self.outbox.push(Message::text(PONG));
            }
            return Ok(());
        }
        let frame: ClientFrame = serde_json::from_str(text).map_err(|_| MALFORMED)?;
        let through = frame
            .through_sequence
            .map(|text| parse_sequence(&text).ok_or(MALFORMED))
            .transpose()?;
        match (
            frame.r#type.as_str(),
            through,
            state.stream.full_sync_through,
        ) {
            ("pong", None, _) => self.heartbeat(state, Heartbeat::ServerPings),
            _ if self.observing => return Err(MALFORMED),
            ("ack", Some(_), Some(_)) => {
                return Err(("full_sync_required", "Complete the FULL sync first."));
            }
            ("ack", Some(through), None) if through > self.sent_through => {
                return Err((
                    "ack_out_of_range",
                    "This connection was not sent that sequence.",
                ));
            }
            ("ack", Some(through), None) => {
                self.acked_through = self.acked_through.max(through);
                if !state.switches.lose_acks {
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

    fn heartbeat(&mut self, state: &mut State, style: Heartbeat) {
        state.counts.heartbeats += 1;
        if state.options().heartbeat == style {
            self.last_heartbeat = time::Instant::now();
        }
    }
}

/// Decimal, with no sign and no leading zero.
fn parse_sequence(text: &str) -> Option<u64> {
    text.parse()
        .ok()
        .filter(|_| text == "0" || !text.starts_with(['0', '+']))
}

fn event_frame(sequence: u64, envelope: &[u8]) -> Message {
    let mut frame = Vec::with_capacity(envelope.len() + 64);
    let _infallible = write!(
        frame,
        r#"{{"type":"event","sequence":"{sequence}","event":"#
    );
    frame.extend_from_slice(envelope);
    frame.push(b'}');
    let frame = Bytes::from(frame);
    Utf8Bytes::try_from(frame.clone()).map_or(Message::Binary(frame), Message::Text)
}
