//! The broker contract, implemented on a SQLite file.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::blobs::SqliteBlobs;
use super::database::{Database, FOLLOW, RowStream, SIZE_LIMIT, run_blocking};
use super::file;
use super::lease::FileLease;
use super::queries;
use super::writer::WriteOp;
use crate::broker::{
    Acknowledger, BlobStorage, BlobStore, BrokerError, Browser, Check, Connection, Consumer,
    DeadLetterStore, Delivery, DeliveryTag, Detail, Election, Lease, Lifecycle, Log, Messages,
    Observer, Offsets, Pending, Prepared, Publisher, Receipt, Result, SavedState, SeekPosition,
    StateStore, Stored, Subscription,
};
use crate::config::BrokerConfig;
use crate::model::destination::Destination;
use crate::model::message::Message;

const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

pub async fn connect(config: &BrokerConfig) -> Result<Box<dyn Connection>> {
    // Absolute, so that SQLite reads no special meaning into `:memory:` or `file:`.
    let path = std::path::absolute(&config.path);
    let connection = SqliteConnection {
        path: path.map_err(|error| file::unusable(config.path.as_ref(), error))?,
        config: config.clone(),
    };
    run_blocking(move || {
        file::is_initialized(&connection.path)?;
        Ok(Box::new(connection) as Box<dyn Connection>)
    })
    .await
}

/// Destinations are rows of one table, so they need nothing of their own.
pub fn requirements(config: &BrokerConfig, _: &[Destination]) -> String {
    format!(
        "# {} must be on a local disk, and the bridge must be able to write to it and its folder.\n\
         # Create it by running the bridge once with `broker.create = true`.\n",
        config.path
    )
}

/// Holds no open file until it is prepared.
#[derive(Clone)]
struct SqliteConnection {
    path: PathBuf,
    config: BrokerConfig,
}

impl SqliteConnection {
    fn may_create(&self) -> Result<()> {
        if !self.config.create {
            return Err(BrokerError::missing(
                &self.config,
                format!("there is no broker in {}", self.path.display()),
                "Correct `broker.url`, or run the bridge once with `broker.create = true`.",
            ));
        }
        match self.path.parent().is_some_and(Path::is_dir) {
            true => Ok(()),
            false => Err(file::unusable(&self.path, "its folder does not exist")),
        }
    }

    fn describe(&self) -> Result<String> {
        if !file::is_initialized(&self.path)? {
            return self.may_create().map(|()| "will be created".into());
        }
        match file::open(&self.path)?.is_readonly("main") {
            Ok(false) => Ok(format!("format {}", file::FORMAT)),
            _ => Err(file::unusable(&self.path, "the file is read-only")),
        }
    }
}

#[async_trait]
impl Connection for SqliteConnection {
    async fn inspect(&self, _: &[Destination]) -> Result<Vec<Check>> {
        let connection = self.clone();
        let described = run_blocking(move || connection.describe()).await;
        Ok(vec![Check {
            subject: format!("file {}", self.path.display()),
            outcome: described.map_err(|error| error.problem()),
        }])
    }

    async fn prepare(self: Box<Self>, destinations: &[Destination]) -> Result<Prepared> {
        let destinations = destinations.to_vec();
        let database = run_blocking(move || {
            if !file::is_initialized(&self.path)? {
                self.may_create()?;
                file::initialize(&self.path)?;
            }
            Database::open(&self.path, &self.config.state_name, &destinations)
        });
        Ok(Prepared {
            broker: Arc::new(SqliteBroker(Arc::new(database.await?))),
            warnings: Vec::new(),
        })
    }
}

struct SqliteBroker(Arc<Database>);

impl Publisher for SqliteBroker {
    fn publish(&self, destination: &Destination, message: Message) -> Pending {
        self.0.append(destination, message)
    }

    fn pipelines_in_order(&self) -> bool {
        true
    }

    fn size_limit(&self, destination: &Destination) -> Result<usize> {
        self.0.notifiers.get(destination).and(Ok(SIZE_LIMIT))
    }
}

#[async_trait]
impl Consumer for SqliteBroker {
    async fn consume(&self, destination: &Destination, _window: usize) -> Result<Subscription> {
        let rows = self.0.rows(destination, 0..FOLLOW, Detail::Whole)?;
        let deliveries = rows.map_ok(|(tag, stored)| Delivery { stored, tag, redelivered: true });
        Ok(Subscription {
            deliveries: deliveries.boxed(),
            acks: Arc::new(SqliteAcknowledger {
                database: self.0.clone(),
                destination: destination.clone(),
                finished: Mutex::default(),
            }),
        })
    }
}

struct SqliteAcknowledger {
    database: Arc<Database>,
    destination: Destination,
    finished: Mutex<Vec<DeliveryTag>>,
}

#[async_trait]
impl Acknowledger for SqliteAcknowledger {
    fn ack(&self, tag: DeliveryTag) {
        self.finished.lock().push(tag);
    }

    /// Deletes the finished rows, so the committed offset is that of the oldest row left.
    async fn commit(&self) -> Result<Offsets> {
        let finished = std::mem::take(&mut *self.finished.lock());
        let delete = WriteOp::Delete(self.destination.clone(), finished);
        self.database.write(delete).await?;
        self.database.offset(&self.destination, SeekPosition::Start).await.map(Offsets::single)
    }
}

#[async_trait]
impl Observer for SqliteBroker {
    async fn watch(&self, destination: &Destination) -> Result<Messages> {
        let end = self.0.offset(destination, SeekPosition::End).await?;
        self.0.rows(destination, end..FOLLOW, Detail::Whole).map(without_tags)
    }

    fn log(&self) -> Option<&dyn Log> {
        Some(self)
    }
}

#[async_trait]
impl Log for SqliteBroker {
    async fn offsets(&self, destination: &Destination, position: SeekPosition) -> Result<Offsets> {
        self.0.offset(destination, position).await.map(Offsets::single)
    }

    async fn read(
        &self,
        destination: &Destination,
        from: &Offsets,
        until: &Offsets,
        detail: Detail,
    ) -> Result<Messages> {
        let range = from.offset(0)..until.offset(0).min(FOLLOW - 1);
        self.0.rows(destination, range, detail).map(without_tags)
    }
}

fn without_tags(rows: RowStream) -> Messages {
    rows.map_ok(|(_, stored)| stored).boxed()
}

#[async_trait]
impl DeadLetterStore for SqliteBroker {
    async fn browse_dead_letters(&self, destination: &Destination) -> Result<Box<dyn Browser>> {
        let end = self.0.offset(destination, SeekPosition::End).await?;
        Ok(Box::new(SqliteBrowser {
            database: self.0.clone(),
            destination: destination.clone(),
            rows: self.0.rows(destination, 0..end, Detail::Whole)?,
        }))
    }

    async fn count_dead_letters(&self, destination: &Destination) -> Result<u64> {
        self.0.check(destination)?;
        let destination = destination.clone();
        (self.0.read(move |connection| queries::count(connection, destination.name()))).await
    }
}

struct SqliteBrowser {
    database: Arc<Database>,
    destination: Destination,
    rows: RowStream,
}

#[async_trait]
impl Browser for SqliteBrowser {
    async fn next(&mut self) -> Result<Option<(DeliveryTag, Stored)>> {
        self.rows.try_next().await
    }

    async fn remove(&mut self, tags: &[DeliveryTag]) -> Result<()> {
        let delete = WriteOp::Delete(self.destination.clone(), tags.to_vec());
        self.database.write(delete).await
    }
}

#[async_trait]
impl BlobStorage for SqliteBroker {
    async fn open_blobs(&self, destination: &Destination) -> Result<Arc<dyn BlobStore>> {
        self.0.check(destination)?;
        Ok(Arc::new(SqliteBlobs { database: self.0.clone(), destination: destination.clone() }))
    }
}

#[async_trait]
impl Election for SqliteBroker {
    async fn lease(&self, holder: &str) -> Result<Box<dyn Lease>> {
        self.0.latch.check()?;
        Ok(Box::new(FileLease::new(self.0.clone(), holder)))
    }
}

#[async_trait]
impl StateStore for SqliteBroker {
    async fn load_state(&self) -> Result<SavedState> {
        let name = self.0.state_name.clone();
        let values = self.0.read(move |connection| queries::load_state(connection, &name));
        Ok(SavedState { values: values.await?, receipt: Receipt::confirmed() })
    }

    async fn save_state(&self, key: &str, value: Bytes) -> Result<()> {
        self.0.write(WriteOp::SaveState(key.into(), value)).await
    }
}

#[async_trait]
impl Lifecycle for SqliteBroker {
    async fn failed(&self) -> BrokerError {
        self.0.latch.failed().await
    }

    async fn close(&self) {
        self.0.latch.close();
        let stopped = self.0.writer_stopped.cancelled();
        timeout(CLOSE_TIMEOUT, stopped).await.ok();
    }
}
