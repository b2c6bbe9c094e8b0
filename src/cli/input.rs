//! Reads lines from stdin, allowing for BOMs, CRLF and lines of any length.

use std::future::ready;
use std::io;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

const BOM: &[u8] = "\u{feff}".as_bytes();

pub type InputLines = BoxStream<'static, io::Result<InputLine>>;

pub struct InputLine {
    /// Counted from 1, blank lines included.
    pub number: u64,
    /// Without a BOM or white space around it. `None` if it is longer than the limit.
    pub text: Option<Bytes>,
}

/// The lines that are not blank. Polling is cancel-safe.
pub fn lines(source: impl AsyncRead + Send + Unpin + 'static, limit: usize) -> InputLines {
    let is_blank = |line: &InputLine| line.text.as_ref().is_some_and(Bytes::is_empty);
    let all = all_lines(source, limit);
    all.try_filter(move |line| ready(!is_blank(line))).boxed()
}

pub fn all_lines(source: impl AsyncRead + Send + Unpin + 'static, limit: usize) -> InputLines {
    let mut reader = BufReader::with_capacity(64 * 1024, source);
    let read_limit = (BOM.len() + limit + "\r\n".len()) as u64;
    let lines = async_stream::try_stream! {
        for number in 1.. {
            let mut line = Vec::new();
            if (&mut reader).take(read_limit).read_until(b'\n', &mut line).await? == 0 {
                break;
            }
            if number == 1 && matches!(line[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
                Err(io::Error::other("the input is UTF-16; save it as UTF-8"))?;
            }
            let is_truncated = line.len() as u64 == read_limit && !line.ends_with(b"\n");
            // A BOM may start any line, because files get concatenated.
            let text = line.strip_prefix(BOM).unwrap_or(&line).trim_ascii();
            let text = (!is_truncated && text.len() <= limit).then(|| Bytes::copy_from_slice(text));
            // Skips the rest of a line that is too long.
            while is_truncated && !line.is_empty() && !line.ends_with(b"\n") {
                line.clear();
                (&mut reader).take(read_limit).read_until(b'\n', &mut line).await?;
            }
            yield InputLine { number, text };
        }
    };
    lines.boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_long_line_is_skipped_whole_and_the_numbers_stay_true() {
        let input = "\u{feff}1234\r\n\r\n12345\n123456789012345678901234\n \t\nlast";
        let read = lines(input.as_bytes(), 4).map_ok(|line| (line.number, line.text));
        let read: Vec<_> = read.try_collect().await.unwrap();
        let (first, last) = (Some("1234".into()), Some("last".into()));
        assert_eq!(read, [(1, first), (3, None), (4, None), (6, last)]);
    }
}
