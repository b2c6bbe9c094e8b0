//! Waiting for a condition instead of sleeping.

use std::time::Duration;

use tokio::time::{sleep, timeout};

/// A deadline that only a hang will reach, even on a busy machine.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(120);

/// What a check returns: `true`, `Some` or `Ok` ends the wait.
pub trait CheckResult {
    type Value;

    /// The value waited for, or the message to fail with if this was the last try.
    fn into_result(self) -> Result<Self::Value, String>;
}

impl CheckResult for bool {
    type Value = ();

    fn into_result(self) -> Result<(), String> {
        self.then_some(()).into_result()
    }
}

impl<T> CheckResult for Option<T> {
    type Value = T;

    fn into_result(self) -> Result<T, String> {
        self.ok_or_else(|| "not yet".into())
    }
}

impl<T, E: std::fmt::Debug> CheckResult for Result<T, E> {
    type Value = T;

    fn into_result(self) -> Result<T, String> {
        self.map_err(|error| format!("{error:?}"))
    }
}

/// Repeats `check` until it succeeds, and fails the test if that takes longer than `deadline`.
pub async fn eventually<P: CheckResult>(
    what: &str,
    deadline: Duration,
    mut check: impl AsyncFnMut() -> P,
) -> P::Value {
    let mut last = String::from("the check never returned");
    let tries = async {
        let mut pause = Duration::from_millis(5);
        loop {
            match check().await.into_result() {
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
