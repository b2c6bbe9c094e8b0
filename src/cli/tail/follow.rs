//! Reading a destination from some moment on, across reconnects where the broker keeps a log.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::sleep;

use crate::backoff::Backoff;
use crate::broker::{
    BrokerError, Destination, Detail, Mark, Messages, Moment, Result, Session, Stored,
};
use crate::cli::printer::remark;
use crate::cli::{Failure, connect};
use crate::config::BrokerConfig;

type Outcome<T> = std::result::Result<T, Failure>;

pub struct Follower {
    config: BrokerConfig,
    destination: Destination,
    session: Session,
    messages: Messages,
    /// Just past what `next` has returned.
    mark: Mark,
}

impl Follower {
    pub async fn open(
        config: &BrokerConfig,
        destination: Destination,
        from: Moment,
    ) -> Outcome<Self> {
        let open = async {
            let session = connect::open(config, connect::Purpose::Other).await?;
            let mut mark = session.mark(destination, from).await?;
            Ok(Self {
                messages: read_on(&session, destination, &mut mark).await?,
                config: config.clone(),
                destination,
                session,
                mark,
            })
        };
        open.await.map_err(|error| connect::failure(&error))
    }

    pub async fn next(&mut self) -> Outcome<Stored> {
        loop {
            match self.session.next_of(&mut self.messages).await {
                Ok(stored) => match stored.position {
                    // The watch began before the reading back ended.
                    Some(at) if at.offset < self.mark.offset(at.partition) => {}
                    position => {
                        position.into_iter().for_each(|at| self.mark.pass(at));
                        return Ok(stored);
                    }
                },
                Err(cause) if self.session.broker().log().is_none() => {
                    return Err(Failure::Running(format!(
                        "{cause}. This broker keeps no log, so `tail` cannot go on without a gap."
                    )));
                }
                Err(cause) => self.reconnect(&cause).await?,
            }
        }
    }

    pub async fn close(&self) {
        self.session.broker().close().await;
    }

    async fn reconnect(&mut self, cause: &BrokerError) -> Outcome<()> {
        remark(format_args!("Reconnecting: {cause}"));
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
        loop {
            self.close().await;
            sleep(backoff.next_wait()).await;
            match self.resume().await {
                Ok(()) => break,
                Err(BrokerError::Unavailable(_)) => {}
                Err(error) => return Err(connect::failure(&error)),
            }
        }
        remark("Listening again, from where it stopped");
        Ok(())
    }

    async fn resume(&mut self) -> Result<()> {
        self.session = connect::open(&self.config, connect::Purpose::Other).await?;
        self.messages = read_on(&self.session, self.destination, &mut self.mark).await?;
        Ok(())
    }
}

/// What lies after `mark`, and then what comes. The two may overlap.
async fn read_on(session: &Session, destination: Destination, mark: &mut Mark) -> Result<Messages> {
    let coming = session.call(session.broker().watch(destination)).await?;
    let end = session.mark(destination, Moment::End).await?;
    *mark = mark.within(&end);
    let Some(log) = session.broker().log().filter(|_| !mark.reaches(&end)) else {
        return Ok(coming);
    };
    let stored = log.read(destination, mark, &end, Detail::Whole);
    Ok(session.call(stored).await?.chain(coming).boxed())
}
