//! Standard Webhooks signatures.

use base64::{Engine, engine::general_purpose::STANDARD};
use ring::hmac;

use super::WebhookError;

#[derive(Clone)]
pub struct Secret {
    pub text: String,
    key: hmac::Key,
}

impl Secret {
    pub fn random() -> Self {
        let mut key = [0; 32];
        fastrand::fill(&mut key);
        Self::new(&key)
    }

    pub fn parse(text: &str) -> Result<Self, WebhookError> {
        let key = text
            .trim()
            .strip_prefix("whsec_")
            .and_then(|key| STANDARD.decode(key).ok());
        key.filter(|key| !key.is_empty())
            .map(|key| Self::new(&key))
            .ok_or(WebhookError::Secret)
    }

    fn new(key: &[u8]) -> Self {
        Self {
            text: format!("whsec_{}", STANDARD.encode(key)),
            key: hmac::Key::new(hmac::HMAC_SHA256, key),
        }
    }

    pub fn sign(&self, id: &str, timestamp: i64, body: &[u8]) -> String {
        let mut mac = hmac::Context::with_key(&self.key);
        mac.update(format!("{id}.{timestamp}.").as_bytes());
        mac.update(body);
        format!("v1,{}", STANDARD.encode(mac.sign()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signature_matches_a_vector_made_with_openssl() {
        let secret = Secret::parse("whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=\n").unwrap();
        assert_eq!(
            secret.sign("evt_1", 1_790_000_000, br#"{"a":1}"#),
            "v1,yAKCnZWy1UUdybS7WEEBouKEMl+vLY6Rn5VPXC7Zq2g="
        );
    }
}
