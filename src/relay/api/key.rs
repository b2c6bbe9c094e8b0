//! Derives an idempotency key that Relay accepts from a command's key.

use crate::util::digest::digest;

/// A command's idempotency key, before it is fitted to an API version.
pub struct IdempotencyKey<'a> {
    pub base: &'a str,
    pub agent_id: &'a str,
}

impl IdempotencyKey<'_> {
    /// The key for a command's `message`th message. The first keeps the command's key if Relay
    /// accepts it as it is. Any other gets a hash.
    pub(super) fn fit(
        &self,
        message: usize,
        is_valid: impl Fn(&str) -> bool,
        format_hash: fn(u128) -> String,
    ) -> String {
        if message == 0 && is_valid(self.base) {
            return self.base.to_owned();
        }
        let number = (message as u64).to_be_bytes();
        format_hash(digest(&[self.agent_id.as_bytes(), self.base.as_bytes(), &number]))
    }

    /// The key as an `Idempotency-Key` header of at least `min_length` characters.
    pub fn header(&self, message: usize, min_length: usize) -> String {
        let is_valid = |key: &str| {
            (min_length..=255).contains(&key.len())
                && key.bytes().all(|byte| byte.is_ascii_graphic())
        };
        self.fit(message, is_valid, |hash| format!("rb-{hash:032x}"))
    }
}
