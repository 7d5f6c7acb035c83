//! `POST /page/markdown`, which renders an answer for the page.

use std::thread;

use axum::Json;
use axum::http::StatusCode;
use tokio::sync::{Semaphore, oneshot};

use super::markdown::{self, Rendered};
use crate::error::{ApiError, Result};
use crate::request::Received;

const MAX_TEXT_BYTES: usize = 1 << 20;

/// Further requests wait, so that rendering leaves the cores to the models.
static TURNS: Semaphore = Semaphore::const_new(4);

pub(super) async fn render(mut request: Received) -> Result<Json<Rendered>> {
    let text: String = request.require("text")?;
    let is_partial = request.flag("partial")?;
    let _receipt = request.finish()?;
    if text.len() > MAX_TEXT_BYTES {
        return Err(ApiError::invalid("text", "is longer than 1 MiB, the limit for Markdown"));
    }
    let failed = || ApiError::fixed(StatusCode::INTERNAL_SERVER_ERROR, "rendering failed");
    let turn = TURNS.acquire().await.map_err(|_| failed())?;
    let render = if is_partial { markdown::render_partial } else { markdown::render_whole };
    let (sender, rendered) = oneshot::channel();
    let work = move || {
        let _turn = turn;
        sender.send(render(&text)).is_ok()
    };
    thread::Builder::new().stack_size(markdown::STACK_BYTES).spawn(work).map_err(|_| failed())?;
    rendered.await.map(Json).map_err(|_| failed())
}
