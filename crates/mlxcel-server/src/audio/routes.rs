//! Reads a request for a transcript, and has a thread work through its recording.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Response, Sse};
use futures_util::stream;
use mlxcel::serving::{ModelKind, start_transcription};
use mlxcel::{Recording, TranscribeOptions, Transcriber, Transcript};
use serde_json::json;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::format::Format;
use crate::error::{ApiError, Result};
use crate::log::LogLine;
use crate::request::{Query, Receipt, Upload};
use crate::state::Server;

const KEEP_ALIVE: Duration = Duration::from_secs(5);

/// What the thread reports. It never waits for the client, so a slow one does not hold the model.
enum Progress {
    /// The recording is decoded, so nothing is wrong with the request.
    Started,
    Text(String),
    Finished(Transcript),
}

pub(crate) async fn transcribe(
    State(server): State<Arc<Server>>,
    upload: Upload,
) -> Result<Response> {
    respond(&server, upload, false).await
}

pub(crate) async fn translate(
    State(server): State<Arc<Server>>,
    upload: Upload,
) -> Result<Response> {
    respond(&server, upload, true).await
}

async fn respond(server: &Server, upload: Upload, translate: bool) -> Result<Response> {
    let Upload { file, name, mut fields, receipt: Receipt { body_share, log_line } } = upload;
    let model = fields.take("model");
    let format = Format::take(&mut fields)?;
    let mut options = take_options(&mut fields)?;
    options.translate = translate;
    options.word_timestamps = format == Format::Verbose { has_words: true };
    fields.finish()?;
    let lease =
        server.models.acquire_of_kind::<Transcriber>(model.as_deref(), ModelKind::Speech).await?;
    let permit = server.sequence_permits.clone().try_acquire_owned();
    let permit = permit.map_err(|_| ApiError::busy("the queue is full"))?;
    let turn = server.transcribers.clone().acquire_owned().await;

    // A client that hangs up drops `progress`, which ends the thread's work.
    let (report, mut progress) = unbounded_channel();
    let (line, generated) = (log_line.clone(), server.metrics.generated_tokens.clone());
    tokio::task::spawn_blocking(move || {
        let _held = (body_share, permit, turn);
        let outcome = Recording::from_file(file, &name)
            .and_then(|recording| work(lease.model(), &recording, &options, &report));
        if let Ok(Transcript { duration, segments, .. }) = &outcome {
            generated.inc_by(segments.iter().map(|segment| segment.tokens.len() as u64).sum());
            line.inspect(|line| line.set_outcome(format!("{duration:.1} seconds of sound")));
        }
        _ = report.send(outcome.map(Progress::Finished));
    });
    loop {
        match next(&mut progress).await? {
            Progress::Started if format == Format::Stream => return Ok(stream(progress, log_line)),
            Progress::Finished(transcript) => return Ok(format.reply(transcript, translate)),
            Progress::Started | Progress::Text(_) => {}
        }
    }
}

fn take_options(fields: &mut Query) -> Result<TranscribeOptions> {
    let mut options = TranscribeOptions::default();
    let mut languages = [fields.take_all("language"), fields.take_all("languages")].concat();
    // Some clients send an empty field, or `auto`, for a language that is to be detected.
    languages.retain(|language| !language.is_empty() && language != "auto");
    options.language = languages.pop();
    if !languages.is_empty() {
        return Err(ApiError::invalid(
            "languages",
            "names several; name one, or none to have it detected",
        ));
    }
    let (keywords, prompt) = (fields.take_all("keywords").join(", "), fields.take("prompt"));
    options.prompt = Some(format!("{keywords} {}", prompt.unwrap_or_default()));
    if let Some(temperature) = fields.take("temperature").filter(|text| !text.is_empty()) {
        let invalid = |_| ApiError::invalid("temperature", "must be a number from 0 to 1");
        options.temperature = temperature.trim().parse().map_err(invalid)?;
    }
    if fields.take("chunking_strategy").is_some_and(|strategy| strategy != "auto") {
        return Err(ApiError::invalid("chunking_strategy", "can only be `auto`"));
    }
    Ok(options)
}

fn work(
    transcriber: &Transcriber,
    recording: &Recording,
    options: &TranscribeOptions,
    report: &UnboundedSender<mlxcel::Result<Progress>>,
) -> mlxcel::Result<Transcript> {
    let client = report.clone();
    let mut transcription =
        start_transcription(transcriber, recording, options, move || client.is_closed())?;
    _ = report.send(Ok(Progress::Started));
    let mut reported = 0;
    while transcription.advance()?.is_some() {
        let text = &transcription.transcript().text;
        if text.len() > reported {
            _ = report.send(Ok(Progress::Text(text[reported..].into())));
            reported = text.len();
        }
    }
    transcription.finish()
}

async fn next(progress: &mut UnboundedReceiver<mlxcel::Result<Progress>>) -> Result<Progress> {
    let lost = || ApiError::fixed(StatusCode::INTERNAL_SERVER_ERROR, "the transcription broke off");
    Ok(progress.recv().await.ok_or_else(lost)??)
}

fn stream(
    progress: UnboundedReceiver<mlxcel::Result<Progress>>,
    line: Option<Arc<LogLine>>,
) -> Response {
    let events = stream::unfold(Some((progress, line)), |state| async move {
        let (mut progress, line) = state?;
        let (data, rest) = match next(&mut progress).await {
            Ok(Progress::Started) => unreachable!("a transcription starts once"),
            Ok(Progress::Text(delta)) => {
                (json!({"type": "transcript.text.delta", "delta": delta}), Some((progress, line)))
            }
            Ok(Progress::Finished(Transcript { text, .. })) => {
                (json!({"type": "transcript.text.done", "text": text}), None)
            }
            Err(error) => {
                line.inspect(|line| line.set_cause(&error));
                (error.body(), None)
            }
        };
        Some((Ok::<_, Infallible>(Event::default().data(data.to_string())), rest))
    });
    Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE)).into_response()
}
