//! Blobs as rows of the table `messages`. A blob's offset is its row's position.

use std::sync::Arc;

use async_stream::try_stream;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;

use super::database::Database;
use super::queries;
use super::writer::WriteOp;
use crate::broker::{
    BlobAddress, BlobStore, DeliveryTag, Detail, Receipt, Result, SeekPosition, with_deadline,
};
use crate::model::destination::Destination;
use crate::model::message::Message;

pub struct SqliteBlobs {
    pub database: Arc<Database>,
    pub destination: Destination,
}

impl SqliteBlobs {
    /// Compares the id too, because a restored file uses positions again.
    async fn find(&self, address: &BlobAddress, detail: Detail) -> Result<Option<Message>> {
        let range = address.offset..address.offset.saturating_add(1);
        let destination = self.destination.clone();
        let rows = (self.database)
            .read(move |connection| queries::page(connection, destination.name(), range, detail));
        let found = with_deadline(rows).await?.pop().map(|(_, stored)| stored.message);
        Ok(found.filter(|message| message.id.as_ref() == Some(&address.id)))
    }
}

#[async_trait]
impl BlobStore for SqliteBlobs {
    async fn put(&self, id: &str, body: Bytes) -> Result<(u64, Receipt)> {
        let (id, destination) = (id.to_owned(), self.destination.clone());
        let message = Message { id: Some(id.clone()), body, ..Message::default() };
        let receipt = with_deadline(self.database.append(&destination, message)).await?;
        let position = (self.database)
            .read(move |connection| queries::newest_position(connection, destination.name(), &id));
        Ok((with_deadline(position).await?, receipt))
    }

    async fn get(&self, address: &BlobAddress) -> Result<Option<Bytes>> {
        Ok(self.find(address, Detail::Whole).await?.map(|message| message.body))
    }

    async fn remove(&self, address: &BlobAddress) -> Result<()> {
        if self.find(address, Detail::Headers).await?.is_none() {
            return Ok(());
        }
        let delete = WriteOp::Delete(self.destination.clone(), vec![DeliveryTag(address.offset)]);
        with_deadline(self.database.write(delete)).await
    }

    fn list(&self) -> BoxStream<'static, Result<BlobAddress>> {
        let (database, destination) = (self.database.clone(), self.destination.clone());
        Box::pin(try_stream! {
            let end = database.offset(&destination, SeekPosition::End).await?;
            let mut rows = database.rows(&destination, 0..end, Detail::Headers)?;
            while let Some((DeliveryTag(offset), stored)) = rows.try_next().await? {
                if let Some(id) = stored.message.id {
                    yield BlobAddress { id, offset };
                }
            }
        })
    }
}
