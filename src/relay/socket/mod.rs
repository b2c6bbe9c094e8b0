//! Receives events over the WebSocket of the `current` API version.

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
use self::handshake::WebSocket;
use self::window::AckWindow;
use super::client::AgentClient;
use super::error::{REPLACE_THE_TOKEN, RelayError};
use super::source::{Gap, Halted, Reservation, Resume, Sink, SourceError};
use crate::util::problem::Problem;

const READY_TIMEOUT: Duration = Duration::from_secs(15);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// The least time that Relay gets to answer a ping.
const MIN_PONG_TIMEOUT: Duration = Duration::from_secs(3);
/// Relay does not say how many events wait. If it has sent none for this long, none is waiting.
const IDLE_AFTER: Duration = Duration::from_millis(2500);
/// The first ping is early, because its pong shows that a new socket has caught up.
const FIRST_PING_AFTER: Duration = Duration::from_secs(3);
/// Half of Relay's window, so that the broker stores one half while the bridge reads the other.
const YIELD_EVERY: u64 = 32;

const NORMAL_CLOSURE: u16 = 1000;
const PROTOCOL_ERROR: u16 = 4002;
/// Also sent when the broker fails. Code 4001 would blame the event, and Relay records that.
const RECONNECTING: u16 = 4003;

/// Receives on one connection until `stop`, or until it fails.
pub async fn run(
    client: &AgentClient,
    sink: &dyn Sink,
    stop: &CancellationToken,
) -> Result<(), SourceError> {
    let open = async {
        let _permit = sink.capacity().request_permit(0).await;
        // Boxed, so that the future of an idle socket stays small.
        Box::pin(handshake::open(client, sink.capacity().agents())).await
    };
    let Some(socket) = stop.run_until_cancelled(open).await else {
        return Ok(());
    };
    let mut receiver = SocketReceiver(socket?);
    let outcome = receiver.receive(sink, stop).await;
    let code = match &outcome {
        Ok(()) => NORMAL_CLOSURE,
        Err(SourceError::Relay(RelayError::Protocol(_))) => PROTOCOL_ERROR,
        Err(_) => RECONNECTING,
    };
    timeout(CLOSE_TIMEOUT, receiver.close(code)).await.ok();
    outcome
}

struct SocketReceiver(WebSocket);

impl SocketReceiver {
    /// Offers events and acknowledges them. Nothing in the loop waits for the broker, so pings go
    /// on however slow the broker is.
    async fn receive(
        &mut self,
        sink: &dyn Sink,
        stop: &CancellationToken,
    ) -> Result<(), SourceError> {
        let Some(ready) = stop.run_until_cancelled(self.ready()).await else {
            return Ok(());
        };
        let (acked_through, heartbeat, max_in_flight) = ready?;
        sink.connected(max_in_flight, Resume::AckedThrough(acked_through));

        let mut window = AckWindow::after(acked_through);
        let mut full_sync: Fuse<BoxFuture<Result<u64, Halted>>> = Fuse::terminated();
        // An event that has been read, and waits for the capacity that all agents share.
        let mut waiting: Fuse<BoxFuture<(u64, Bytes, Reservation)>> = Fuse::terminated();
        let mut pings = interval_at(Instant::now() + heartbeat.min(FIRST_PING_AFTER), heartbeat);
        pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut silence, mut idle_since) = (Duration::ZERO, Instant::now());
        let mut awaits_catch_up = sink.awaits_catch_up();
        let mut stopped = std::pin::pin!(stop.cancelled());
        loop {
            let is_reading = window.has_room() && waiting.is_terminated();
            tokio::select! {
                biased;
                through = poll_fn(|context| window.poll_confirmed(context)) => {
                    self.acknowledge(sink, through?).await?;
                    idle_since = Instant::now();
                }
                () = &mut stopped => break,
                _ = pings.tick() => {
                    if silence >= MIN_PONG_TIMEOUT.max(heartbeat * 2) {
                        return Err(disconnected(format!("no pong for {silence:?}")).into());
                    }
                    // A pong cannot be heard while the socket is not read.
                    if is_reading {
                        silence += heartbeat;
                    }
                    self.send(frame::ping()).await?;
                }
                through = &mut full_sync => {
                    let through = through?;
                    window = AckWindow::after(through);
                    sink.acknowledging(through);
                    self.send(frame::full_sync_complete(through)).await?;
                    idle_since = Instant::now();
                }
                (sequence, body, reservation) = &mut waiting => {
                    window.admit(sequence, body, reservation, |body| sink.offer(body))?;
                }
                frame = self.next(), if is_reading => {
                    silence = Duration::ZERO;
                    match frame? {
                        Frame::Event { sequence, body } if full_sync.is_terminated() => {
                            if let Some(reserved) = sink.capacity().try_reserve(body.len()) {
                                window.admit(sequence, body, reserved, |body| sink.offer(body))?;
                            } else {
                                let reserve = sink.capacity().reserve(1, body.len());
                                let event = reserve.map(move |reserved| (sequence, body, reserved));
                                waiting = event.boxed().fuse();
                            }
                            if sequence % YIELD_EVERY == 0 {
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
                        _ => return Err(unexpected_frame().into()),
                    }
                    // Silence alone could be a dead connection, so only a frame proves catching up.
                    let is_idle = window.is_empty() && full_sync.is_terminated();
                    if is_idle && idle_since.elapsed() >= IDLE_AFTER {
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

    /// Waits for the `ready` frame. Returns Relay's checkpoint, heartbeat interval and window.
    async fn ready(&mut self) -> Result<(u64, Duration, usize), RelayError> {
        let first = async {
            loop {
                match self.next().await? {
                    Frame::Ready { acked_through, heartbeat_ms, window } => {
                        let heartbeat = Duration::from_millis(heartbeat_ms.clamp(10, 300_000));
                        return Ok((acked_through, heartbeat, window));
                    }
                    Frame::Ping => self.send(frame::pong()).await?,
                    Frame::Other => {}
                    _ => return Err(unexpected_frame()),
                }
            }
        };
        let timed_out = |_| disconnected("the socket opened, but no `ready` came");
        timeout(READY_TIMEOUT, first).await.map_err(timed_out)?
    }

    /// The next frame. Those that end the connection become errors. Cancel-safe.
    async fn next(&mut self) -> Result<Frame, RelayError> {
        let message = self.0.next().await.ok_or_else(|| disconnected("the socket closed"))?;
        match message.map_err(disconnected)? {
            Message::Text(text) => match Frame::parse(&text)? {
                Frame::Error { code, retryable } => Err(frame_error(&code, retryable)),
                Frame::Disconnect { reason } => Err(match reason.as_str() {
                    "revoked" => close_error(4401),
                    "webhook_configured" => close_error(4410),
                    _ => disconnected(format!("Relay is closing the socket ({reason})")),
                }),
                frame => Ok(frame),
            },
            Message::Close(frame) => {
                Err(close_error(frame.map_or(1005, |frame| frame.code.into())))
            }
            _ => Ok(Frame::Other),
        }
    }

    async fn send(&mut self, message: Message) -> Result<(), RelayError> {
        self.0.send(message).await.map_err(disconnected)
    }

    /// Closes, and waits for Relay to close too. By then Relay has read the last ack, and the next
    /// leader's socket will be the only one.
    async fn close(&mut self, code: u16) {
        let frame = CloseFrame { code: code.into(), reason: "".into() };
        if self.0.close(Some(frame)).await.is_ok() {
            while let Some(Ok(_)) = self.0.next().await {}
        }
    }
}

fn disconnected(cause: impl ToString) -> RelayError {
    RelayError::Connection(cause.to_string())
}

fn unexpected_frame() -> RelayError {
    RelayError::Protocol("a frame came out of turn".into())
}

fn close_error(code: u16) -> RelayError {
    let cause = format!("Relay closed the socket with code {code}");
    let fix = match code {
        4410 => return RelayError::webhook_in_the_way(),
        4401 => REPLACE_THE_TOKEN,
        4400..=4499 if code != 4408 => {
            "Relay asks clients not to return. Run `relay-bridge check`."
        }
        _ => return disconnected(cause),
    };
    RelayError::Setup(Problem::new(cause, fix))
}

fn frame_error(code: &str, retryable: bool) -> RelayError {
    let cause = format!("Relay reported `{code}` on the socket");
    match retryable {
        true => disconnected(cause),
        false => RelayError::Setup(Problem::new(
            cause,
            "Check the token, and that no other program uses it.",
        )),
    }
}
