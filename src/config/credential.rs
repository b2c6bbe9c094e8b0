//! What makes a token, a password or a webhook secret well formed. Errors never quote them.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::rotation::RawSecret;
use super::secret::Secret;

/// A secret is a password, unless its field names one of the functions below.
impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        secret(input, parse_password)
    }
}

pub(super) fn token<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Secret>, D::Error> {
    secret(input, parse_token).map(Some)
}

pub(super) fn nkey_seed<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Secret>, D::Error> {
    let parse = |text: &str| match parse_token(text)? {
        seed if seed.starts_with("SU") => Ok(seed),
        _ => Err("must be a user's seed, which starts with SU".to_owned()),
    };
    secret(input, parse).map(Some)
}

pub(super) fn webhook_secrets<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Secret>, D::Error> {
    let parse = |text: &str| {
        signing_keys(text)?;
        Ok(each_secret(text).collect::<Vec<_>>().join(" "))
    };
    secret(input, parse).map(Some)
}

fn secret<'de, D: Deserializer<'de>>(
    input: D,
    parse: fn(&str) -> Result<String, String>,
) -> Result<Secret, D::Error> {
    let raw = RawSecret::deserialize(input)?;
    raw.into_secret(parse).map_err(Error::custom)
}

/// Only line ends are dropped: a space may be part of a password.
fn parse_password(text: &str) -> Result<String, String> {
    match text.trim_end_matches(['\r', '\n']) {
        "" => Err("is empty".to_owned()),
        text if text.contains('\0') => Err("holds a NUL character".to_owned()),
        text => Ok(text.to_owned()),
    }
}

fn parse_token(text: &str) -> Result<String, String> {
    let token = text.trim();
    let why = if token.is_empty() {
        "is empty"
    } else if token.contains(char::is_whitespace) {
        "holds white space; give the token alone, without \"Bearer\""
    } else if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        "holds a character that an HTTP header cannot carry; copy the token again"
    } else if ['"', '\''].iter().any(|&quote| token.starts_with(quote) && token.ends_with(quote)) {
        "is wrapped in quotes, which became part of the value; remove them"
    } else {
        return Ok(token.to_owned());
    };
    Err(why.to_owned())
}

/// `v1,` is the start of a signature, and is often pasted along with the secret.
fn each_secret(text: &str) -> impl Iterator<Item = &str> {
    let parts = text.split(|c: char| c == ',' || c.is_whitespace());
    parts.filter(|part| !matches!(*part, "" | "v1"))
}

/// The HMAC keys in one or more `whsec_` secrets, separated by white space or commas.
pub fn signing_keys(text: &str) -> Result<Vec<Vec<u8>>, String> {
    let keys = each_secret(text).zip(1..).map(|(secret, number)| {
        let encoded = secret.strip_prefix("whsec_").unwrap_or(secret);
        match STANDARD.decode(encoded).or_else(|_| STANDARD_NO_PAD.decode(encoded)) {
            Ok(key) if key.is_empty() => Err(format!("secret {number} has nothing after whsec_")),
            Ok(key) => Ok(key),
            Err(_) => {
                Err(format!("secret {number} is not whsec_ followed by base64; copy it again"))
            }
        }
    });
    match keys.collect::<Result<Vec<_>, _>>()? {
        keys if keys.is_empty() => {
            Err("is empty; give a whsec_ secret, or leave it unset".to_owned())
        }
        keys => Ok(keys),
    }
}
