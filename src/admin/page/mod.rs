//! The status page: one HTML response, whose content security policy lets it fetch only from this server.

use std::sync::LazyLock;

use axum::response::{Html, IntoResponse};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::CONTENT_SECURITY_POLICY;
use ring::digest::{SHA256, digest};

const STYLE: &str = include_str!("style.css");
const SCRIPT: &str = concat!(include_str!("chart.js"), include_str!("status.js"));

static PAGE: LazyLock<String> = LazyLock::new(|| {
    include_str!("index.html").replace("/*style*/", STYLE).replace("/*script*/", SCRIPT)
});

static SECURITY_POLICY: LazyLock<String> = LazyLock::new(|| {
    // Browsers hash the text after parsing, which turns a checkout's CRLF into LF.
    let hash = |text: &str| STANDARD.encode(digest(&SHA256, text.replace("\r\n", "\n").as_bytes()));
    format!(
        "default-src 'none'; script-src 'sha256-{}'; style-src 'sha256-{}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'",
        hash(SCRIPT),
        hash(STYLE),
    )
});

pub(super) fn response() -> impl IntoResponse {
    ([(CONTENT_SECURITY_POLICY, SECURITY_POLICY.as_str())], Html(PAGE.as_str()))
}
