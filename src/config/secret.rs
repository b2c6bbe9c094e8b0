//! Values that are never printed, and that may change while the bridge runs.

use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::watch;

/// Clones share one value, so a replacement reaches every user.
#[derive(Clone, JsonSchema)]
#[schemars(with = "String", extend("writeOnly" = true))]
pub struct Secret(watch::Sender<Arc<SecretString>>);

impl Secret {
    pub fn new(value: impl Into<String>) -> Self {
        Self(watch::Sender::new(Arc::new(value.into().into())))
    }

    pub fn current(&self) -> Arc<SecretString> {
        self.0.borrow().clone()
    }

    /// Returns whether the value changed.
    pub fn replace(&self, value: &str) -> bool {
        self.0.send_if_modified(|current| {
            let changed = current.expose_secret() != value;
            if changed {
                *current = Arc::new(value.into());
            }
            changed
        })
    }

    /// Resolves at the first replacement after this call.
    pub fn changed(&self) -> impl Future<Output = ()> + use<> {
        let keep_open = self.0.clone();
        let mut changes = keep_open.subscribe();
        async move {
            changes.changed().await.ok();
            drop(keep_open);
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}
