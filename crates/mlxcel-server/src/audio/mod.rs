//! OpenAI's `POST /v1/audio/transcriptions` and `POST /v1/audio/translations`.

mod format;
mod routes;

pub(crate) use routes::{transcribe, translate};
