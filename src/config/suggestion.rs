//! Which key an unknown one was meant to be. A wrong guess misleads, so only a close one counts.

use super::keys::{self, KEYS};

pub(super) fn closest_key(unknown: &str) -> Option<String> {
    let index = keys::index(unknown).unwrap_or(0).to_string();
    let mut known = Vec::new();
    for key in KEYS.iter() {
        let name = key.pattern.replace('#', &index);
        let file_form = key.is_secret().then(|| format!("{name}_file"));
        known.extend([name].into_iter().chain(file_form));
    }
    let unknown: String = unknown.to_lowercase().chars().take(100).collect();
    let field = field_of(&unknown);

    // Two edits would turn a word as short as `include` into its opposite.
    let max_typos = if field.len() < 8 { 1 } else { 2 };
    let typos = |key: &&String| strsim::damerau_levenshtein(&letters(&unknown), &letters(key));
    let misspelled = known.iter().min_by_key(typos);
    let misspelled = misspelled.filter(|key| typos(key) <= max_typos);

    let unfinished = known.iter().find(|key| field.len() >= 3 && key.starts_with(&unknown));

    // A field in the wrong table. `url` or `key` says too little about which table was meant.
    let same_field = Vec::from_iter(known.iter().filter(|key| field_of(key) == field));
    let misplaced = match (unknown.split_once('.'), &same_field[..]) {
        (None, [first, ..]) => Some(*first),
        (_, [only]) if field.len() > 3 => Some(*only),
        (Some((table, _)), all) => all.iter().copied().find(|key| key.starts_with(table)),
        (None, []) => None,
    };
    misspelled.or(unfinished).or(misplaced).cloned()
}

fn field_of(key: &str) -> &str {
    key.rsplit_once('.').map_or(key, |(_, field)| field)
}

/// People mix up the separators, so they do not count.
fn letters(key: &str) -> String {
    key.replace(['.', '_', '-'], "")
}
