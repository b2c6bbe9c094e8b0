//! Checks the database file, and creates it if it is missing.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;

use super::database::{Database, run_blocking};
use super::file;
use super::prepared::SqliteBroker;
use crate::broker::{BrokerError, Check, Connection, Prepared, Result};
use crate::config::BrokerConfig;
use crate::model::destination::Destination;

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
