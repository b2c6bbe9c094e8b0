//! The choice of cryptography for TLS.

/// Call it before any connection. Several crates bring rustls, which panics on first use unless
/// one provider is chosen.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds")]
pub fn choose_provider() {
    rustls::crypto::ring::default_provider().install_default().ok();
}
