//! Picks up changed `_file` secrets while the bridge runs.
//!
//! It polls, because Kubernetes replaces a secret by swapping a symlink further up its path,
//! which a watch on the file would miss. An unchanged file costs one `stat`.

use std::convert::Infallible;
use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use secrecy::ExposeSecret;
use tracing::{info, warn};

use super::{Config, Secret, file};

const INTERVAL: Duration = Duration::from_secs(1);

type Clean = Arc<dyn Fn(&str) -> Result<String, String> + Send + Sync>;

/// A secret that came from a file.
#[derive(Clone)]
pub struct SecretFile {
    key: String,
    path: PathBuf,
    secret: Secret,
    clean: Clean,
    /// The inode, size and change time at the last good read.
    version: Option<(u64, u64, i64, i64)>,
    /// What was last logged as wrong.
    complaint: Option<String>,
}

impl SecretFile {
    pub(super) fn new(key: &str, path: PathBuf, secret: Secret, clean: Clean) -> Self {
        let key = format!("{key}_file");
        Self {
            key,
            path,
            secret,
            clean,
            version: None,
            complaint: None,
        }
    }

    /// If this is an agent's token, keeps it from becoming that of another.
    pub(super) fn keep_apart(&mut self, tokens: &Arc<[Secret]>) {
        if !self.key.ends_with(".token_file") {
            return;
        }
        let (clean, own, tokens) = (self.clean.clone(), self.secret.clone(), tokens.clone());
        self.clean = Arc::new(move |text| {
            let new = clean(text)?;
            let holds_new = |token: &Secret| token.current().expose_secret() == new;
            match !holds_new(&own) && tokens.iter().any(holds_new) {
                true => Err("is the token of another agent".to_owned()),
                false => Ok(new),
            }
        });
    }

    fn refresh(&mut self) {
        let metadata = self.path.metadata().ok();
        // A pipe, such as a shell's `<(…)`, can be read only once.
        if metadata.as_ref().is_some_and(|file| !file.is_file()) {
            return;
        }
        let version =
            metadata.map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
        if version.is_some() && version == self.version {
            return;
        }
        let key = self.key.as_str();
        let text = file::read_text(&self.path, file::SECRET_LIMIT);
        match text.and_then(|text| (self.clean)(&text)) {
            Ok(value) => {
                self.version = version;
                let recovered = self.complaint.take().is_some();
                if self.secret.replace(&value) || recovered {
                    info!(key, "a secret was read again from its file");
                }
            }
            Err(cause) => {
                self.version = None;
                if self.complaint.as_ref() != Some(&cause) {
                    warn!(
                        key,
                        cause, "a secret's file is unusable; the old value stays in use"
                    );
                    self.complaint = Some(cause);
                }
            }
        }
    }
}

impl fmt::Debug for SecretFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SecretFile").field(&self.key).finish()
    }
}

/// Keeps the secrets of `config`, and of its clones, equal to their files. Never resolves.
pub fn watch_secret_files(config: &Config) -> impl Future<Output = Infallible> + Send + use<> {
    let mut files = config.secret_files.clone();
    async move {
        while !files.is_empty() {
            tokio::time::sleep(INTERVAL).await;
            let round = tokio::task::spawn_blocking(move || {
                files.iter_mut().for_each(SecretFile::refresh);
                files
            });
            files = round.await.unwrap_or_default();
        }
        std::future::pending().await
    }
}
