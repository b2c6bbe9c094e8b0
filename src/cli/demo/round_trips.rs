//! Follows each message from the person to the bot and back, and acts as the echo bot.
//!
//! Every step that is printed was observed, at the simulator or in the broker. The broker's watch
//! can lag behind the simulator, so later steps are held back until the event is seen there.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use futures_util::StreamExt;
use serde_json::json;
use tokio::sync::broadcast::{self, error::RecvError};
use uuid::Uuid;

use super::args::DemoArgs;
use super::display::{DemoDisplay, TripStep};
use super::person_input::PersonInput;
use crate::broker::Session;
use crate::cli::CliResult;
use crate::cli::event_text::message_text;
use crate::cli::result_view::ResultView;
use crate::model::command::Status;
use crate::model::destination::Destinations;
use crate::model::event::Event;
use crate::model::message::Message;
use crate::sim::{Conversation, Happening, Sim, What};

enum Observation {
    Acknowledged(Arc<str>),
    TripStep(TripStep),
    Result(Box<ResultView>),
}

pub struct RoundTrips<'a> {
    args: &'a DemoArgs,
    destinations: &'a Destinations,
    session: &'a Session,
    conversation: Conversation,
    happenings: broadcast::Receiver<Happening>,
    person: PersonInput,
    display: DemoDisplay<'a>,
    /// The unacknowledged events by id. A value is `Some` once the event was seen in the broker.
    in_flight: HashMap<Arc<str>, Option<Event>>,
    held_back: VecDeque<Observation>,
    said: usize,
    answered: usize,
}

impl<'a> RoundTrips<'a> {
    pub fn new(
        args: &'a DemoArgs,
        destinations: &'a Destinations,
        sim: &Sim,
        session: &'a Session,
    ) -> Self {
        Self {
            args,
            destinations,
            session,
            conversation: sim.agent().conversation("person"),
            happenings: sim.happenings(),
            display: DemoDisplay::new(destinations),
            person: PersonInput::new(args.exit_after.map(usize::from)),
            in_flight: HashMap::new(),
            held_back: VecDeque::new(),
            said: 0,
            answered: 0,
        }
    }

    pub async fn run(mut self) -> CliResult {
        let (session, destinations) = (self.session, self.destinations);
        let watch = |destination| session.call(session.observer().watch(destination));
        let (mut events, mut results) =
            tokio::try_join!(watch(&destinations.events), watch(&destinations.results))?;
        let mut has_more_input = true;
        loop {
            let is_idle = self.in_flight.is_empty() && self.held_back.is_empty();
            let all_answered = self.answered >= self.said;
            let enough = self.args.exit_after.is_some_and(|most| self.answered >= most.get());
            if is_idle
                && (enough || (!has_more_input && (all_answered || self.person.is_interactive)))
            {
                return self.display.erase_prompt();
            }
            let may_speak = has_more_input && is_idle && (all_answered || self.args.no_bot);
            if may_speak && self.person.is_interactive && self.said > 0 {
                self.display.prompt()?;
            } else if is_idle && !has_more_input {
                self.display.print_hint("Waiting for your bot's answers. Ctrl-C ends the demo.")?;
            }
            tokio::select! {
                biased;
                happening = self.happenings.recv() => match happening {
                    Err(RecvError::Lagged(_)) => {}
                    happening => self.on_sim_activity(happening?.what)?,
                },
                event = session.next_watched(&mut events) => self.on_stored_event(event?.message)?,
                result = session.next_watched(&mut results) => {
                    let result = ResultView::parse(&result?.message.body);
                    let ours = result.filter(|result| self.is_ours(result));
                    self.held_back.extend(ours.map(Box::new).map(Observation::Result));
                }
                text = self.person.messages.next(), if may_speak => match text.transpose()? {
                    Some(text) if text.is_empty() => self.display.repeat_prompt()?,
                    Some(text) => self.say(text)?,
                    None => has_more_input = false,
                },
            }
            self.print_held_back().await?;
        }
    }

    /// Skips the results of commands that an earlier demo left. A result with no conversation
    /// may be for an invalid command from the user's bot.
    fn is_ours(&self, result: &ResultView) -> bool {
        let conversation = result.conversation_id.as_ref();
        conversation.map_or(self.args.no_bot, |id| id == self.conversation.id())
    }

    fn say(&mut self, text: String) -> CliResult {
        let event = self.conversation.say(&text);
        self.in_flight.insert(event.id, None);
        self.said += 1;
        self.display.print(TripStep::Said(text))
    }

    fn on_sim_activity(&mut self, what: What) -> CliResult {
        self.held_back.push_back(match what {
            What::Delivered(event, _) if self.in_flight.contains_key(&event.id) => {
                return self.display.print(TripStep::Delivered(event.event_type));
            }
            What::Acknowledged(event, _) => Observation::Acknowledged(event.id),
            What::Sent(sent) => Observation::TripStep(TripStep::Replied(sent.text)),
            What::Acted(action) => Observation::TripStep(TripStep::Acted(action.name)),
            _ => return Ok(()),
        });
        Ok(())
    }

    fn on_stored_event(&mut self, stored: Message) -> CliResult {
        if let Ok(event) = Event::parse(stored.body)
            && let Some(found @ None) = self.in_flight.get_mut(event.id.as_str())
        {
            *found = Some(event);
            self.display.print(TripStep::EventStored)?;
        }
        Ok(())
    }

    async fn print_held_back(&mut self) -> CliResult {
        while self.in_flight.values().all(Option::is_some)
            && let Some(observation) = self.held_back.pop_front()
        {
            match observation {
                Observation::Acknowledged(id) => {
                    if let Some(event) = self.in_flight.remove(&id).flatten() {
                        self.display.print(TripStep::Acknowledged)?;
                        if !self.args.no_bot {
                            self.echo(&event).await?;
                        }
                    }
                }
                Observation::TripStep(step) => self.display.print(step)?,
                Observation::Result(result) => {
                    let is_send = result.action.as_deref() == Some("send");
                    // The user's bot may try again; the echo bot will not.
                    let ends_the_trip = match result.status {
                        Status::Sent => is_send,
                        Status::Failed => !self.args.no_bot,
                    };
                    self.answered += usize::from(ends_the_trip);
                    self.display.print(TripStep::ResultStored(result.error))?;
                }
            }
        }
        Ok(())
    }

    /// The built-in bot. Like a real one, it reads the event from the broker and answers there.
    async fn echo(&mut self, event: &Event) -> CliResult {
        let command = json!({
            "conversation_id": event.conversation,
            "text": format!("You said: {}", message_text(&event.body).unwrap_or_default()),
            "idempotency_key": format!("reply-{}", event.id),
        });
        let message = Message {
            id: Some(Uuid::now_v7().to_string()),
            body: crate::util::json::to_bytes(&command),
            ..Message::default()
        };
        let commands = &self.destinations.commands;
        self.session.publish(commands, message).await?;
        self.display.print(TripStep::CommandQueued)
    }
}
