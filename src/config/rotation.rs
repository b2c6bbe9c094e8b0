//! Picks up changed `_file` secrets while the bridge runs.
//!
//! It polls, because Kubernetes replaces a secret by swapping a symlink further up its path,
//! which a watch on the file would miss. An unchanged file costs one `stat`.

use std::cell::RefCell;
use std::convert::Infallible;
use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::file;
use super::secret::Secret;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

thread_local! {
    /// Serde gives a deserializer no context, so secrets hand their files to the reader here.
    static DESERIALIZED_FILES: RefCell<Vec<SecretFile>> = const { RefCell::new(Vec::new()) };
}

/// Runs `deserialize`, and also returns the files of the secrets that it made.
pub(super) fn collect_files<T>(deserialize: impl FnOnce() -> T) -> (T, Vec<SecretFile>) {
    DESERIALIZED_FILES.take();
    (deserialize(), DESERIALIZED_FILES.take())
}

/// A secret's text before it is checked. Every secret field is deserialized from this.
#[derive(Serialize, Deserialize)]
pub(super) struct RawSecret {
    pub text: String,
    /// The `_file` key and its path, if the text came from there.
    pub file: Option<(String, PathBuf)>,
}

impl RawSecret {
    pub fn read(key: &str, path: PathBuf) -> Result<Self, String> {
        let text = file::read_text(&path, file::SECRET_LIMIT)?;
        let file = Some((key.to_owned(), path));
        Ok(Self { text, file })
    }

    /// `parse` takes the value from the text, now and whenever the file changes.
    pub fn into_secret(
        self,
        parse: impl Fn(&str) -> Result<String, String> + Send + Sync + 'static,
    ) -> Result<Secret, String> {
        let secret = Secret::new(parse(&self.text)?);
        let file = self.file.map(|(key, path)| SecretFile {
            key,
            path,
            secret: secret.clone(),
            parse: Arc::new(parse),
            version: None,
            logged_error: None,
        });
        DESERIALIZED_FILES.with_borrow_mut(|files| files.extend(file));
        Ok(secret)
    }
}

type ParseSecret = dyn Fn(&str) -> Result<String, String> + Send + Sync;

/// A secret that came from a file.
#[derive(Clone)]
pub(super) struct SecretFile {
    key: String,
    path: PathBuf,
    secret: Secret,
    parse: Arc<ParseSecret>,
    /// The inode, size and change time at the last good read.
    version: Option<(u64, u64, i64, i64)>,
    logged_error: Option<String>,
}

impl SecretFile {
    /// If this is a listed agent's token, refuses a new value that another of `tokens` has.
    pub fn keep_token_unique(&mut self, tokens: &Arc<[Secret]>) {
        if !(self.key.starts_with("agents.") && self.key.ends_with(".token_file")) {
            return;
        }
        let (parse, own, tokens) = (self.parse.clone(), self.secret.clone(), tokens.clone());
        self.parse = Arc::new(move |text| {
            let new = parse(text)?;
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
        match text.and_then(|text| (self.parse)(&text)) {
            Ok(value) => {
                self.version = version;
                let recovered = self.logged_error.take().is_some();
                if self.secret.replace(&value) || recovered {
                    info!(key, "a secret was read again from its file");
                }
            }
            Err(cause) => {
                self.version = None;
                if self.logged_error.as_ref() != Some(&cause) {
                    warn!(key, cause, "a secret's file is unusable; the old value stays in use");
                    self.logged_error = Some(cause);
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

pub(super) async fn watch(mut files: Vec<SecretFile>) -> Infallible {
    while !files.is_empty() {
        tokio::time::sleep(POLL_INTERVAL).await;
        let round = tokio::task::spawn_blocking(move || {
            files.iter_mut().for_each(SecretFile::refresh);
            files
        });
        files = round.await.unwrap_or_default();
    }
    std::future::pending().await
}
