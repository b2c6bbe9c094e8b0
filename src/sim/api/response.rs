//! Builds responses.

use axum::body::Body;
use axum::response::{Html, IntoResponse, Response};
use http::header::{CONTENT_TYPE, DATE, RETRY_AFTER};
use http::{HeaderValue, StatusCode};

use crate::sim::ids::Millis;

fn status_code(status: u16) -> StatusCode {
    StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
}

pub fn reply(status: u16, json: impl Into<Body>) -> Response {
    let content_type = [(CONTENT_TYPE, HeaderValue::from_static("application/json"))];
    (status_code(status), content_type, json.into()).into_response()
}

pub fn no_content() -> Response {
    StatusCode::NO_CONTENT.into_response()
}

pub fn proxy_page(status: u16) -> Response {
    let page = format!(
        "<!DOCTYPE html>\n<html><head><title>{status}</title></head><body><h1>Error {status}</h1></body></html>\n"
    );
    (status_code(status), Html(page)).into_response()
}

pub fn with_retry_after(mut response: Response, seconds: Option<u64>) -> Response {
    let header = seconds.map(|seconds| (RETRY_AFTER, seconds.into()));
    response.headers_mut().extend(header);
    response
}

/// Sets `Date`, unless the response has one.
pub fn with_date(mut response: Response, time: Millis) -> Response {
    if let Ok(time) = time.timestamp().try_into()
        && let Ok(date) = httpdate::fmt_http_date(time).parse()
    {
        response.headers_mut().entry(DATE).or_insert(date);
    }
    response
}
