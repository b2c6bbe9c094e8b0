//! The events that every contender gets, and the check that all were stored.

use bytes::Bytes;
use jiff::Timestamp;

use crate::support::{TestBroker, Topic};

const ID_START: &str = r#""event_id":"01a0aaaa-0000-7000-8000-"#;

#[derive(Clone, Copy)]
pub struct EventShape {
    /// Under 650 bytes, the envelope is cut down to the fields that the bridge reads.
    pub bytes: usize,
    pub conversations: usize,
}

pub const DEFAULT_SHAPE: EventShape = EventShape { bytes: 700, conversations: 200 };

/// Numbers its events from zero.
pub struct Events {
    pub shape: EventShape,
    pub made: usize,
}

impl Events {
    pub fn new(shape: EventShape) -> Self {
        Self { shape, made: 0 }
    }

    /// The next `count` events, as ids and bodies.
    pub fn make(&mut self, count: usize) -> impl Iterator<Item = (String, Bytes)> + use<> {
        let (shape, first, now) = (self.shape, self.made, format!("{:.3}", Timestamp::now()));
        self.made += count;
        (first..self.made).map(move |number| {
            let id = format!("01a0aaaa-0000-7000-8000-{number:012}");
            let chat = number % shape.conversations;
            let start = if shape.bytes < 650 {
                format!(r#"{{"event_id":"{id}","event_type":"m.r","data":{{"chat_id":"{chat}","t":["#) + r#"{"v":""#
            } else {
                let person = format!("01a0dddd-0000-7000-8000-{chat:012}");
                let chat = format!("01a0cccc-0000-7000-8000-{chat:012}");
                format!(
                    concat!(
                        r#"{{"api_version":"v1","webhook_version":"2026-08-30","event_type":"message.received","#,
                        r#""event_id":"{id}","created_at":"{now}","trace_id":"4bf92f3577b34da6a3ce{number:012}","#,
                        r#""agent_id":"01a0aaaa-0000-7000-8000-0000000000a1","data":{{"#,
                        r#""id":"01a0bbbb-0000-7000-8000-{number:012}","direction":"inbound","chat_id":"{chat}","#,
                        r#""chat":{{"id":"{chat}","is_group":false}},"#,
                        r#""from_handle":{{"id":"{person}","handle":"person","kind":"user"}},"#,
                        r#""is_from_me":false,"parts":[{{"type":"text","value":""#,
                    ),
                    id = id, now = now, number = number, chat = chat, person = person,
                )
            };
            let end = r#""}]}}"#;
            let text = std::iter::repeat_with(fastrand::alphanumeric);
            let text: String = text.take(shape.bytes.saturating_sub(start.len() + end.len())).collect();
            (id, [start.as_str(), &text, end].concat().into())
        })
    }

    /// Fails unless an ordinary consumer finds each event exactly once.
    pub async fn assert_stored(&self, broker: &TestBroker) {
        let mut copies = vec![0_u8; self.made];
        let mut topic = Topic::open(broker, "events").await;
        let read = topic.stream(|record| {
            let (_, rest) =
                std::str::from_utf8(&record.body).unwrap().split_once(ID_START).unwrap();
            copies[rest[..12].parse::<usize>().unwrap()] += 1;
        });
        read.await.unwrap();
        let wrong = copies.iter().filter(|&&copies| copies != 1).count();
        assert_eq!(wrong, 0, "of {} events, this many are lost or doubled", self.made);
    }
}
