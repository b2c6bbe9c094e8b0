//! The WebSocket of the `current` generation.

mod frame;
mod handshake;
mod window;

use std::future::poll_fn;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, Fuse, FusedFuture};
use futures_util::{FutureExt, SinkExt, StreamExt, TryFutureExt};
use tokio::task::yield_now;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::CloseFrame;
use tokio_util::sync::CancellationToken;

use self::frame::Frame;
use self::handshake::Socket;
use self::window::Window;
use super::RelayError;
use super::client::Client;
use super::error::REPLACE_THE_TOKEN;
use crate::problem::Problem;
use crate::source::{Gap, Halted, Reservation, Resume, Sink, SourceError};

const READY_WITHIN: Duration = Duration::from_secs(15);
const CLOSE_WITHIN: Duration = Duration::from_secs(1);
const SHORTEST_SILENCE: Duration = Duration::from_secs(3);
/// Relay does not say how many events wait. If it has sent none for this long, none does.
const IDLE_AFTER: Duration = Duration::from_millis(2500);
/// Its answer shows that a new socket has caught up.
const FIRST_PING_AFTER: Duration = Duration::from_secs(3);
/// Half of Relay's window: the broker works on one half while the bridge reads the other.
const PASS_ON_EVERY: u64 = 32;

const NORMAL_CLOSURE: u16 = 1000;
const PROTOCOL_ERROR: u16 = 4002;
/// Also when the broker fails: 4001 would blame the event, and Relay records that.
const RECONNECTING: u16 = 4003;

pub async fn run(
    client: &Client,
    sink: &dyn Sink,
    stop: &CancellationToken,
) -> Result<(), SourceError> {
    let open = async {
        let _turn = sink.capacity().request_turn(0).await;
        Box::pin(handshake::open(client, sink.capacity().agents())).await
    };
    let Some(socket) = stop.run_until_cancelled(open).await else {
        return Ok(());
    };
    let mut connection = Connection(socket?);
    let outcome = connection.receive(sink, stop).await;
    let code = match &outcome {
        Ok(()) => NORMAL_CLOSURE,
        Err(SourceError::Relay(RelayError::Protocol(_))) => PROTOCOL_ERROR,
        Err(_) => RECONNECTING,
    };
    timeout(CLOSE_WITHIN, connection.close(code)).await.ok();
    outcome
}

struct Connection(Socket);

impl Connection {
    /// Nothing in this loop waits for the broker, so the bridge's pings go on however slow that is.
    async fn receive(
        &mut self,
        sink: &dyn Sink,
        stop: &CancellationToken,
    ) -> Result<(), SourceError> {
        let Some(ready) = stop.run_until_cancelled(self.ready()).await else {
            return Ok(());
        };
        let (acked_through, heartbeat, relays_window) = ready?;
        sink.connected(relays_window, Resume::AckedThrough(acked_through));

        let mut window = Window::after(acked_through);
        let mut full_sync: Fuse<BoxFuture<Result<u64, Halted>>> = Fuse::terminated();
        // An event that has been read, and waits for room among those of all agents.
        let mut waiting: Fuse<BoxFuture<(u64, Bytes, Reservation)>> = Fuse::terminated();
        let mut pings = interval_at(Instant::now() + heartbeat.min(FIRST_PING_AFTER), heartbeat);
        pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut silence, mut idle_since) = (Duration::ZERO, Instant::now());
        let mut awaits_catch_up = sink.awaits_catch_up();
        let mut stopped = std::pin::pin!(stop.cancelled());
        loop {
            let reads = window.has_room() && waiting.is_terminated();
            tokio::select! {
                biased;
                through = poll_fn(|context| window.poll_confirmed(context)) => {
                    self.acknowledge(sink, through?).await?;
                    idle_since = Instant::now();
                }
                () = &mut stopped => break,
                _ = pings.tick() => {
                    if silence >= SHORTEST_SILENCE.max(heartbeat * 2) {
                        return Err(lost(format!("no pong for {silence:?}")).into());
                    }
                    // A pong cannot be heard while the socket is not read.
                    if reads {
                        silence += heartbeat;
                    }
                    self.send(frame::ping()).await?;
                }
                through = &mut full_sync => {
                    let through = through?;
                    window = Window::after(through);
                    sink.acknowledging(through);
                    self.send(frame::full_sync_complete(through)).await?;
                    idle_since = Instant::now();
                }
                (sequence, body, room) = &mut waiting => {
                    window.admit(sequence, body, room, |body| sink.offer(body))?;
                }
                frame = self.next(), if reads => {
                    silence = Duration::ZERO;
                    match frame? {
                        Frame::Event { sequence, body } if full_sync.is_terminated() => {
                            match sink.capacity().try_reserve(body.len()) {
                                Some(room) => window.admit(sequence, body, room, |body| sink.offer(body))?,
                                None => {
                                    let room = sink.capacity().reserve(1, body.len());
                                    waiting = room.map(move |room| (sequence, body, room)).boxed().fuse();
                                }
                            }
                            if sequence % PASS_ON_EVERY == 0 {
                                yield_now().await;
                            }
                            continue;
                        }
                        Frame::FullSync { through } => {
                            let reported = sink.report(Gap::FullSync { through });
                            full_sync = reported.map_ok(move |()| through).boxed().fuse();
                        }
                        Frame::Ping => self.send(frame::pong()).await?,
                        Frame::Other => {}
                        _ => return Err(out_of_turn().into()),
                    }
                    // Silence alone could be a dead link, so it takes a frame to end it.
                    if window.is_empty() && full_sync.is_terminated() && idle_since.elapsed() >= IDLE_AFTER {
                        sink.caught_up();
                    }
                }
                Ok(()) = awaits_catch_up.changed() => self.send(frame::ping()).await?,
            }
        }
        while !window.is_empty() {
            let through = poll_fn(|context| window.poll_confirmed(context)).await?;
            self.acknowledge(sink, through).await?;
        }
        Ok(())
    }

    async fn acknowledge(&mut self, sink: &dyn Sink, through: u64) -> Result<(), RelayError> {
        sink.acknowledging(through);
        self.send(frame::ack(through)).await
    }

    /// Relay's checkpoint, heartbeat interval and window.
    async fn ready(&mut self) -> Result<(u64, Duration, usize), RelayError> {
        let first = async {
            loop {
                match self.next().await? {
                    Frame::Ready {
                        acked_through,
                        heartbeat_ms,
                        window,
                    } => {
                        let heartbeat = Duration::from_millis(heartbeat_ms.clamp(10, 300_000));
                        return Ok((acked_through, heartbeat, window));
                    }
                    Frame::Ping => self.send(frame::pong()).await?,
                    Frame::Other => {}
                    _ => return Err(out_of_turn()),
                }
            }
        };
        let late = |_| lost("the socket opened, but no `ready` came");
        timeout(READY_WITHIN, first).await.map_err(late)?
    }

    /// The next frame. Those that end the connection become errors. Cancel-safe.
    async fn next(&mut self) -> Result<Frame, RelayError> {
        let message = self
            .0
            .next()
            .await
            .ok_or_else(|| lost("the socket closed"))?;
        match message.map_err(lost)? {
            Message::Text(text) => match Frame::parse(&text)? {
                Frame::Error { code, retryable } => Err(refusal(&code, retryable)),
                Frame::Disconnect { reason } => Err(match reason.as_str() {
                    "revoked" => closure(4401),
                    "webhook_configured" => closure(4410),
                    _ => lost(format!("Relay is closing the socket ({reason})")),
                }),
                frame => Ok(frame),
            },
            Message::Close(frame) => Err(closure(frame.map_or(1005, |frame| frame.code.into()))),
            _ => Ok(Frame::Other),
        }
    }

    async fn send(&mut self, message: Message) -> Result<(), RelayError> {
        self.0.send(message).await.map_err(lost)
    }

    /// Waits for Relay's side to close: by then it has read the last ack, and a successor's socket
    /// will be the only one.
    async fn close(&mut self, code: u16) {
        let frame = CloseFrame {
            code: code.into(),
            reason: "".into(),
        };
        if self.0.close(Some(frame)).await.is_ok() {
            while let Some(Ok(_)) = self.0.next().await {}
        }
    }
}

fn lost(cause: impl ToString) -> RelayError {
    RelayError::Connection(cause.to_string())
}

fn out_of_turn() -> RelayError {
    RelayError::Protocol("a frame came out of turn".into())
}

fn closure(code: u16) -> RelayError {
    let cause = format!("Relay closed the socket with code {code}");
    let fix = match code {
        4410 => return RelayError::webhook_in_the_way(),
        4401 => REPLACE_THE_TOKEN,
        4400..=4499 if code != 4408 => {
            "Relay asks clients not to return. Run `relay-bridge check`."
        }
        _ => return lost(cause),
    };
    RelayError::Setup(Problem::new(cause, fix))
}

fn refusal(code: &str, retryable: bool) -> RelayError {
    let cause = format!("Relay reported `{code}` on the socket");
    match retryable {
        true => lost(cause),
        false => RelayError::Setup(Problem::new(
            cause,
            "Check the token, and that no other program uses it.",
        )),
    }
}
