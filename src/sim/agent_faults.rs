//! Scripted faults on an agent's sockets, polls, events and token.

use super::agent::Agent;
use super::event_lifecycle::EventFields;
use super::ids;
use super::record::Event;
use super::state::sockets::SocketCommand;

impl Agent {
    /// Cuts every socket, with no close frame.
    pub fn drop_sockets(&self) {
        self.update(|state| state.close_all_sockets(&SocketCommand::Cut));
    }

    /// Closes every socket with this code, after the `disconnect` frame that Relay pairs with it.
    pub fn close_sockets(&self, code: u16) {
        self.update(|state| state.close_all_sockets(&SocketCommand::Close(code)));
    }

    /// Sends every socket Relay's `error` frame with this code, such as `ack_failed`, and
    /// closes it if that error is fatal.
    pub fn fail_sockets(&self, code: &str) {
        self.update(|state| state.fail_sockets(code));
    }

    /// Sends every socket this text frame, valid or not.
    pub fn send_frame(&self, frame: &str) {
        self.read(|state| state.sockets.broadcast(&SocketCommand::Frame(frame.into())));
    }

    /// While on, acknowledgements are not stored. A socket's window still moves, and its events
    /// come again on the next connection; a webhook that got 2xx is retried.
    pub fn lose_acks(&self, on: bool) {
        self.update(|state| state.disruptions.lose_acks = on);
    }

    /// While on, each new socket finds the pending events under new, higher sequences (and so a
    /// higher `acked_through`), and other sockets are closed with `restart`.
    pub fn renumber_on_replay(&self, on: bool) {
        self.update(|state| state.disruptions.renumber = on);
    }

    /// While on, Relay sends neither `pong` nor `ping` frames.
    pub fn ignore_pings(&self, on: bool) {
        self.update(|state| state.disruptions.ignore_pings = on);
    }

    /// While on, no event is delivered, by any transport. Use it to build a backlog.
    pub fn hold_events(&self, on: bool) {
        self.update(|state| {
            state.disruptions.hold_events = on;
            state.changed = true;
        });
    }

    /// Drops every pending event, and says how many; their messages stay in history. The client
    /// meets a FULL sync, a 410, a hole in `after`'s sequences, or webhooks that never come.
    pub fn expire_pending(&self) -> usize {
        self.update(|state| state.expire())
    }

    /// Another program with the same token takes every pending event and acknowledges it. Returns
    /// them; they count as [`Event::lost`]. Open sockets are closed first. On `after` and with
    /// webhooks no consumer can take events from another, and nothing happens.
    pub fn acknowledge_elsewhere(&self) -> Vec<Event> {
        self.update(|state| state.acknowledge_elsewhere())
    }

    /// The next `count` webhook attempts get 403 from an ingress, so Relay gives their events up.
    pub fn drop_webhooks(&self, count: usize) {
        self.update(|state| state.disruptions.webhooks_to_drop = count);
    }

    /// Queues the same id and bytes once more, as a further event to acknowledge.
    pub fn redeliver(&self, event: &Event) -> Event {
        let fields = EventFields {
            id: event.id.clone(),
            event_type: event.event_type.clone(),
            conversation_id: event.conversation_id.clone(),
            message_id: event.message_id.clone(),
            created_at: ids::Millis(event.created_at.as_millisecond()),
        };
        self.update(|state| state.enqueue(fields, event.body.clone()))
    }

    /// On `cursor`, forgets having handed out any cursor above this one: such a cursor gets 422.
    pub fn roll_back_cursor(&self, cursor: usize) {
        self.update(|state| {
            state.polls.highest_delivered = state.polls.highest_delivered.min(cursor);
            state.changed = true;
        });
    }

    /// On `cursor`, while on, a rival wins every poll: each gets 409 `terminated_by_other_consumer`.
    pub fn rival_poller(&self, on: bool) {
        self.update(|state| {
            state.disruptions.rival_poller = on;
            state.changed = true;
        });
    }

    /// While on, paging through history never advances: the first page comes again and again.
    pub fn repeat_history_cursor(&self, on: bool) {
        self.update(|state| state.disruptions.repeat_history_cursor = on);
    }

    /// Requests and held polls get 401 from now on, and sockets are closed with 4401.
    pub fn revoke_token(&self) {
        self.shared().tokens.write().remove(&self.token());
        self.close_sockets(4401);
    }

    /// Undoes [`revoke_token`](Self::revoke_token).
    pub fn restore_token(&self) {
        let token = self.token();
        self.shared().tokens.write().insert(token, self.index());
    }

    /// Revokes the token and returns its successor.
    pub fn rotate_token(&self) -> String {
        self.revoke_token();
        self.update(|state| state.token = format!("rly_live_sim_{}", ids::trace_id()));
        self.restore_token();
        self.token()
    }
}
