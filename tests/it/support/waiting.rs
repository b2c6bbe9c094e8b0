//! Waiting for a condition instead of sleeping.

use std::time::Duration;

use tokio::time::{sleep, timeout};

/// A deadline that only a hang will reach, even on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// What a check returns: `true`, `Some` or `Ok` ends the wait.
pub trait Progress {
    type Value;

    /// The value waited for, or what to say should this be the last try.
    fn reached(self) -> Result<Self::Value, String>;
}

impl Progress for bool {
    type Value = ();

    fn reached(self) -> Result<(), String> {
        self.then_some(()).reached()
    }
}

impl<T> Progress for Option<T> {
    type Value = T;

    fn reached(self) -> Result<T, String> {
        self.ok_or_else(|| "not yet".into())
    }
}

impl<T, E: std::fmt::Debug> Progress for Result<T, E> {
    type Value = T;

    fn reached(self) -> Result<T, String> {
        self.map_err(|error| format!("{error:?}"))
    }
}

/// Repeats `check` until it succeeds, and fails the test if that takes longer than `deadline`.
pub async fn eventually<P: Progress>(
    what: &str,
    deadline: Duration,
    mut check: impl AsyncFnMut() -> P,
) -> P::Value {
    let mut last = String::from("the check never returned");
    let tries = async {
        let mut pause = Duration::from_millis(5);
        loop {
            match check().await.reached() {
                Ok(value) => return value,
                Err(why) => last = why,
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(100));
        }
    };
    let outcome = timeout(deadline, tries).await;
    outcome.unwrap_or_else(|_| panic!("waited {deadline:?} for {what}: {last}"))
}
