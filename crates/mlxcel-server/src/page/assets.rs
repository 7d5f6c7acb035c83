//! The page's files, which are part of the binary.

use axum::http::header;
use axum::response::{IntoResponse, Response};

/// Lets the page load only its own files and what the user attached. Formulas and table cells need
/// `style` attributes, whose properties the sanitizer limits.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    style-src-attr 'unsafe-inline'; img-src 'self' data:; media-src data:; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub(super) struct Asset {
    pub path: &'static str,
    text: &'static str,
}

macro_rules! assets {
    ($($name:literal),* $(,)?) => {
        &[
            Asset { path: "/", text: include_str!("../../page/index.html") },
            $(Asset {
                path: concat!("/page/", $name),
                text: include_str!(concat!("../../page/", $name)),
            }),*
        ]
    };
}

pub(super) static ASSETS: &[Asset] = assets![
    "answer.js",
    "api.js",
    "app.js",
    "archive.js",
    "attachment-view.js",
    "attachments.js",
    "base.css",
    "chat.css",
    "chat.js",
    "chats.js",
    "clipboard.js",
    "composer.js",
    "dom.js",
    "figures.js",
    "frame.js",
    "icon.svg",
    "layout.css",
    "manage.js",
    "markdown.css",
    "markdown.js",
    "message-view.js",
    "models.js",
    "notices.js",
    "preferences.js",
    "records.js",
    "request.js",
    "rescue.js",
    "search.js",
    "settings.js",
    "sidebar.js",
    "status.css",
    "status.js",
    "store.js",
    "text-file.js",
    "transcript.js",
    "tree.js",
];

impl Asset {
    pub fn response(&self) -> Response {
        let media_type = match self.path.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/html; charset=utf-8",
        };
        let headers = [
            (header::CONTENT_TYPE, media_type),
            // A kept file could meet the other files of a newer mlxcel.
            (header::CACHE_CONTROL, "no-cache"),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::REFERRER_POLICY, "same-origin"),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::X_DNS_PREFETCH_CONTROL, "off"),
            (header::X_FRAME_OPTIONS, "DENY"),
        ];
        (headers, self.text).into_response()
    }
}
