//! Reads and writes one destination in the SQLite file, through plain SQL.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use rusqlite::{Connection, OpenFlags, TransactionBehavior};

use super::{DestinationClient, Record};

pub struct Sqlite {
    file: Connection,
    destination: String,
    read_through: i64,
}

impl Sqlite {
    pub fn connect(url: &str, destination: &str) -> Result<Self> {
        let path = url.trim_start_matches("sqlite:");
        let file = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        file.busy_timeout(Duration::from_secs(30))?;
        Ok(Self { file, destination: destination.into(), read_through: 0 })
    }
}

#[async_trait]
impl DestinationClient for Sqlite {
    async fn read(&mut self, each: &mut (dyn FnMut(Record) + Send)) -> Result<()> {
        let mut select = self.file.prepare(
            "SELECT position, id, attributes, headers, CAST(body AS BLOB) FROM messages
             WHERE destination = ? AND position > ? ORDER BY position",
        )?;
        let mut rows = select.query((&self.destination, self.read_through))?;
        while let Some(row) = rows.next()? {
            let map = |column| -> Result<HashMap<String, String>> {
                let json: Option<String> = row.get(column)?;
                Ok(serde_json::from_str(json.as_deref().unwrap_or("{}"))?)
            };
            let attributes = map(2)?.into_iter().map(|(name, value)| (format!("ce_{name}"), value));
            self.read_through = row.get(0)?;
            each(Record {
                id: row.get(1)?,
                route: String::new(),
                headers: attributes.chain(map(3)?).collect(),
                body: row.get::<_, Vec<u8>>(4)?.into(),
            });
        }
        Ok(())
    }

    async fn write(&mut self, records: Vec<Record>) -> Result<()> {
        let transaction = self.file.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for record in records {
            let headers = serde_json::to_string(&record.headers)?;
            transaction.execute(
                "INSERT INTO messages (destination, id, headers, body) VALUES (?, ?, ?, ?)",
                (&self.destination, &record.id, headers, &record.body[..]),
            )?;
        }
        Ok(transaction.commit()?)
    }
}
