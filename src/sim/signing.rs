//! Signs webhooks by the Standard Webhooks scheme.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::hmac;

#[derive(Debug, thiserror::Error)]
pub enum WebhookError {
    #[error("a webhook secret is `whsec_` followed by standard base64")]
    Secret,
    #[error("the simulator delivers webhooks to http:// URLs only, and needs at least one")]
    Url,
}

#[derive(Clone)]
pub struct SigningSecret {
    pub text: String,
    key: hmac::Key,
}

impl SigningSecret {
    pub fn random() -> Self {
        let mut key = [0; 32];
        fastrand::fill(&mut key);
        Self::new(&key)
    }

    pub fn parse(text: &str) -> Result<Self, WebhookError> {
        let key = text.trim().strip_prefix("whsec_").and_then(|key| STANDARD.decode(key).ok());
        key.filter(|key| !key.is_empty()).map(|key| Self::new(&key)).ok_or(WebhookError::Secret)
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
        let secret =
            SigningSecret::parse("whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=\n").unwrap();
        assert_eq!(
            secret.sign("evt_1", 1_790_000_000, br#"{"a":1}"#),
            "v1,yAKCnZWy1UUdybS7WEEBouKEMl+vLY6Rn5VPXC7Zq2g="
        );
    }
}
