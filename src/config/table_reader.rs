//! Turns settings into typed tables, and collects the mistakes instead of stopping at the first.

use std::collections::BTreeSet;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::error::{ConfigError, Mistake};
use super::file;
use super::keys::{self, Key};
use super::layer::{DEFAULT_ORIGIN, Layer, Setting};
use super::rotation::{self, RawSecret, SecretFile};

pub(super) struct TableReader<'a> {
    layer: &'a Layer,
    mistakes: Vec<Mistake>,
    /// The files behind the secrets that were read.
    pub secret_files: Vec<SecretFile>,
}

impl<'a> TableReader<'a> {
    pub fn new(layer: &'a Layer) -> Self {
        Self { layer, mistakes: layer.mistakes.clone(), secret_files: Vec::new() }
    }

    /// `value`, unless there was a mistake.
    pub fn finish<T>(self, value: Option<T>) -> Result<T, ConfigError> {
        let value = value.filter(|_| self.mistakes.is_empty());
        value.ok_or(ConfigError(self.mistakes))
    }

    /// The table `name`, without its lists of tables. A wrong value is noted and counts as unset.
    pub fn table<T: DeserializeOwned>(&mut self, name: &str) -> T {
        self.part_of_table(name, |_| true)
    }

    /// Like [`Self::table`], where a key that is not `wanted` counts as unset.
    pub fn part_of_table<T: DeserializeOwned>(
        &mut self,
        table: &str,
        wanted: fn(&str) -> bool,
    ) -> T {
        let is_in_list = |key: &Key| keys::index(table).is_none() && key.pattern.contains('#');
        let mut defaults = json!({});
        for key in keys::below(table).filter(|key| !is_in_list(key)) {
            if let Some(default) = &key.default {
                *field(&mut defaults, table, key, &key.pattern) = default.clone();
            }
        }
        let mut values = defaults.clone();
        let settings = self.below(table);
        for (name, setting) in settings.filter(|(name, s)| wanted(name) && !is_in_list(s.key)) {
            // Serde stops at its first error, so each value, and each entry of a list, is first
            // tried alone among the defaults.
            let mut is_valid = |value: Value, entry: String| {
                let mut alone = defaults.clone();
                *field(&mut alone, table, setting.key, name) = value;
                let result = T::deserialize(alone).map_err(|why| format!("{entry}{why}"));
                self.check(name, result).is_some()
            };
            let value = match load(setting) {
                Ok(Value::Array(entries)) => entries
                    .into_iter()
                    .zip(1..)
                    .filter(|(entry, n)| is_valid(json!([entry]), format!("entry {n} ")))
                    .map(|(entry, _)| entry)
                    .collect(),
                Ok(value) if is_valid(value.clone(), String::new()) => value,
                Ok(_) => continue,
                Err(why) => {
                    self.refuse(name, &why);
                    continue;
                }
            };
            *field(&mut values, table, setting.key, name) = value;
        }
        let (table, files) = rotation::collect_files(|| T::deserialize(values));
        self.secret_files.extend(files);
        table.expect("each field has a default or is optional, and each value was valid alone")
    }

    /// The names of the tables in a list, in order: `agents.0`, `agents.1`.
    pub fn tables_in(&self, list: &str) -> Vec<String> {
        let indexes = self.below(list).filter_map(|(name, _)| keys::index(name));
        let indexes = BTreeSet::from_iter(indexes).into_iter();
        indexes.map(|index| format!("{list}.{index}")).collect()
    }

    fn below(&self, table: &str) -> impl Iterator<Item = (&'a String, &'a Setting)> + use<'a> {
        let start = format!("{table}.");
        let from_start = self.layer.settings.range(start.clone()..);
        from_start.take_while(move |(name, _)| name.starts_with(&start))
    }

    /// Whether a source sets the key, even to a wrong value.
    pub fn is_set(&self, key: &str) -> bool {
        self.layer.settings.contains_key(key)
    }

    pub fn has_entries(&self, list: &str) -> bool {
        self.layer.settings.get(list).is_some_and(|setting| !setting.items.is_empty())
    }

    pub fn refuse(&mut self, key: &str, message: &str) {
        let has_default = || keys::find(key).is_some_and(|key| key.default.is_some());
        self.mistakes.push(match self.layer.settings.get(key) {
            Some(setting) => Mistake::new(&setting.written_key, Some(&setting.origin), message),
            None => Mistake::new(key, has_default().then_some(DEFAULT_ORIGIN), message),
        });
    }

    pub fn require(&mut self, key: &str, fix: &str) {
        if !self.is_set(key) {
            self.refuse(key, &format!("is missing; {fix}"));
        }
    }

    pub fn check<T>(&mut self, key: &str, result: Result<T, String>) -> Option<T> {
        result.map_err(|why| self.refuse(key, &why)).ok()
    }

    /// The text of the file at `path`, which must hold a PEM block with this label.
    pub fn pem_file(&mut self, key: &str, path: Option<&Path>, label: &str) -> Option<String> {
        self.check(key, file::read_pem(path?, label))
    }
}

/// A setting as the JSON that its field is deserialized from.
fn load(setting: &Setting) -> Result<Value, String> {
    let parsed = setting.key.value_type.parse(&setting.items);
    if setting.is_file_form {
        let path = parsed?.as_str().unwrap_or_default().into();
        Ok(json!(RawSecret::read(&setting.written_key, path)?))
    } else if setting.key.is_secret() {
        let text = setting.items.join(" ");
        Ok(json!(RawSecret { text, file: None }))
    } else {
        parsed
    }
}

/// Where the key `name` goes in its table's JSON. A Kafka property's own dots do not nest.
fn field<'v>(json: &'v mut Value, table: &str, key: &Key, name: &str) -> &'v mut Value {
    let depth = |name: &str| name.split('.').count();
    let path = name.splitn(depth(&key.pattern), '.').skip(depth(table));
    path.fold(json, |node, part| &mut node[part])
}
