//! What makes a token, a password or a webhook secret well formed. Errors never quote them.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};

/// Only line ends are dropped: a space may be part of a password.
pub(super) fn password(text: &str) -> Result<String, String> {
    match text.trim_end_matches(['\r', '\n']) {
        "" => Err("is empty".to_owned()),
        text if text.contains('\0') => Err("holds a NUL character".to_owned()),
        text => Ok(text.to_owned()),
    }
}

pub(super) fn token(text: &str) -> Result<String, String> {
    let token = text.trim();
    let why = if token.is_empty() {
        "is empty"
    } else if token.contains(char::is_whitespace) {
        "holds white space; give the token alone, without \"Bearer\""
    } else if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        "holds a character that an HTTP header cannot carry; copy the token again"
    } else if ['"', '\'']
        .iter()
        .any(|&quote| token.starts_with(quote) && token.ends_with(quote))
    {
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

pub(super) fn webhook_secrets(text: &str) -> Result<String, String> {
    signing_keys(text)?;
    Ok(each_secret(text).collect::<Vec<_>>().join(" "))
}

/// The HMAC keys in one or more `whsec_` secrets, which are apart by white space or commas.
pub fn signing_keys(text: &str) -> Result<Vec<Vec<u8>>, String> {
    let keys = each_secret(text).zip(1..).map(|(secret, number)| {
        let encoded = secret.strip_prefix("whsec_").unwrap_or(secret);
        match STANDARD
            .decode(encoded)
            .or_else(|_| STANDARD_NO_PAD.decode(encoded))
        {
            Ok(key) if key.is_empty() => Err(format!("secret {number} has nothing after whsec_")),
            Ok(key) => Ok(key),
            Err(_) => Err(format!(
                "secret {number} is not whsec_ followed by base64; copy it again"
            )),
        }
    });
    match keys.collect::<Result<Vec<_>, _>>()? {
        keys if keys.is_empty() => {
            Err("is empty; give a whsec_ secret, or leave it unset".to_owned())
        }
        keys => Ok(keys),
    }
}
