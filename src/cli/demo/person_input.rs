//! The messages of the demo's person: typed, piped in, or from a script.

use std::io::{IsTerminal, stdin};
use std::time::Duration;

use async_stream::try_stream;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use tokio::time::timeout;

use crate::cli::input;
use crate::cli::output::notice;

const SCRIPT: [&str; 3] = ["Hello!", "Is anybody there?", "Thanks, that is all 👋"];
/// In CI, stdin is often a pipe that nobody writes to or closes.
const FIRST_LINE_TIMEOUT: Duration = Duration::from_secs(2);
/// The echo of a line must still fit in one of Relay's messages.
const MAX_LINE_BYTES: usize = 9000;

pub struct PersonInput {
    /// Whether a user types the messages at a terminal.
    pub is_interactive: bool,
    /// A bare Enter gives an empty message. Polling is cancel-safe.
    pub messages: BoxStream<'static, std::io::Result<String>>,
}

impl PersonInput {
    /// `script_length` is how many messages the script has, should stdin give none.
    pub fn new(script_length: Option<usize>) -> Self {
        let on_terminal = stdin().is_terminal();
        let is_interactive = on_terminal && script_length.is_none();
        let mut lines = match is_interactive {
            true => input::all_lines(tokio::io::stdin(), MAX_LINE_BYTES),
            false => input::lines(tokio::io::stdin(), MAX_LINE_BYTES),
        };
        let messages = try_stream! {
            let mut next = None;
            if is_interactive {
                yield SCRIPT[0].to_owned();
                next = lines.try_next().await?;
            } else if !on_terminal && let Ok(first) = timeout(FIRST_LINE_TIMEOUT, lines.next()).await {
                next = first.transpose()?;
            }
            if next.is_none() && !is_interactive {
                for text in SCRIPT.into_iter().cycle().take(script_length.unwrap_or(SCRIPT.len())) {
                    yield text.to_owned();
                }
            }
            while let Some(line) = next {
                match line.text {
                    Some(text) => yield String::from_utf8_lossy(&text).into_owned(),
                    None => notice(format_args!("Skipped a line of more than {MAX_LINE_BYTES} bytes")),
                }
                next = lines.try_next().await?;
            }
        };
        Self { is_interactive, messages: messages.boxed() }
    }
}
