//! Settings from a TOML file, each with its line.

use std::ops::Range;

use toml_edit::{ImDocument, Item, TableLike, TomlError, Value};

use super::error::{ConfigError, Mistake};
use super::keys;
use super::layer::{Layer, TextValue};

/// Fails on a syntax error, after which nothing can be said about the keys.
pub(super) fn read(name: &str, text: &str) -> Result<Layer, ConfigError> {
    let line_ends = text.match_indices('\n').map(|(at, _)| at).collect();
    let file = TomlFile { name, text, line_ends };
    // The error's `Display` would quote the line, and with it a secret.
    let document = ImDocument::parse(text).map_err(|error| {
        let message = format!("not valid TOML: {}", syntax_cause(text, &error));
        Mistake::new("", Some(&file.origin(error.span())), &message)
    })?;
    let mut layer = Layer::default();
    file.add_table(&mut layer, "", document.as_table());
    Ok(layer)
}

/// A TOML array on its own, as a variable may hold.
pub(super) fn list(text: &str) -> Option<TextValue> {
    text_value(&text.parse().ok()?, text)
}

struct TomlFile<'a> {
    name: &'a str,
    text: &'a str,
    line_ends: Vec<usize>,
}

impl TomlFile<'_> {
    fn origin(&self, span: Option<Range<usize>>) -> String {
        let line = span.map(|span| 1 + self.line_ends.partition_point(|&end| end < span.start));
        line.map_or(self.name.to_owned(), |line| format!("{}:{line}", self.name))
    }

    fn add_table(&self, layer: &mut Layer, path: &str, table: &dyn TableLike) {
        for (part, item) in table.iter() {
            let (name, origin) = (format!("{path}{part}"), self.origin(item.span()));
            if let Some(table) = item.as_table_like() {
                self.add_table(layer, &format!("{name}."), table);
            } else if let Some(tables) = list_of_tables(&name, item) {
                for (index, table) in tables.into_iter().enumerate() {
                    if table.is_empty() {
                        layer.refuse(&format!("{name}.{index}"), &origin, "is an empty table");
                    }
                    self.add_table(layer, &format!("{name}.{index}."), table);
                }
            } else if let Some(value) = item.as_value().and_then(|v| text_value(v, self.text)) {
                layer.set(&name, value, &origin);
            } else {
                layer.refuse(&name, &origin, "a list may hold only text");
            }
        }
    }
}

/// The entries of `[[a]]`, or of `a = [{…}]`. `a = []` counts only where a list of tables belongs.
fn list_of_tables<'a>(name: &str, item: &'a Item) -> Option<Vec<&'a dyn TableLike>> {
    if let Some(tables) = item.as_array_of_tables() {
        return Some(tables.iter().map(|table| table as _).collect());
    }
    let takes_tables = || keys::below(&format!("{name}.0")).next().is_some();
    let array = item.as_array().filter(|array| !array.is_empty() || takes_tables())?;
    let table = |value: &'a Value| Some(value.as_inline_table()? as _);
    array.iter().map(table).collect()
}

fn text_value(value: &Value, source: &str) -> Option<TextValue> {
    let scalar = |value: &Value| match value {
        Value::String(text) => Some(text.value().clone()),
        Value::Array(_) | Value::InlineTable(_) => None,
        // As it was typed: the password 1.50 is not 1.5.
        _ => source.get(value.span()?).map(str::to_owned),
    };
    Some(match value {
        Value::Array(items) => TextValue::List(items.iter().map(scalar).collect::<Option<_>>()?),
        value => TextValue::One(scalar(value)?),
    })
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
