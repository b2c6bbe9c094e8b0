//! Routing keys, and RabbitMQ's matching of them against binding patterns.

use lapin::types::ShortString;

/// The event type, made legal: a routing key holds 255 bytes and no NUL.
pub fn of(event_type: &str) -> ShortString {
    ShortString::truncated(event_type.replace('\0', "%00"))
}

/// `*` stands for one word and `#` for any number of them.
pub fn matches(pattern: &str, key: &str) -> bool {
    let (mut pattern, mut key) = (words(pattern), words(key));
    // Where to resume if the latest `#` has to swallow one more word.
    let mut resume = None;
    loop {
        let wanted = pattern.next();
        if wanted == Some("#") {
            resume = Some((pattern.clone(), key.clone()));
            continue;
        }
        match (wanted, key.next()) {
            (None, None) => return true,
            (Some(wanted), Some(word)) if wanted == "*" || wanted == word => {}
            _ => {
                let Some((after_hash, rest)) = &mut resume else {
                    return false;
                };
                if rest.next().is_none() {
                    return false;
                }
                (pattern, key) = (after_hash.clone(), rest.clone());
            }
        }
    }
}

/// Words may be empty, but the empty text has none.
fn words(text: &str) -> impl Iterator<Item = &str> + Clone {
    text.split('.').skip(usize::from(text.is_empty()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn by_definition(pattern: &[&str], key: &[&str]) -> bool {
        match (pattern, key) {
            ([], _) => key.is_empty(),
            (["#", rest @ ..], _) => (0..=key.len()).any(|n| by_definition(rest, &key[n..])),
            ([wanted, rest @ ..], [word, more @ ..]) => {
                (*wanted == "*" || wanted == word) && by_definition(rest, more)
            }
            _ => false,
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, ..crate::seeded() })]

        #[test]
        fn matching_follows_the_definition(
            pattern in r"[ab*#]?(\.[ab*#]?){0,5}",
            key in r"[ab]?(\.[ab#]?){0,6}",
        ) {
            let pattern_words: Vec<_> = words(&pattern).collect();
            let key_words: Vec<_> = words(&key).collect();
            prop_assert_eq!(matches(&pattern, &key), by_definition(&pattern_words, &key_words));
        }

        #[test]
        fn any_event_type_gives_a_legal_key(event_type in r"[a\x00é😀.]{0,300}") {
            let key = of(&event_type);
            prop_assert!(key.len() <= 255 && !key.as_str().contains('\0'));
        }
    }

    #[test]
    fn many_hashes_do_not_take_exponential_time() {
        assert!(!matches(&("#.".repeat(100) + "b"), &"a.".repeat(120)));
    }
}
