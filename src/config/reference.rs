//! The JSON Schema and the manual's table, both made from the table of keys.

use serde_json::{Value, json};

use super::keys::{KEYS, Key, Kind};

/// A JSON Schema for the TOML file, for editors.
pub fn json_schema() -> Value {
    let mut root = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "relay-bridge configuration",
    });
    for key in KEYS {
        *place(&mut root, key.name) = key_schema(key);
        if key.kind.is_secret() && !key.name.ends_with('*') {
            let description = format!(
                "A file that holds this, read again when it changes. {}",
                key.help
            );
            *place(&mut root, &format!("{}_file", key.name)) =
                json!({"type": "string", "description": description});
        }
    }
    root
}

/// Where a key's schema goes, with the tables and lists above it made on the way.
fn place<'a>(root: &'a mut Value, name: &str) -> &'a mut Value {
    name.split('.').fold(root, |node, part| {
        node["type"] = if part == "#" { "array" } else { "object" }.into();
        match part {
            "#" => &mut node["items"],
            "*" => &mut node["additionalProperties"],
            part => {
                node["additionalProperties"] = false.into();
                &mut node["properties"][part]
            }
        }
    })
}

fn key_schema(key: &Key) -> Value {
    let mut schema = match key.kind {
        _ if key.name.ends_with('*') => json!({"type": ["string", "number", "boolean", "object"]}),
        Kind::Text | Kind::Secret => json!({"type": "string"}),
        Kind::Integer { min, max } => json!({"type": "integer", "minimum": min, "maximum": max}),
        Kind::Boolean => json!({"type": "boolean"}),
        Kind::Choice(choices) => json!({"enum": choices}),
        Kind::List => json!({"type": "array", "items": {"type": "string"}}),
        Kind::Secrets => json!({"type": ["string", "array"], "items": {"type": "string"}}),
    };
    schema["description"] = key.help.into();
    if !key.default.is_empty() {
        schema["default"] = key.kind.to_json(key.default);
    }
    schema
}

/// The Markdown table in `docs/configuration.md`.
pub fn reference_table() -> String {
    let code = |items: &[&str]| {
        let items: Vec<_> = items.iter().map(|item| format!("`{item}`")).collect();
        items.join(", ")
    };
    let rows = KEYS.iter().map(|key| {
        let name = key.name.replace('#', "N").replace('*', "NAME");
        let kind = match key.kind {
            Kind::Text => "text".to_owned(),
            Kind::Integer { min, max } => format!("{min} to {max}"),
            Kind::Boolean => "boolean".to_owned(),
            Kind::Choice(choices) => code(choices),
            Kind::List => "list".to_owned(),
            Kind::Secret | Kind::Secrets => "secret".to_owned(),
        };
        let short = key
            .short_variable
            .map(|variable| format!(" Also `{variable}`."));
        let (default, help, short) = (code(key.default), key.help, short.unwrap_or_default());
        format!("| `{name}` | {kind} | {default} | {help}{short} |\n")
    });
    "| Key | Takes | Default | Meaning |\n| --- | --- | --- | --- |\n".to_owned()
        + &rows.collect::<String>()
}
