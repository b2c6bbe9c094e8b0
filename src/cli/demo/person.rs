//! What the demo's person says: typed, piped in, or from a script.

use std::io::{IsTerminal, stdin};
use std::time::Duration;

use async_stream::try_stream;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use tokio::time::timeout;

use crate::cli::input;
use crate::cli::printer::remark;

const SCRIPT: [&str; 3] = ["Hello!", "Is anybody there?", "Thanks, that is all 👋"];
/// In CI, stdin is often a pipe that nobody writes to or closes.
const FIRST_LINE_WITHIN: Duration = Duration::from_secs(2);
/// The reply must still fit in one of Relay's messages.
const LONGEST_LINE: usize = 9000;

pub struct Person {
    pub is_typing: bool,
    /// A bare Enter is an empty one. Polling is cancel-safe.
    pub messages: BoxStream<'static, std::io::Result<String>>,
}

impl Person {
    /// A script has `scripted` messages, if that is given.
    pub fn new(scripted: Option<usize>) -> Self {
        let on_terminal = stdin().is_terminal();
        let is_typing = on_terminal && scripted.is_none();
        let mut lines = match is_typing {
            true => input::all_lines(tokio::io::stdin(), LONGEST_LINE),
            false => input::lines(tokio::io::stdin(), LONGEST_LINE),
        };
        let messages = try_stream! {
            let mut next = None;
            if is_typing {
                yield SCRIPT[0].to_owned();
                next = lines.try_next().await?;
            } else if !on_terminal && let Ok(first) = timeout(FIRST_LINE_WITHIN, lines.next()).await {
                next = first.transpose()?;
            }
            if next.is_none() && !is_typing {
                for text in SCRIPT.into_iter().cycle().take(scripted.unwrap_or(SCRIPT.len())) {
                    yield text.to_owned();
                }
            }
            while let Some(line) = next {
                match line.text {
                    Some(text) => yield String::from_utf8_lossy(&text).into_owned(),
                    None => remark(format_args!("Skipped a line of more than {LONGEST_LINE} bytes")),
                }
                next = lines.try_next().await?;
            }
        };
        Self {
            is_typing,
            messages: messages.boxed(),
        }
    }
}
