//! Reading a few fields out of JSON whose shape may change, and writing the bridge's own.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// A field that is looked at only on demand, so that an unexpected shape counts as absent.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(transparent)]
pub struct Loose<'a>(#[serde(borrow)] Option<&'a RawValue>);

impl<'a> Loose<'a> {
    pub fn read<T: Deserialize<'a>>(self) -> Option<T> {
        serde_json::from_str(self.0?.get()).ok()
    }

    /// The field as an object, or one with nothing in it.
    pub fn object<T: Deserialize<'a> + Default>(self) -> T {
        // serde would also fill a struct from an array, by position.
        let object = self.0.filter(|raw| raw.get().starts_with('{'));
        Self(object).read().unwrap_or_default()
    }

    pub fn text(self) -> Option<String> {
        self.read().filter(|text: &String| !text.is_empty())
    }

    /// Text, or a whole number written as text.
    pub fn scalar(self) -> Option<String> {
        (self.text()).or_else(|| self.read().map(|number: u64| number.to_string()))
    }
}

/// Serialises one of the bridge's own types. None has a map with keys other than text, which is
/// the only way for serde_json to fail in memory.
pub fn to_bytes(value: &impl Serialize) -> Bytes {
    let json = serde_json::to_vec(value).expect("the bridge's own types are valid JSON");
    json.into()
}
