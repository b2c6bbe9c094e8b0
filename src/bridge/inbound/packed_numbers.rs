//! Lists of fixed-size records in stored state, as base64 of big-endian 64-bit numbers.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Deserializer, Serializer, de};

pub fn serialize<const N: usize, S: Serializer>(
    records: impl Iterator<Item = [u64; N]>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let bytes: Vec<u8> = records.flatten().flat_map(u64::to_be_bytes).collect();
    serializer.serialize_str(&STANDARD.encode(bytes))
}

pub fn deserialize<'de, const N: usize, T, C: FromIterator<T>, D: Deserializer<'de>>(
    deserializer: D,
    record: impl Fn([u64; N]) -> T,
) -> Result<C, D::Error> {
    let bytes = STANDARD.decode(String::deserialize(deserializer)?);
    let bytes = bytes.map_err(de::Error::custom)?;
    let records = bytes.as_chunks::<8>().0.as_chunks::<N>().0.iter();
    Ok(records.map(|numbers| record(numbers.map(u64::from_be_bytes))).collect())
}
