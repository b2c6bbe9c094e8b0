//! Verifies Standard Webhooks signatures: HMAC-SHA256 over the id, the time and the raw body.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderMap;
use parking_lot::Mutex;
use ring::hmac;
use secrecy::{ExposeSecret, SecretString};
use subtle::ConstantTimeEq;

use crate::config::{Secret, signing_keys};

const TOLERANCE_SECONDS: u64 = 300;

pub struct SignatureHeaders<'a> {
    id: &'a [u8],
    timestamp: &'a str,
    signatures: &'a str,
}

impl<'a> SignatureHeaders<'a> {
    pub fn from_headers(headers: &'a HeaderMap) -> Option<Self> {
        Some(Self {
            id: headers.get("webhook-id")?.as_bytes(),
            timestamp: headers.get("webhook-timestamp")?.to_str().ok()?,
            signatures: headers.get("webhook-signature")?.to_str().ok()?,
        })
    }

    pub fn is_fresh(&self, now: i64) -> bool {
        self.timestamp.parse().is_ok_and(|sent: i64| sent.abs_diff(now) <= TOLERANCE_SECONDS)
    }

    /// Hashes the body once per key, however many signatures the header lists.
    fn matches(&self, key: &hmac::Key, body: &[u8]) -> bool {
        let mut context = hmac::Context::with_key(key);
        for part in [self.id, b".", self.timestamp.as_bytes(), b".", body] {
            context.update(part);
        }
        let expected = context.sign();
        let listed = self.signatures.split(' ');
        listed
            .filter_map(|entry| STANDARD.decode(entry.strip_prefix("v1,")?).ok())
            .any(|signature| signature.ct_eq(expected.as_ref()).into())
    }
}

/// One agent's signing keys, derived again whenever its secret is rotated.
pub struct Verifier {
    secret: Secret,
    keys: Mutex<(Arc<SecretString>, Vec<hmac::Key>)>,
}

impl Verifier {
    pub fn new(secret: Secret) -> Self {
        let keys = Mutex::new(keys_of(secret.current()));
        Self { secret, keys }
    }

    pub fn verifies(&self, signed: &SignatureHeaders, body: &[u8]) -> bool {
        let (secret, mut keys) = (self.secret.current(), self.keys.lock());
        if !Arc::ptr_eq(&keys.0, &secret) {
            *keys = keys_of(secret);
        }
        keys.1.iter().any(|key| signed.matches(key, body))
    }
}

/// The configuration has already refused malformed secrets. One that got here would give no key.
fn keys_of(secret: Arc<SecretString>) -> (Arc<SecretString>, Vec<hmac::Key>) {
    let raw = signing_keys(secret.expose_secret()).unwrap_or_default();
    let keys = raw.iter().map(|key| hmac::Key::new(hmac::HMAC_SHA256, key));
    (secret, keys.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";
    const OTHER: &str = "whsec_Hx4dHBsaGRgXFhUUExIREA8ODQwLCgkIBwYFBAMCAQA=";
    const SIGNED: SignatureHeaders = SignatureHeaders {
        id: b"evt_1",
        timestamp: "1790000000",
        signatures: "v2,AAAA v1,!! v1,yAKCnZWy1UUdybS7WEEBouKEMl+vLY6Rn5VPXC7Zq2g=",
    };

    #[test]
    fn one_right_signature_by_any_secret_is_enough() {
        let verifier = Verifier::new(Secret::new(format!("{OTHER} {SECRET}")));
        assert!(verifier.verifies(&SIGNED, br#"{"a":1}"#));
        assert!(!verifier.verifies(&SIGNED, br#"{"a": 1}"#));
    }

    #[test]
    fn a_replaced_secret_stops_verifying() {
        let secret = Secret::new(SECRET);
        let verifier = Verifier::new(secret.clone());
        secret.replace(OTHER);
        assert!(!verifier.verifies(&SIGNED, br#"{"a":1}"#));
    }

    #[test]
    fn five_minutes_are_allowed_in_either_direction() {
        let fresh = |away: i64| SIGNED.is_fresh(1_790_000_000 + away);
        assert!(fresh(300) && fresh(-300) && !fresh(301) && !fresh(-301));
    }
}
