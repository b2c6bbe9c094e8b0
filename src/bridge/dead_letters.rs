//! Publishing dead letters.

use crate::broker::{BrokerError, Receipt, Result, Session};
use crate::model::dead_letter::DeadLetter;
use crate::model::destination::Destination;

/// Stores the letter, in as many pieces as the broker's size limit calls for.
pub async fn publish(
    session: &Session,
    destination: &Destination,
    letter: &DeadLetter,
) -> Result<Receipt> {
    let size_limit = session.fail_on_error(session.publisher().size_limit(destination))?;
    let mut receipt = None;
    for piece in letter.split(size_limit) {
        let published = session.publish(destination, piece).await;
        receipt = Some(session.fail_on_error(published.map_err(refusal_as_setup_error))?);
    }
    receipt.ok_or_else(|| BrokerError::unavailable("a dead letter has no pieces"))
}

/// A refused dead letter has nowhere else to go, so an operator has to act.
fn refusal_as_setup_error(error: BrokerError) -> BrokerError {
    match error {
        BrokerError::Refused(cause) => BrokerError::setup(
            format!("the broker refuses a dead letter: {cause}"),
            "Let the dead letters' destination take messages of at least 64 KiB.",
        ),
        other => other,
    }
}
