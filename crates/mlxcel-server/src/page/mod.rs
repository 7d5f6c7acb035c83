//! The chat page. Its HTML, styles and scripts are in the crate's `page` folder.

mod assets;
mod markdown;
mod render;

use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post};

use crate::state::Server;
use assets::ASSETS;

pub(crate) fn routes() -> Router<Arc<Server>> {
    let routes = Router::new()
        .route("/page/markdown", post(render::render))
        .route("/page/licences", get(licences));
    ASSETS
        .iter()
        .fold(routes, |routes, asset| routes.route(asset.path, get(async move || asset.response())))
}

/// The terms of the grammars that colour code, which their crate holds only as packed data.
async fn licences() -> String {
    two_face::acknowledgement::listing().to_md()
}

/// Whether `path` is a file of the page, which is served without the API key.
pub(crate) fn is_asset(path: &str) -> bool {
    ASSETS.iter().any(|asset| asset.path == path)
}
