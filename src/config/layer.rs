//! One source of settings, flattened to dotted keys.
//!
//! Values stay text until a key's reader asks for more, so the password `007` is never a number.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use toml_edit::{ImDocument, Item, TableLike, TomlError, Value};

use super::Mistake;
use super::keys::{self, KAFKA_PROPERTIES, KEYS, Kind, VARIABLE_PREFIX};

pub(super) const DEFAULT_ORIGIN: &str = "default";
/// Finding the nearest key is slow, and a file with more mistakes than this is the wrong file.
const MAX_SUGGESTIONS: usize = 100;

/// A secret and its `_file` form share one entry, so that either overrides the other.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Setting {
    /// Exactly one, unless the key takes a list.
    pub items: Vec<String>,
    pub names_file: bool,
    pub origin: String,
}

#[derive(Default)]
pub(super) struct Layer {
    pub settings: BTreeMap<String, Setting>,
    pub mistakes: Vec<Mistake>,
}

enum Written {
    One(String),
    Many(Vec<String>),
}

impl Layer {
    pub fn defaults() -> Self {
        let mut layer = Self::default();
        for key in KEYS.iter().filter(|key| !key.default.is_empty()) {
            let items = key.default.iter().map(|&item| item.to_owned()).collect();
            let setting = Setting {
                items,
                names_file: false,
                origin: DEFAULT_ORIGIN.to_owned(),
            };
            layer.settings.insert(key.name.to_owned(), setting);
        }
        layer
    }

    pub fn flags(flags: &[super::Flag]) -> Self {
        let mut layer = Self::default();
        for flag in flags {
            layer.set(flag.key, Written::One(flag.value.clone()), flag.name);
        }
        layer
    }

    /// Variables such as `RELAY_AGENT_TOKEN`.
    pub fn short_variables(variables: &[(OsString, OsString)]) -> Self {
        Self::from_variables(variables, |variable| {
            KEYS.iter()
                .find_map(|key| match variable.strip_prefix(key.short_variable?)? {
                    "" => Some(key.name.to_owned()),
                    "_FILE" if key.kind.is_secret() => Some(format!("{}_file", key.name)),
                    _ => None,
                })
        })
    }

    /// Variables such as `RELAY_BRIDGE_A__B`. One without `__` is somebody else's.
    pub fn long_variables(variables: &[(OsString, OsString)]) -> Self {
        Self::from_variables(variables, |variable| {
            let path = variable
                .strip_prefix(VARIABLE_PREFIX)
                .filter(|path| path.contains("__"))?;
            let name = path.to_lowercase().replace("__", ".");
            if !name.starts_with(KAFKA_PROPERTIES) {
                return Some(name);
            }
            // A shell cannot set a name with dots, which librdkafka's properties have.
            Some(match name.strip_suffix("_file") {
                Some(property) => format!("{}_file", property.replace('_', ".")),
                None => name.replace('_', "."),
            })
        })
    }

    fn from_variables(
        variables: &[(OsString, OsString)],
        key_of: impl Fn(&str) -> Option<String>,
    ) -> Self {
        let mut layer = Self::default();
        for (variable, value) in variables {
            let variable = variable.to_string_lossy();
            let Some(name) = key_of(&variable) else {
                continue;
            };
            let takes_list = keys::find(&name).is_some_and(|key| key.kind.takes_list());
            match value.to_str() {
                None => layer.refuse(&name, &variable, "is not UTF-8 text"),
                // Templates leave unused variables empty. An empty list means something, though.
                Some(text) if text.trim().is_empty() && !takes_list => {}
                Some(text) if takes_list && text.trim_start().starts_with('[') => {
                    let text = text.trim();
                    match text.parse().ok().and_then(|value| written(&value, text)) {
                        Some(list) => layer.set(&name, list, &variable),
                        None => {
                            layer.refuse(&name, &variable, r#"write a list as a,b or ["a", "b"]"#)
                        }
                    }
                }
                Some(text) => layer.set(&name, Written::One(text.to_owned()), &variable),
            }
        }
        layer
    }

    /// Fails on a syntax error, after which nothing can be said about the keys.
    pub fn toml(file: &str, text: &str) -> Result<Self, Mistake> {
        let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
        let source = TomlSource {
            file,
            text,
            line_ends,
        };
        // The error's `Display` would quote the line, and with it a secret.
        let document = ImDocument::parse(text).map_err(|error| Mistake {
            key: String::new(),
            origin: Some(source.origin(error.span())),
            message: format!("not valid TOML: {}", syntax_cause(text, &error)),
        })?;
        let mut layer = Self::default();
        layer.add_table(&source, "", document.as_table());
        Ok(layer)
    }

    fn add_table(&mut self, source: &TomlSource, path: &str, table: &dyn TableLike) {
        for (part, item) in table.iter() {
            let name = format!("{path}{part}");
            let origin = source.origin(item.span());
            if let Some(table) = item.as_table_like() {
                self.add_table(source, &format!("{name}."), table);
            } else if let Some(tables) = tables(item) {
                for (index, table) in tables.into_iter().enumerate() {
                    if table.is_empty() {
                        self.refuse(&format!("{name}.{index}"), &origin, "is an empty table");
                    }
                    self.add_table(source, &format!("{name}.{index}."), table);
                }
            } else {
                match item
                    .as_value()
                    .and_then(|value| written(value, source.text))
                {
                    Some(Written::Many(none))
                        if none.is_empty() && keys::is_table(&format!("{name}.0")) => {}
                    Some(value) => self.set(&name, value, &origin),
                    None => self.refuse(&name, &origin, "a list may hold only text"),
                }
            }
        }
    }

    fn set(&mut self, name: &str, value: Written, origin: &str) {
        let is_secret = |name: &&str| keys::find(name).is_some_and(|key| key.kind.is_secret());
        let secret_in_file = name.strip_suffix("_file").filter(is_secret);
        let kind = match (secret_in_file, keys::find(name)) {
            (Some(_), _) => Kind::Text,
            (None, Some(key)) => key.kind,
            (None, None) if self.mistakes.len() >= MAX_SUGGESTIONS => {
                return self.refuse(name, origin, "unknown key");
            }
            (None, None) => {
                let nearest = keys::nearest(name);
                let nearest = match origin.starts_with(VARIABLE_PREFIX) {
                    true => keys::variable(&nearest),
                    false => nearest,
                };
                return self.refuse(
                    name,
                    origin,
                    &format!("unknown key; did you mean {nearest}?"),
                );
            }
        };
        let items = match value {
            Written::One(text) if kind == Kind::List => {
                let items = text
                    .split([',', '\n'])
                    .filter(|item| !item.trim().is_empty());
                items.map(str::to_owned).collect()
            }
            Written::One(text) => vec![text],
            Written::Many(items) if kind.takes_list() => items,
            Written::Many(_) => return self.refuse(name, origin, "takes one value, not a list"),
        };
        let setting = Setting {
            items,
            names_file: secret_in_file.is_some(),
            origin: origin.to_owned(),
        };
        let key = secret_in_file.unwrap_or(name);
        if let Some(other) = self.settings.insert(key.to_owned(), setting) {
            self.refuse(
                key,
                origin,
                &format!("is also set by {}; keep one", other.origin),
            );
        }
    }

    fn refuse(&mut self, key: &str, origin: &str, message: &str) {
        self.mistakes.push(Mistake {
            key: key.to_owned(),
            origin: Some(origin.to_owned()),
            message: message.to_owned(),
        });
    }
}

/// The parser's own words, unless it stopped at something that looks right in an editor.
fn syntax_cause(text: &str, error: &TomlError) -> String {
    let rest = error.span().and_then(|span| text.get(span.start..));
    let cause = match rest.and_then(|rest| rest.chars().next()) {
        _ if text.contains('\r') && !text.contains('\n') => {
            "lines end in CR alone; save the file with LF or CRLF"
        }
        Some('`') => "a backtick; remove the Markdown fence, and put text in double quotes",
        Some('“' | '”' | '‘' | '’') => "a curly quote; type a straight one",
        Some(c) if c.is_whitespace() && !c.is_ascii() => {
            "a no-break or other unusual space; type a plain one"
        }
        _ if error.message().is_empty() => "an unexpected character",
        _ => error.message(),
    };
    cause.replace('\n', "; ")
}

struct TomlSource<'a> {
    file: &'a str,
    text: &'a str,
    line_ends: Vec<usize>,
}

impl TomlSource<'_> {
    fn origin(&self, span: Option<std::ops::Range<usize>>) -> String {
        let Some(span) = span else {
            return self.file.to_owned();
        };
        let line = 1 + self.line_ends.partition_point(|&end| end < span.start);
        format!("{}:{line}", self.file)
    }
}

/// The members of `[[a]]`, or of `a = [{…}]`.
fn tables(item: &Item) -> Option<Vec<&dyn TableLike>> {
    if let Some(tables) = item.as_array_of_tables() {
        return Some(tables.iter().map(|table| table as _).collect());
    }
    let array = item.as_array().filter(|array| !array.is_empty())?;
    array
        .iter()
        .map(|value| value.as_inline_table().map(|table| table as _))
        .collect()
}

fn written(value: &Value, source: &str) -> Option<Written> {
    let scalar = |value: &Value| match value {
        Value::String(text) => Some(text.value().clone()),
        Value::Array(_) | Value::InlineTable(_) => None,
        // As it was typed: the password 1.50 is not 1.5.
        _ => source.get(value.span()?).map(str::to_owned),
    };
    match value {
        Value::Array(items) => items
            .iter()
            .map(scalar)
            .collect::<Option<_>>()
            .map(Written::Many),
        value => scalar(value).map(Written::One),
    }
}
