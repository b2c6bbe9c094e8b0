//! Reads a destination from a position on. Where the broker keeps a log, it survives reconnects.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::sleep;

use crate::broker::{BrokerError, Detail, Messages, Offsets, SeekPosition, Session, Stored};
use crate::cli::output::notice;
use crate::cli::{CliError, CliResult, connect};
use crate::config::{BrokerConfig, Purpose};
use crate::model::destination::Destination;
use crate::util::backoff::Backoff;

pub struct Follower<'a> {
    config: &'a BrokerConfig,
    destination: &'a Destination,
    session: Session,
    messages: Messages,
    /// Just past the messages that `next` has returned.
    offsets: Offsets,
}

impl<'a> Follower<'a> {
    pub async fn open(
        config: &'a BrokerConfig,
        destination: &'a Destination,
        from: SeekPosition,
    ) -> Result<Self, BrokerError> {
        let session = connect::open(config, Purpose::OtherTool).await?;
        let mut offsets = session.offsets(destination, from).await?;
        let messages = read_and_watch(&session, destination, &mut offsets).await?;
        Ok(Self { config, destination, session, messages, offsets })
    }

    pub async fn next(&mut self) -> Result<Stored, CliError> {
        loop {
            match self.session.next_watched(&mut self.messages).await {
                Ok(stored) => match stored.position {
                    // A repeat: the watch overlaps with what was read from the log.
                    Some(at) if at.offset < self.offsets.offset(at.partition) => {}
                    position => {
                        position.into_iter().for_each(|at| self.offsets.advance_past(at));
                        return Ok(stored);
                    }
                },
                Err(cause) if !self.session.has_log() => {
                    return Err(CliError::Running(format!(
                        "{cause}. This broker keeps no log, so `tail` cannot go on without a gap."
                    )));
                }
                Err(cause) => self.reconnect(&cause).await?,
            }
        }
    }

    pub async fn close(&self) {
        self.session.close().await;
    }

    async fn reconnect(&mut self, cause: &BrokerError) -> CliResult {
        notice(format_args!("Reconnecting: {cause}"));
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
        loop {
            self.close().await;
            sleep(backoff.next_wait()).await;
            match self.resume().await {
                Ok(()) => break,
                Err(BrokerError::Unavailable(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
        notice("Listening again, from where it stopped");
        Ok(())
    }

    async fn resume(&mut self) -> Result<(), BrokerError> {
        self.session = connect::open(self.config, Purpose::OtherTool).await?;
        self.messages = read_and_watch(&self.session, self.destination, &mut self.offsets).await?;
        Ok(())
    }
}

/// The stored messages from `offsets` on, followed by new ones. The two may overlap.
async fn read_and_watch(
    session: &Session,
    destination: &Destination,
    offsets: &mut Offsets,
) -> Result<Messages, BrokerError> {
    let watched = session.call(session.observer().watch(destination)).await?;
    let end = session.offsets(destination, SeekPosition::End).await?;
    *offsets = offsets.within(&end);
    let Some(log) = session.observer().log().filter(|_| !offsets.reaches(&end)) else {
        return Ok(watched);
    };
    let stored = log.read(destination, offsets, &end, Detail::Whole);
    Ok(session.call(stored).await?.chain(watched).boxed())
}
