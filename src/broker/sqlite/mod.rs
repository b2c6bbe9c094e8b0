//! The embedded broker: every destination in one SQLite file, shared by the processes of one host.

mod bells;
mod file;
mod lease;
mod reading;
mod rows;
mod store;
mod writer;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{FutureExt, TryFutureExt, future};
use tokio::sync::OnceCell;

use self::rows::Columns;
use self::store::{FOLLOW, Store, blocking};
use self::writer::Change;
use super::ending::Ending;
use super::{
    Broker, BrokerError, Browser, Check, Destination, Detail, Lease, Log, Message, Messages,
    Moment, Pending, Receipt, Result, Subscription,
};
use crate::config::{BrokerConfig, Names};
use crate::problem::Problem;

/// A row is read whole, so this bounds a reader's memory.
const SIZE_LIMIT: usize = 4 << 20;

pub async fn connect(config: &BrokerConfig) -> Result<Arc<dyn Broker>> {
    // Absolute, so that SQLite reads no special meaning into `:memory:` or `file:`.
    let path = std::path::absolute(&config.path);
    let path = path.map_err(|error| file::unusable(config.path.as_ref(), error))?;
    let session = Sqlite {
        path,
        names: config.names.clone(),
        create: config.create,
        ending: Ending::default(),
        store: OnceCell::new(),
    };
    session.exists().await?;
    Ok(Arc::new(session))
}

pub fn requirements(config: &BrokerConfig) -> String {
    format!(
        "# {} must be on a local disk, and the bridge must be able to write to it and its folder.\n\
         # Create it by running the bridge once with `broker.create = true`.\n",
        config.path
    )
}

struct Sqlite {
    path: PathBuf,
    names: Names,
    create: bool,
    ending: Ending,
    store: OnceCell<Arc<Store>>,
}

impl Sqlite {
    fn store(&self) -> Result<&Arc<Store>> {
        self.ending.check()?;
        let store = self.store.get();
        store.ok_or_else(|| BrokerError::unavailable("the session has not been prepared"))
    }

    async fn exists(&self) -> Result<bool> {
        let path = self.path.clone();
        blocking(move || file::holds_broker(&path)).await
    }

    fn may_create(&self) -> Result<()> {
        if !self.create {
            return Err(BrokerError::setup(
                format!("there is no broker in {}", self.path.display()),
                "Correct `broker.url`, or run the bridge once with `broker.create = true`.",
            ));
        }
        match self.path.parent().is_some_and(Path::is_dir) {
            true => Ok(()),
            false => Err(file::unusable(&self.path, "its folder does not exist")),
        }
    }

    async fn open(&self) -> Result<Arc<Store>> {
        let (path, names, ending) = (self.path.clone(), self.names.clone(), self.ending.clone());
        let missing = !self.exists().await?;
        if missing {
            self.may_create()?;
        }
        blocking(move || {
            if missing {
                file::create(&path)?;
            }
            Store::open(&path, names, ending).map(Arc::new)
        })
        .await
    }

    async fn describe(&self) -> Result<String> {
        if !self.exists().await? {
            return self.may_create().map(|()| "will be created".into());
        }
        let path = self.path.clone();
        blocking(move || match file::open(&path)?.is_readonly("main") {
            Ok(false) => Ok(format!("format {}", file::FORMAT)),
            _ => Err(file::unusable(&path, "the file is read-only")),
        })
        .await
    }
}

#[async_trait]
impl Broker for Sqlite {
    async fn prepare(&self) -> Result<Vec<Problem>> {
        let store = self.store.get_or_try_init(|| self.open());
        self.ending.guard(store).await.map(|_| Vec::new())
    }

    async fn inspect(&self) -> Result<Vec<Check>> {
        self.ending.check()?;
        Ok(vec![Check {
            subject: format!("file {}", self.path.display()),
            outcome: self.describe().await.map_err(|error| error.problem()),
        }])
    }

    fn pipelines_in_order(&self) -> bool {
        true
    }

    fn size_limit(&self, _: Destination) -> usize {
        SIZE_LIMIT
    }

    fn publish(&self, destination: Destination, message: Message) -> Pending {
        let columns = Columns::new(message);
        let size = columns.size();
        match self.store() {
            Err(error) => future::err(error).boxed(),
            Ok(_) if size > SIZE_LIMIT => {
                let reason = format!("it has {size} bytes, and the limit is {SIZE_LIMIT}");
                future::err(BrokerError::Refused(reason)).boxed()
            }
            Ok(store) => (store.write(Change::Append(destination, columns)))
                .map_ok(|()| Receipt::confirmed())
                .boxed(),
        }
    }

    async fn consume(&self, destination: Destination, _window: usize) -> Result<Subscription> {
        Ok(reading::subscribe(self.store()?, destination))
    }

    async fn watch(&self, destination: Destination) -> Result<Messages> {
        let store = self.store()?;
        let end = store.position(destination, Moment::End).await?;
        let rows = store.rows(destination, end..FOLLOW, Detail::Whole);
        Ok(reading::messages(rows))
    }

    fn log(&self) -> Option<&dyn Log> {
        Some(self)
    }

    async fn browse_dead_letters(&self) -> Result<Box<dyn Browser>> {
        Ok(Box::new(reading::DeadLetters::new(self.store()?).await?))
    }

    async fn count_dead_letters(&self) -> Result<u64> {
        let store = self.store()?;
        (store.read(|connection, names| rows::count(connection, &names.dead_letters))).await
    }

    async fn lease(&self, holder: &str) -> Result<Box<dyn Lease>> {
        Ok(Box::new(lease::FileLease::new(
            self.store()?.clone(),
            holder,
        )))
    }

    async fn load_state(&self) -> Result<HashMap<String, Bytes>> {
        let store = self.store()?;
        (store.read(|connection, names| rows::load_state(connection, &names.state))).await
    }

    async fn save_state(&self, key: &str, value: Bytes) -> Result<()> {
        self.store()?.write(Change::Save(key.into(), value)).await
    }

    async fn broken(&self) -> BrokerError {
        self.ending.ended().await
    }

    async fn close(&self) {
        self.ending.close();
        if let Some(store) = self.store.get() {
            let stopped = store.stopped.cancelled();
            (tokio::time::timeout(Duration::from_millis(500), stopped).await).ok();
        }
    }
}
