//! A stable hash for ids that must be the same on every replay. Stored ids and idempotency keys depend on this file.

use ring::digest::{Context, SHA256};

/// The first 128 bits of SHA-256 over the parts, each preceded by its length.
pub fn digest(parts: &[&[u8]]) -> u128 {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&(part.len() as u64).to_be_bytes());
        context.update(part);
    }
    let hash = context.finish();
    let first = hash.as_ref().iter().take(16);
    first.fold(0, |value, byte| value << 8 | u128::from(*byte))
}

/// [`digest`] of text, as 32 hexadecimal digits.
pub fn hex(parts: &[&str]) -> String {
    let parts: Vec<&[u8]> = parts.iter().map(|part| part.as_bytes()).collect();
    format!("{:032x}", digest(&parts))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_is_the_one_that_stored_ids_were_made_with() {
        assert_eq!(hex(&["a", "b"]), "3c9d591045bc8876f9d0399bbfb05c6a");
    }

    #[test]
    fn moving_a_boundary_changes_the_digest() {
        assert_ne!(hex(&["ab", ""]), hex(&["a", "b"]));
    }
}
