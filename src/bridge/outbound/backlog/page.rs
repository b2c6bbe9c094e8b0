//! The format of a page of parked commands: one line of JSON, and then their bodies.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::bridge::outbound::command_record::CommandRecord;
use crate::bridge::state;
use crate::broker::{BrokerError, Result};

pub const MAX_COMMANDS: usize = 256;
/// Only a page of one command is larger.
pub const MAX_BYTES: usize = 128 * 1024;

pub type Records = Arc<[Arc<CommandRecord>]>;

#[derive(Serialize, Deserialize)]
struct Index<R> {
    commands: R,
    /// Of their bodies.
    lengths: Vec<usize>,
}

pub fn encode(records: &[Arc<CommandRecord>]) -> Bytes {
    let lengths = records.iter().map(|record| record.body.len()).collect();
    let index = state::encode(&Index { commands: records, lengths });
    let bodies = records.iter().map(|record| &record.body[..]);
    Vec::from_iter([&index[..], b"\n"].into_iter().chain(bodies)).concat().into()
}

/// `name` is for the error.
pub fn decode(name: &str, page: &[u8]) -> Result<Records> {
    let mut parts = page.splitn(2, |&byte| byte == b'\n');
    let index: Index<Vec<CommandRecord>> = state::decode(name, parts.next().unwrap_or_default())?;
    let mut bodies = parts.next().unwrap_or_default();
    let with_body = |(mut record, length): (CommandRecord, usize)| {
        let body = bodies.split_off(..length).ok_or_else(|| damaged(name))?;
        // A slice would keep the whole page in memory for as long as one command runs.
        record.body = Bytes::copy_from_slice(body);
        Ok(Arc::new(record))
    };
    index.commands.into_iter().zip(index.lengths).map(with_body).collect()
}

pub fn damaged(name: &str) -> BrokerError {
    BrokerError::setup(
        format!("the page `{name}` of the backlog is damaged"),
        "Only the bridge may write to the backlog. Restore the page, or delete it.",
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::bridge::outbound::command_identity::LogPosition;
    use crate::broker::ReplyTo;

    #[test]
    fn format_1_is_read() {
        let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/backlog-page-1");
        let page = decode("page", &std::fs::read(fixture).unwrap());
        let [logged, queued] = &page.unwrap()[..] else { panic!("not two commands") };
        assert_eq!(logged.log_position, LogPosition::from_header("0:41:1798761600000"));
        assert_eq!(logged.identity.key(), "rb-0123456789abcdef0123456789abcdef");
        assert_eq!(logged.header("bridge-ticket"), Some("7"));
        assert_eq!(logged.body, "{\"chat_id\":\"a\",\"text\":\"Hi\"}\n");
        assert!(queued.is_unnamed && queued.may_be_finished);
        assert_eq!(queued.reply_to.as_ref().unwrap().address, "answers");
        assert_eq!(queued.body, "{}");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_commands_come_back_whole_and_a_page_that_is_cut_short_is_refused(
            commands in prop::collection::vec((any::<Vec<u8>>(), "(?s).*", any::<bool>()), 1..5),
            cut: prop::sample::Index,
        ) {
            let record = |(body, text, flag): (Vec<u8>, String, bool)| {
                let reply_to = ReplyTo { address: text.clone(), correlation_id: None };
                Arc::new(CommandRecord {
                    is_unnamed: flag,
                    reply_to: flag.then(|| Box::new(reply_to)),
                    headers: vec![(text.clone().into(), text)],
                    ..CommandRecord::with_body([b"\n", &body[..]].concat())
                })
            };
            let records = Vec::from_iter(commands.into_iter().map(record));
            let page = encode(&records);
            prop_assert_eq!(&decode("page", &page).unwrap()[..], &records[..]);
            prop_assert!(decode("page", &page[..cut.index(page.len())]).is_err());
        }
    }
}
