//! Reading the small files that the configuration names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub(super) const CONFIG_LIMIT: u64 = 4 << 20;
pub(super) const SECRET_LIMIT: u64 = 64 << 10;

/// The file's text without a byte order mark.
pub(super) fn read_text(path: &Path, limit: u64) -> Result<String, String> {
    // A relative path is not quoted: it may be a secret that was put under a `_file` key.
    let name = match path.is_absolute() {
        true => path.display().to_string(),
        false => "the file".to_owned(),
    };
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {name}: {error}"))?;
    if bytes.len() as u64 > limit {
        return Err(format!("{name} is larger than {} KiB", limit >> 10));
    }
    match std::str::from_utf8(&bytes) {
        Ok(text) if !text.contains('\0') => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        _ => Err(format!("{name} is not UTF-8 text; save it as UTF-8")),
    }
}

/// The text of a file that must hold a PEM block with this label.
pub(super) fn read_pem(path: &Path, label: &str) -> Result<String, String> {
    match read_text(path, CONFIG_LIMIT)? {
        text if text.contains(&format!("{label}-----")) => Ok(text),
        _ => Err(format!("the file holds no {label} block")),
    }
}
