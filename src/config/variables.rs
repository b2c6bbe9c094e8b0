//! Settings from environment variables.

use std::ffi::OsString;

use super::keys::{self, KEYS, Key};
use super::layer::{Layer, TextValue, VARIABLE_PREFIX};
use super::toml;

/// A long name wins over a short one.
pub(super) fn read(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Layer {
    let (mut short, mut long) = (Layer::default(), Layer::default());
    for (variable, value) in variables {
        let variable = variable.to_string_lossy();
        if let Some(name) = key_of_short_name(&variable) {
            set(&mut short, &name, value.to_str(), &variable);
        } else if let Some(name) = key_of_long_name(&variable) {
            set(&mut long, &name, value.to_str(), &variable);
        }
    }
    short.override_with(long);
    short
}

/// For a variable such as `RELAY_AGENT_TOKEN`.
fn key_of_short_name(variable: &str) -> Option<String> {
    let key_name = |key: &Key| match variable.strip_prefix(key.short_variable.as_ref()?)? {
        "" => Some(key.pattern.clone()),
        "_FILE" if key.is_secret() => Some(format!("{}_file", key.pattern)),
        _ => None,
    };
    KEYS.iter().find_map(key_name)
}

/// For a variable such as `RELAY_BRIDGE_A__B`. One without `__` is not a setting.
fn key_of_long_name(variable: &str) -> Option<String> {
    let path = variable.strip_prefix(VARIABLE_PREFIX)?;
    let name = path.to_lowercase().replace("__", ".");
    if !name.starts_with("kafka.properties.") {
        return path.contains("__").then_some(name);
    }
    // A shell cannot set a name with dots, which librdkafka's properties have.
    Some(match name.strip_suffix("_file") {
        Some(property) => format!("{}_file", property.replace('_', ".")),
        None => name.replace('_', "."),
    })
}

fn set(layer: &mut Layer, name: &str, text: Option<&str>, variable: &str) {
    let takes_list = keys::find(name).is_some_and(Key::takes_list);
    match text {
        None => layer.refuse(name, variable, "is not UTF-8 text"),
        // Templates leave unused variables empty. An empty list means something, though.
        Some(text) if text.trim().is_empty() && !takes_list => {}
        Some(text) if takes_list && text.trim().starts_with('[') => match toml::list(text.trim()) {
            Some(list) => layer.set(name, list, variable),
            None => layer.refuse(name, variable, r#"write a list as a,b or ["a", "b"]"#),
        },
        Some(text) => layer.set(name, TextValue::One(text.to_owned()), variable),
    }
}
