//! The JSON Schema of the configuration file, derived from the structs in `key_definitions`.

use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, Transform};
use serde_json::{Value, json};

use super::key_definitions::ConfigFile;

/// The schema for editors.
pub fn json_schema() -> Value {
    let mut schema = without_file_forms();
    RecursiveTransform(add_file_forms).transform(&mut schema);
    json!(schema)
}

pub(super) fn without_file_forms() -> Schema {
    SchemaSettings::draft07()
        .with(|settings| settings.inline_subschemas = true)
        .with_transform(RecursiveTransform(adapt_to_toml))
        .into_generator()
        .into_root_schema_for::<ConfigFile>()
}

/// TOML has no null, and a file requires no key, since a variable may set it.
fn adapt_to_toml(schema: &mut Schema) {
    let Some(schema) = schema.as_object_mut() else {
        return;
    };
    schema.retain(|keyword, value| {
        match (keyword.as_str(), &mut *value) {
            ("required" | "format", _) => return false,
            ("default", _) => return ![json!(null), json!(""), json!([])].contains(value),
            ("description", Value::String(text)) => *text = text.replace('\n', " "),
            ("enum", Value::Array(choices)) => choices.retain(|choice| !choice.is_null()),
            ("type", Value::Array(types)) if types.contains(&json!("null")) => {
                *value = types.remove(0);
            }
            _ => {}
        }
        true
    });
    if schema.contains_key("properties") {
        schema.insert("additionalProperties".to_owned(), false.into());
    }
}

fn add_file_forms(schema: &mut Schema) {
    let Some(Value::Object(keys)) = schema.get_mut("properties") else {
        return;
    };
    for (name, key) in std::mem::take(keys) {
        keys.insert(name.clone(), key.clone());
        if key["writeOnly"] == true {
            let help = key["description"].as_str().unwrap_or_default();
            let help = format!("A file that holds this, read again when it changes. {help}");
            let file_form = json!({"type": "string", "description": help});
            keys.insert(format!("{name}_file"), file_form);
        }
    }
}
