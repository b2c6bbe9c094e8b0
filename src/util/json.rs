//! Reading a few fields out of JSON whose shape may change, and writing the bridge's own.

use std::fmt;

use bytes::Bytes;
use serde::de::value::MapAccessDeserializer;
use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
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
        let raw = self.0?.get();
        let text = match raw.strip_prefix('"')?.strip_suffix('"')? {
            escaped if escaped.contains('\\') => self.read()?,
            plain => plain.to_owned(),
        };
        (!text.is_empty()).then_some(text)
    }

    /// Text, or a whole number written as text.
    pub fn scalar(self) -> Option<String> {
        self.text().or_else(|| self.read().map(|number: u64| number.to_string()))
    }
}

/// An object that is read in the same pass as its parent. Any other value counts as an empty one.
#[derive(Default)]
pub struct Object<T>(pub T);

impl<'de, T: Deserialize<'de> + Default> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Object<T> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Self, A::Error> {
        T::deserialize(MapAccessDeserializer::new(fields)).map(Self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_seq(items).map(|_| self)
    }

    fn visit_str<E>(self, _: &str) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }
}

/// Serialises one of the bridge's own types. None has a map with keys other than text, which is
/// the only way for serde_json to fail in memory.
pub fn to_bytes(value: &impl Serialize) -> Bytes {
    let json = serde_json::to_vec(value).expect("the bridge's own types are valid JSON");
    json.into()
}
