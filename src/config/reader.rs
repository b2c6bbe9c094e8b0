//! Turns settings into values, and collects the mistakes instead of stopping at the first.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::keys::{self, Kind};
use super::layer::Setting;
use super::rotation::SecretFile;
use super::{ConfigError, Mistake, Secret, Settings, file};

/// A getter gives `None` for a key that is unset or wrong, and has then noted the latter.
pub(super) struct Reader<'a> {
    settings: &'a Settings,
    mistakes: Vec<Mistake>,
    pub secret_files: Vec<SecretFile>,
}

impl<'a> Reader<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        Self {
            settings,
            mistakes: settings.mistakes.clone(),
            secret_files: Vec::new(),
        }
    }

    pub fn run<T>(
        settings: &'a Settings,
        read: impl FnOnce(&mut Self) -> Option<T>,
    ) -> Result<T, ConfigError> {
        let mut reader = Self::new(settings);
        let value = read(&mut reader).filter(|_| reader.mistakes.is_empty());
        value.ok_or(ConfigError(reader.mistakes))
    }

    fn setting(&self, key: &str) -> Option<&'a Setting> {
        self.settings.values.get(key)
    }

    pub fn is_set(&self, key: &str) -> bool {
        self.setting(key).is_some()
    }

    pub fn is_empty(&self, key: &str) -> bool {
        self.setting(key)
            .is_none_or(|setting| setting.items.is_empty())
    }

    pub fn refuse(&mut self, key: &str, message: impl Into<String>) {
        let setting = self.setting(key);
        self.mistakes.push(Mistake {
            key: setting.map_or(key.to_owned(), |setting| setting.written_key(key)),
            origin: setting.map(|setting| setting.origin.clone()),
            message: message.into(),
        });
    }

    pub fn require(&mut self, key: &str, how: &str) {
        if !self.is_set(key) {
            self.refuse(key, format!("is missing; {how}"));
        }
    }

    pub fn check<T>(&mut self, key: &str, result: Result<T, String>) -> Option<T> {
        result.map_err(|message| self.refuse(key, message)).ok()
    }

    /// What follows `start` in the keys that are set.
    pub fn below(&self, start: &'static str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.settings
            .values
            .keys()
            .filter_map(move |key| key.strip_prefix(start))
    }

    /// The members of a list of tables, each as the start of its keys: `agents.0`.
    pub fn members(&self, start: &'static str) -> Vec<String> {
        let indexes = self
            .below(start)
            .filter_map(|rest| rest.split('.').next()?.parse().ok());
        let indexes: BTreeSet<usize> = indexes.collect();
        indexes
            .iter()
            .map(|index| format!("{start}{index}"))
            .collect()
    }

    pub fn parse<T>(
        &mut self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        let text = self.setting(key)?.items.concat();
        let result = match text.trim() {
            "" => Err("is empty".to_owned()),
            text => parse(text),
        };
        self.check(key, result)
    }

    pub fn text(&mut self, key: &str) -> Option<String> {
        self.parse(key, |text| Ok(text.to_owned()))
    }

    pub fn boolean(&mut self, key: &str) -> Option<bool> {
        self.parse(key, |text| {
            Ok(keys::parse_boolean(text).ok_or("must be true or false")?)
        })
    }

    pub fn integer(&mut self, key: &str) -> Option<usize> {
        let Kind::Integer { min, max } = keys::find(key)?.kind else {
            return None;
        };
        self.parse(key, |text| {
            let number = keys::parse_integer(text);
            let number = number.filter(|number| (min..=max).contains(number));
            number.ok_or_else(|| format!("must be a whole number from {min} to {max}"))
        })
    }

    /// The choice as the table spells it.
    pub fn choice(&mut self, key: &str) -> Option<&'static str> {
        let Kind::Choice(choices) = keys::find(key)?.kind else {
            return None;
        };
        self.parse(key, |text| {
            let choice = keys::parse_choice(choices, text);
            choice.ok_or_else(|| format!("must be one of {}", choices.join(", ")))
        })
    }

    pub fn list<T>(&mut self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Vec<T> {
        let items = self
            .setting(key)
            .into_iter()
            .flat_map(|setting| &setting.items);
        let parsed = items.zip(1..).filter_map(|(item, number)| {
            let result = parse(item.trim()).map_err(|why| format!("entry {number} {why}"));
            self.check(key, result)
        });
        parsed.collect()
    }

    /// The path of a text file that can be read now, and that holds `marker`.
    pub fn pem_file(&mut self, key: &str, marker: &str) -> Option<(PathBuf, String)> {
        self.parse(key, |path| {
            let text = file::read_text(Path::new(path), file::CONFIG_LIMIT)?;
            match text.contains(&format!("{marker}-----")) {
                true => Ok((path.into(), text)),
                false => Err(format!("the file holds no {marker} block")),
            }
        })
    }

    /// A secret's text, and its file if it has one.
    pub fn secret_text(&mut self, key: &str) -> Option<(String, Option<PathBuf>)> {
        let setting = self.setting(key)?;
        if !setting.names_file {
            return Some((setting.items.join(" "), None));
        }
        self.parse(key, |path| {
            Ok((
                file::read_text(Path::new(path), file::SECRET_LIMIT)?,
                Some(path.into()),
            ))
        })
    }

    /// `clean` validates the text, now and whenever its file changes.
    pub fn secret(
        &mut self,
        key: &str,
        clean: fn(&str) -> Result<String, String>,
    ) -> Option<Secret> {
        let (text, path) = self.secret_text(key)?;
        let secret = Secret::new(self.check(key, clean(&text))?);
        if let Some(path) = path {
            self.secret_files
                .push(SecretFile::new(key, path, secret.clone(), Arc::new(clean)));
        }
        Some(secret)
    }
}
