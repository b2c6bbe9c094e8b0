//! Follows each message on its way round, and plays the echo bot.
//!
//! Every step that is told has been seen, at the simulator or in the broker. News from the broker
//! can lag behind the simulator's, so later steps wait for the event to be seen there.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use futures_util::StreamExt;
use serde_json::json;
use tokio::sync::broadcast::{self, error::RecvError};
use uuid::Uuid;

use super::Args;
use super::narrator::{Narrator, Step};
use super::person::Person;
use crate::broker::{Destination, Message, Session};
use crate::cli::wording::{Verdict, message_text};
use crate::cli::{Outcome, connect};
use crate::command::Status;
use crate::config::BrokerConfig;
use crate::event::Event;
use crate::sim::{Conversation, Happening, Sim, What};

enum News {
    Acknowledged(Arc<str>),
    Step(Step),
    Result(Box<Verdict>),
}

pub struct Play<'a> {
    args: &'a Args,
    session: &'a Session,
    conversation: Conversation,
    happenings: broadcast::Receiver<Happening>,
    person: Person,
    narrator: Narrator<'a>,
    /// The unacknowledged events by id, each as found in the broker once it has been.
    travelling: HashMap<Arc<str>, Option<Event>>,
    untold: VecDeque<News>,
    said: usize,
    answered: usize,
}

impl<'a> Play<'a> {
    pub fn new(args: &'a Args, broker: &'a BrokerConfig, sim: &Sim, session: &'a Session) -> Self {
        let person = Person::new(args.exit_after.map(usize::from));
        Self {
            args,
            session,
            conversation: sim.agent().conversation("person"),
            happenings: sim.happenings(),
            narrator: Narrator::new(&broker.names),
            person,
            travelling: HashMap::new(),
            untold: VecDeque::new(),
            said: 0,
            answered: 0,
        }
    }

    pub async fn run(mut self) -> Outcome {
        let (session, failed) = (self.session, |error| connect::failure(&error));
        let watch = |destination| session.call(session.broker().watch(destination));
        let watches = tokio::try_join!(watch(Destination::Events), watch(Destination::Results));
        let (mut events, mut results) = watches.map_err(failed)?;
        let mut has_more = true;
        loop {
            let is_quiet = self.travelling.is_empty() && self.untold.is_empty();
            let all_answered = self.answered >= self.said;
            let enough = (self.args.exit_after).is_some_and(|most| self.answered >= most.get());
            if is_quiet && (enough || (!has_more && (all_answered || self.person.is_typing))) {
                return self.narrator.erase_prompt();
            }
            let may_speak = has_more && is_quiet && (all_answered || self.args.no_bot);
            if may_speak && self.person.is_typing && self.said > 0 {
                self.narrator.prompt()?;
            } else if is_quiet && !has_more {
                self.narrator.await_bot()?;
            }
            tokio::select! {
                biased;
                happening = self.happenings.recv() => match happening {
                    Err(RecvError::Lagged(_)) => {}
                    happening => self.hear(happening?.what)?,
                },
                event = session.next_of(&mut events) => self.find(event.map_err(failed)?.message)?,
                result = session.next_of(&mut results) => {
                    let verdict = Verdict::read(&result.map_err(failed)?.message.body);
                    let ours = verdict.filter(|verdict| self.is_ours(verdict));
                    self.untold.extend(ours.map(Box::new).map(News::Result));
                }
                text = self.person.messages.next(), if may_speak => match text.transpose()? {
                    Some(text) if text.is_empty() => self.narrator.repeat_prompt()?,
                    Some(text) => self.say(text)?,
                    None => has_more = false,
                },
            }
            self.tell().await?;
        }
    }

    /// An earlier demo may have left commands. One with no conversation may be the user's bot's.
    fn is_ours(&self, verdict: &Verdict) -> bool {
        let conversation = verdict.conversation_id.as_ref();
        conversation.map_or(self.args.no_bot, |id| id == self.conversation.id())
    }

    fn say(&mut self, text: String) -> Outcome {
        let event = self.conversation.say(&text);
        self.travelling.insert(event.id, None);
        self.said += 1;
        self.narrator.tell(Step::Said(text))
    }

    fn hear(&mut self, what: What) -> Outcome {
        self.untold.push_back(match what {
            What::Delivered(event, _) if self.travelling.contains_key(&event.id) => {
                return self.narrator.tell(Step::Delivered(event.event_type));
            }
            What::Acknowledged(event, _) => News::Acknowledged(event.id),
            What::Sent(sent) => News::Step(Step::Replied(sent.text)),
            What::Acted(action) => News::Step(Step::Acted(action.name)),
            _ => return Ok(()),
        });
        Ok(())
    }

    fn find(&mut self, stored: Message) -> Outcome {
        if let Ok(event) = Event::parse(stored.body)
            && let Some(found @ None) = self.travelling.get_mut(event.id.as_str())
        {
            *found = Some(event);
            self.narrator.tell(Step::Stored)?;
        }
        Ok(())
    }

    async fn tell(&mut self) -> Outcome {
        while self.travelling.values().all(Option::is_some)
            && let Some(news) = self.untold.pop_front()
        {
            match news {
                News::Acknowledged(id) => {
                    if let Some(event) = self.travelling.remove(&id).flatten() {
                        self.narrator.tell(Step::Acknowledged)?;
                        if !self.args.no_bot {
                            self.echo(&event).await?;
                        }
                    }
                }
                News::Step(step) => self.narrator.tell(step)?,
                News::Result(verdict) => {
                    let is_send = verdict.action.as_deref() == Some("send");
                    // The user's bot may try again; the echo bot will not.
                    let ends_the_trip = match verdict.status {
                        Status::Sent => is_send,
                        Status::Failed => !self.args.no_bot,
                    };
                    self.answered += usize::from(ends_the_trip);
                    self.narrator.tell(Step::Concluded(verdict.error))?;
                }
            }
        }
        Ok(())
    }

    /// The whole bot: it knows the event from the broker, and answers through the broker.
    async fn echo(&mut self, event: &Event) -> Outcome {
        let command = json!({
            "conversation_id": event.conversation,
            "text": format!("You said: {}", message_text(&event.body).unwrap_or_default()),
            "idempotency_key": format!("reply-{}", event.id),
        });
        let message = Message {
            id: Some(Uuid::now_v7().to_string()),
            body: crate::json::to_bytes(&command),
            ..Message::default()
        };
        let published = self.session.publish(Destination::Commands, message).await;
        published.map_err(|error| connect::failure(&error))?;
        self.narrator.tell(Step::Commanded)
    }
}
