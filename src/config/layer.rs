//! The settings from one source, or from several merged, as text under dotted keys.
//!
//! A value stays text until its key's type is known, so the password `007` is never a number.

use std::collections::BTreeMap;

use super::error::Mistake;
use super::keys::{self, Key, ValueType};
use super::suggestion::closest_key;

pub(super) const VARIABLE_PREFIX: &str = "RELAY_BRIDGE_";
pub(super) const DEFAULT_ORIGIN: &str = "default";
/// Finding the closest key is slow, and a file with more mistakes than this is the wrong file.
const MAX_SUGGESTIONS: usize = 100;

#[derive(Default)]
pub(super) struct Layer {
    /// A secret and its `_file` form share one entry, so that either overrides the other.
    pub settings: BTreeMap<String, Setting>,
    pub mistakes: Vec<Mistake>,
}

pub(super) struct Setting {
    pub key: &'static Key,
    /// Exactly one, unless the key takes a list.
    pub items: Vec<String>,
    /// The key with its indexes, and with `_file` if it was written so.
    pub written_key: String,
    /// Whether the value is the path of a file that holds the secret.
    pub is_file_form: bool,
    /// A flag, a variable or `file:line`.
    pub origin: String,
}

pub(super) enum TextValue {
    One(String),
    List(Vec<String>),
}

impl Layer {
    pub fn override_with(&mut self, other: Self) {
        self.settings.extend(other.settings);
        self.mistakes.extend(other.mistakes);
    }

    pub fn set(&mut self, written_key: &str, value: TextValue, origin: &str) {
        let is_secret = |name: &&str| keys::find(name).is_some_and(Key::is_secret);
        let secret_name = written_key.strip_suffix("_file").filter(is_secret);
        let (name, is_file_form) = (secret_name.unwrap_or(written_key), secret_name.is_some());
        let Some(key) = keys::find(name) else {
            return self.refuse_unknown(name, origin);
        };
        let items = match value {
            TextValue::One(text) if key.value_type == ValueType::List => text
                .split([',', '\n'])
                .filter(|item| !item.trim().is_empty())
                .map(str::to_owned)
                .collect(),
            TextValue::One(text) => vec![text],
            TextValue::List(items) if key.takes_list() && !is_file_form => items,
            _ => return self.refuse(written_key, origin, "takes one value, not a list"),
        };
        let setting = Setting {
            key,
            items,
            written_key: written_key.to_owned(),
            is_file_form,
            origin: origin.to_owned(),
        };
        if let Some(other) = self.settings.insert(name.to_owned(), setting) {
            let message = format!("is also set by {}; keep one", other.origin);
            self.refuse(name, origin, &message);
        }
    }

    fn refuse_unknown(&mut self, name: &str, origin: &str) {
        let closest = (self.mistakes.len() < MAX_SUGGESTIONS).then(|| closest_key(name));
        let fix = match closest.flatten() {
            Some(key) if origin.starts_with(VARIABLE_PREFIX) => {
                let path = key.to_uppercase().replace('.', "__");
                format!("did you mean {VARIABLE_PREFIX}{path}?")
            }
            Some(key) => format!("did you mean {key}?"),
            None => "`relay-bridge config schema` lists every key".to_owned(),
        };
        self.refuse(name, origin, &format!("unknown key; {fix}"));
    }

    pub fn refuse(&mut self, key: &str, origin: &str, message: &str) {
        self.mistakes.push(Mistake::new(key, Some(origin), message));
    }
}
