//! The chat page.

use std::sync::Arc;

use axum::Router;

use crate::state::Server;

pub(crate) fn routes() -> Router<Arc<Server>> {
    Router::new()
}

/// Whether `path` is a file of the page, which is served without the API key.
pub(crate) fn is_asset(path: &str) -> bool {
    path == "/"
}
