//! The flat list of keys, taken from the JSON Schema, and the manual's table of them.

use std::sync::LazyLock;

use serde_json::Value;

use super::schema;

pub(super) static KEYS: LazyLock<Vec<Key>> =
    LazyLock::new(|| flatten("", schema::without_file_forms().as_value()));

pub(super) struct Key {
    /// The dotted name, where `#` stands for an index, and a final `*` for any name.
    pub pattern: String,
    pub value_type: ValueType,
    pub default: Option<Value>,
    pub short_variable: Option<String>,
    help: String,
}

#[derive(PartialEq)]
pub(super) enum ValueType {
    Text,
    Integer { min: u64, max: u64 },
    Boolean,
    Choice(Vec<String>),
    List,
    Secret { takes_list: bool },
}

/// The keys at or below `path`, which is empty or ends with a dot.
fn flatten(path: &str, schema: &Value) -> Vec<Key> {
    if let Some(table) = schema["properties"].as_object() {
        let below = |(name, key)| flatten(&format!("{path}{name}."), key);
        return table.iter().flat_map(below).collect();
    }
    if schema["items"]["type"] == "object" {
        return flatten(&format!("{path}#."), &schema["items"]);
    }
    let (pattern, value) = match schema.get("additionalProperties") {
        Some(value) => (format!("{path}*"), value),
        None => (path.trim_end_matches('.').to_owned(), schema),
    };
    let text = |keyword| schema[keyword].as_str().map(str::to_owned);
    vec![Key {
        pattern,
        value_type: ValueType::of(value),
        default: schema.get("default").cloned(),
        short_variable: text("x-variable"),
        help: text("description").unwrap_or_default(),
    }]
}

impl ValueType {
    fn of(schema: &Value) -> Self {
        let takes_list = schema.get("items").is_some();
        match (schema["type"].as_str(), schema["enum"].as_array()) {
            _ if schema["writeOnly"] == true => Self::Secret { takes_list },
            (_, Some(choices)) => Self::Choice(choices.iter().map(unquoted).collect()),
            (Some("array"), _) => Self::List,
            (Some("boolean"), _) => Self::Boolean,
            (Some("integer"), _) => Self::Integer {
                min: schema["minimum"].as_u64().unwrap_or(0),
                max: schema["maximum"].as_u64().unwrap_or(u64::MAX),
            },
            _ => Self::Text,
        }
    }

    /// Text as JSON of this type. It forgives letter case and the usual other spellings.
    pub fn parse(&self, items: &[String]) -> Result<Value, String> {
        let normalized = |text: &str| text.trim().to_lowercase().replace('-', "_");
        match (self, items.concat().trim()) {
            (Self::List, _) => Ok(items.iter().map(|item| item.trim()).collect()),
            (_, "") => Err("is empty".to_owned()),
            (Self::Text | Self::Secret { .. }, text) => Ok(text.into()),
            (Self::Boolean, text) => match normalized(text).as_str() {
                "true" | "yes" | "on" | "1" => Ok(true.into()),
                "false" | "no" | "off" | "0" => Ok(false.into()),
                _ => Err("must be true or false".to_owned()),
            },
            (&Self::Integer { min, max }, text) => match text.replace('_', "").parse::<u64>() {
                Ok(number) if (min..=max).contains(&number) => Ok(number.into()),
                _ => Err(format!("must be a whole number from {min} to {max}")),
            },
            (Self::Choice(all), text) => {
                match all.iter().find(|c| normalized(c) == normalized(text)) {
                    Some(choice) => Ok(choice.as_str().into()),
                    None => Err(format!("must be one of {}", all.join(", "))),
                }
            }
        }
    }
}

impl Key {
    pub fn is_secret(&self) -> bool {
        matches!(self.value_type, ValueType::Secret { .. })
    }

    pub fn takes_list(&self) -> bool {
        [ValueType::List, ValueType::Secret { takes_list: true }].contains(&self.value_type)
    }
}

/// The name with each index as `#`.
pub(super) fn pattern(name: &str) -> String {
    let is_index = |part: &str| part.parse::<usize>().is_ok_and(|n| n.to_string() == part);
    let parts = name.split('.').map(|part| match part {
        "#" => "?",
        index if is_index(index) => "#",
        other => other,
    });
    parts.collect::<Vec<_>>().join(".")
}

pub(super) fn find(name: &str) -> Option<&'static Key> {
    let pattern = pattern(name);
    KEYS.iter().find(|key| match key.pattern.strip_suffix('*') {
        Some(table) => pattern.starts_with(table),
        None => key.pattern == pattern,
    })
}

/// The keys below the table `name`, at any depth.
pub(super) fn below(name: &str) -> impl Iterator<Item = &'static Key> + use<> {
    let start = format!("{}.", pattern(name));
    (KEYS.iter()).filter(move |key| key.pattern.starts_with(&start))
}

/// The index in a name such as `agents.3.token`.
pub(super) fn index(name: &str) -> Option<usize> {
    name.split('.').find_map(|part| part.parse().ok())
}

fn unquoted(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// The Markdown table in `docs/configuration.md`.
pub fn reference_table() -> String {
    let code = |items: &[String]| format!("`{}`", items.join("`, `"));
    let mut table = "| Key | Takes | Default | Meaning |\n| --- | --- | --- | --- |\n".to_owned();
    for key in KEYS.iter() {
        let name = key.pattern.replace('#', "N").replace('*', "NAME");
        let takes = match &key.value_type {
            ValueType::Text => "text",
            ValueType::Integer { min, max } => &format!("{min} to {max}"),
            ValueType::Boolean => "boolean",
            ValueType::Choice(choices) => &code(choices),
            ValueType::List => "list",
            ValueType::Secret { .. } => "secret",
        };
        let default = match &key.default {
            Some(Value::Array(items)) => code(&Vec::from_iter(items.iter().map(unquoted))),
            Some(value) => code(&[unquoted(value)]),
            None => String::new(),
        };
        let also = key.short_variable.as_ref().map(|name| format!(" Also `{name}`."));
        let (help, also) = (&key.help, also.unwrap_or_default());
        table += &format!("| `{name}` | {takes} | {default} | {help}{also} |\n");
    }
    table
}
