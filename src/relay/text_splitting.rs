//! Splits a long text into messages that Relay accepts.

#[derive(Clone, Copy, Debug)]
pub enum TextLimit {
    Utf16Units(usize),
    Bytes(usize),
}

impl TextLimit {
    fn longest_prefix(self, text: &str) -> &str {
        let end = match self {
            Self::Bytes(limit) => text.floor_char_boundary(limit),
            Self::Utf16Units(limit) if text.len() <= limit => text.len(),
            Self::Utf16Units(limit) => {
                let mut units = 0;
                let over = text.char_indices().find(|(_, character)| {
                    units += character.len_utf16();
                    units > limit
                });
                over.map_or(text.len(), |(at, _)| at)
            }
        };
        &text[..end]
    }

    /// Cuts between paragraphs, else lines, else words, else characters. A text that fits is left
    /// alone; in one that does not, only the white space at the cuts is dropped.
    ///
    /// Each piece has its own idempotency key, so a redelivered text must be cut the same way.
    pub fn split(self, text: &str) -> Vec<&str> {
        let mut pieces = Vec::new();
        let mut rest = text;
        loop {
            let prefix = self.longest_prefix(rest);
            if prefix.len() == rest.len() {
                pieces.extend((pieces.is_empty() || !rest.is_empty()).then_some(rest));
                return pieces;
            }
            let (piece, after) = rest.split_at(split_point(prefix));
            pieces.extend(Some(piece.trim_end()).filter(|piece| !piece.is_empty()));
            rest = after.trim_start();
        }
    }
}

fn split_point(prefix: &str) -> usize {
    // An early break would make a message of a few words.
    let late = |at: &usize| *at > prefix.len() / 4;
    let paragraph = prefix.rfind("\n\n").max(prefix.rfind("\n\r\n"));
    paragraph
        .filter(late)
        .or_else(|| prefix.rfind('\n').filter(late))
        .or_else(|| prefix.rfind(char::is_whitespace).filter(late))
        .unwrap_or(prefix.len())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_paragraph_break_is_preferred_to_a_later_space() {
        for newline in ["\n", "\r\n"] {
            let text = format!("one two three{newline}{newline}four five six");
            assert_eq!(TextLimit::Bytes(24).split(&text), ["one two three", "four five six"]);
        }
    }

    #[test]
    fn a_text_that_fits_keeps_its_white_space() {
        assert_eq!(TextLimit::Bytes(5).split(" hi \n"), [" hi \n"]);
    }

    #[test]
    fn an_emoji_counts_as_two_units() {
        assert_eq!(TextLimit::Utf16Units(5).split("😀😀😀"), ["😀😀", "😀"]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn pieces_fit_and_lose_nothing_but_white_space(text in "[aé😀 \n]{1,200}", limit in 4..40_usize) {
            let visible = |text: &str| text.split_whitespace().collect::<String>();
            let bytes = TextLimit::Bytes(limit).split(&text);
            let units = TextLimit::Utf16Units(limit).split(&text);
            prop_assert!(bytes.iter().all(|piece| (1..=limit).contains(&piece.len())));
            prop_assert!(units.iter().all(|piece| (1..=limit).contains(&piece.encode_utf16().count())));
            prop_assert_eq!(visible(&bytes.concat()), visible(&text));
            prop_assert_eq!(visible(&units.concat()), visible(&text));
        }
    }
}
