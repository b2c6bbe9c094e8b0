//! What it takes to acknowledge a message, to Relay or to a broker.

/// Proof that a broker holds a message. Only an adapter can make one.
#[derive(Clone, Copy, Debug)]
pub struct Receipt(());

impl Receipt {
    pub(super) fn confirmed() -> Self {
        Self(())
    }
}

/// Why a message may be acknowledged.
#[derive(Clone, Copy, Debug)]
pub enum Settlement {
    /// The broker holds it, or its result or dead letter.
    Stored(Receipt),
    /// The user has asked for events of its type not to be stored.
    Excluded,
}
