//! The SQL statements for messages and state, and how a message is stored in a row.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use bytes::Bytes;
use jiff::{SignedDuration, Timestamp};
use rusqlite::{Connection, Result, Row, params};

use crate::broker::{DeliveryTag, Detail, Position, SeekPosition, Stored};
use crate::model::message::{Attributes, Message};

const PAGE_ROWS: usize = 1000;
const PAGE_BYTES: usize = 1 << 20;

/// Keeps each transaction that deletes expired messages short.
const MAX_EXPIRED_ROWS: u16 = 2000;

pub struct MessageColumns {
    id: Option<String>,
    attributes: Option<String>,
    headers: Option<String>,
    body: Bytes,
}

impl MessageColumns {
    pub fn new(message: Message) -> Self {
        let headers = message.headers.iter();
        Self {
            id: message.id,
            attributes: message.attributes.and_then(|all| to_json(all.pairs())),
            headers: to_json(headers.map(|(name, value)| (name.as_ref(), value.as_str()))),
            body: message.body,
        }
    }

    pub fn size(&self) -> usize {
        let text = [&self.id, &self.attributes, &self.headers];
        self.body.len() + text.into_iter().flatten().map(String::len).sum::<usize>()
    }

    pub fn insert(&self, connection: &Connection, destination: &str) -> Result<()> {
        let sql = "INSERT INTO messages (destination, time, id, attributes, headers, body)
                   VALUES (?, ?, ?, ?, ?, ?)";
        connection.prepare_cached(sql)?.execute(params![
            destination,
            Timestamp::now().as_microsecond(),
            self.id,
            self.attributes,
            self.headers,
            &self.body[..],
        ])?;
        Ok(())
    }
}

fn to_json<'n, 'v>(pairs: impl Iterator<Item = (&'n str, &'v str)>) -> Option<String> {
    let object: BTreeMap<_, _> = pairs.collect();
    (!object.is_empty()).then(|| serde_json::to_string(&object).ok())?
}

/// Any program may insert a row, so a column that cannot be parsed is left out, without an error.
fn decode(position: u64, row: &Row) -> Result<Stored> {
    let bytes = |column| row.get_ref(column).map(|value| value.as_bytes().ok());
    let object = |json: &[u8]| serde_json::from_slice::<BTreeMap<String, String>>(json).ok();
    let attributes = bytes(3)?.and_then(object).map(|pairs| {
        let mut attributes = Box::<Attributes>::default();
        for (name, value) in pairs {
            attributes.set(&name, value);
        }
        attributes
    });
    let headers = bytes(4)?.and_then(object).into_iter().flatten();
    Ok(Stored {
        message: Message {
            id: bytes(2)?.map(|id| String::from_utf8_lossy(id).into_owned()),
            order_key: None,
            attributes,
            headers: headers.map(|(name, value)| (name.into(), value)).collect(),
            body: Bytes::copy_from_slice(bytes(5)?.unwrap_or_default()),
        },
        position: Some(Position { partition: 0, offset: position }),
        time: Some(Timestamp::from_microsecond(row.get(1)?).unwrap_or_default()),
        reply_to: None,
    })
}

fn signed(position: u64) -> i64 {
    position.try_into().unwrap_or(i64::MAX)
}

/// Reads about the first megabyte of `range`. A message's tag is its position.
pub fn page(
    connection: &Connection,
    destination: &str,
    range: Range<u64>,
    detail: Detail,
) -> Result<Vec<(DeliveryTag, Stored)>> {
    let mut statement = connection.prepare_cached(
        "SELECT position, time, id, attributes, headers, CASE WHEN ? THEN CAST(body AS BLOB) END
         FROM messages INDEXED BY messages_by_position
         WHERE destination = ? AND position >= ? AND position < ? ORDER BY position",
    )?;
    let (from, until) = (signed(range.start), signed(range.end));
    let mut rows = statement.query((detail == Detail::Whole, destination, from, until))?;
    let (mut page, mut bytes) = (Vec::new(), 0);
    while page.len() < PAGE_ROWS
        && bytes < PAGE_BYTES
        && let Some(row) = rows.next()?
    {
        let position = row.get::<_, i64>(0)?.unsigned_abs();
        let stored = decode(position, row)?;
        bytes += stored.message.body.len();
        page.push((DeliveryTag(position), stored));
    }
    Ok(page)
}

pub fn offset(connection: &Connection, destination: &str, position: SeekPosition) -> Result<u64> {
    const END: &str = "SELECT coalesce(max(seq), 0) + 1 FROM sqlite_sequence";
    let first_or_end = |sql: &str, parameters: &[&dyn rusqlite::ToSql]| {
        let mut statement =
            connection.prepare_cached(&format!("SELECT coalesce(({sql}), ({END}))"))?;
        let offset: i64 = statement.query_row(parameters, |row| row.get(0))?;
        Ok(offset.unsigned_abs())
    };
    match position {
        SeekPosition::Start => first_or_end(
            "SELECT min(position) FROM messages WHERE destination = ?",
            params![destination],
        ),
        SeekPosition::At(time) => first_or_end(
            "SELECT min(position) FROM messages INDEXED BY messages_by_time
             WHERE destination = ? AND time >= ?",
            params![destination, time.as_microsecond()],
        ),
        SeekPosition::End => first_or_end("NULL", params![]),
    }
}

/// The position of the newest message with `id`, or zero. Quick if that message is recent.
pub fn newest_position(connection: &Connection, destination: &str, id: &str) -> Result<u64> {
    let mut statement = connection.prepare_cached(
        "SELECT coalesce((SELECT position FROM messages INDEXED BY messages_by_position
         WHERE destination = ? AND id = ? ORDER BY position DESC LIMIT 1), 0)",
    )?;
    let position: i64 = statement.query_row([destination, id], |row| row.get(0))?;
    Ok(position.unsigned_abs())
}

pub fn count(connection: &Connection, destination: &str) -> Result<u64> {
    let sql = "SELECT count(*) FROM messages WHERE destination = ?";
    let count: i64 = connection.query_row(sql, [destination], |row| row.get(0))?;
    Ok(count.unsigned_abs())
}

pub fn delete(connection: &Connection, destination: &str, tags: &[DeliveryTag]) -> Result<()> {
    let sql = "DELETE FROM messages WHERE position = ? AND destination = ?";
    let mut statement = connection.prepare_cached(sql)?;
    for tag in tags {
        statement.execute((signed(tag.0), destination))?;
    }
    Ok(())
}

/// Deletes some messages older than `age`, and returns whether there may be more.
pub fn expire(connection: &Connection, destination: &str, age: SignedDuration) -> Result<bool> {
    let oldest = Timestamp::now().checked_sub(age).unwrap_or(Timestamp::MIN);
    let removed = connection.execute(
        "DELETE FROM messages WHERE position IN
         (SELECT position FROM messages WHERE destination = ? AND time < ? LIMIT ?)",
        (destination, oldest.as_microsecond(), MAX_EXPIRED_ROWS),
    )?;
    Ok(removed == usize::from(MAX_EXPIRED_ROWS))
}

pub fn load_state(connection: &Connection, destination: &str) -> Result<HashMap<String, Bytes>> {
    connection
        .prepare_cached("SELECT key, value FROM state WHERE destination = ?")?
        .query_map([destination], |row| Ok((row.get(0)?, row.get::<_, Vec<u8>>(1)?.into())))?
        .collect()
}

pub fn save_state(
    connection: &Connection,
    destination: &str,
    key: &str,
    value: &[u8],
) -> Result<()> {
    let sql = "REPLACE INTO state (destination, key, value) VALUES (?, ?, ?)";
    let mut statement = connection.prepare_cached(sql)?;
    statement.execute((destination, key, value))?;
    Ok(())
}
