//! Hands a request to the model, within the room that all requests share.

use std::sync::Arc;

use axum::http::StatusCode;
use futures_util::StreamExt;
use futures_util::stream;
use mlxcel::tools::PreparedPrompt;
use mlxcel::{Answer, AnswerStream, Event, GenerateOptions, Message, Model, Prompt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use crate::error::{ApiError, Result};
use crate::models::Lease;
use crate::state::{PROMPT_BYTES, Server};

/// The events of a request's answers, each with its answer's index. Dropping this stops them.
pub(crate) type Events = mpsc::UnboundedReceiver<(usize, mlxcel::Result<Event>)>;

/// Answers under way, and the room that they take.
pub(crate) struct Started {
    pub answers: Vec<Answer>,
    places: OwnedSemaphorePermit,
    prompt_share: OwnedSemaphorePermit,
    lease: Lease,
}

/// `body_share` is given back once the prompts are tokens.
pub(crate) async fn start(
    server: &Server,
    lease: &Lease,
    prompts: Vec<Prompt>,
    samples: usize,
    options: GenerateOptions,
    body_share: OwnedSemaphorePermit,
) -> Result<Started> {
    let places = reserve(server, prompts.len().saturating_mul(samples))?;
    let has_images = prompts.iter().any(has_images);
    let own_lease = lease.clone();
    let max_tokens = options.max_tokens;
    let prepare = move |is_abandoned: &dyn Fn() -> bool| {
        let _body_share = body_share;
        let model = own_lease.model();
        let prepare = |prompt| model.prepare_prompt(&prompt, samples, &options, is_abandoned);
        let prepared: mlxcel::Result<Vec<_>> = prompts.into_iter().map(prepare).collect();
        (prepared, places)
    };
    let ((prepared, places), _turn) = in_turn(server, has_images, prepare).await?;
    let prepared = prepared?;
    let longest = prepared.iter().map(PreparedPrompt::tokens).max().unwrap_or(0);
    lease.make_room(longest, max_tokens).await?;
    let answers: Vec<_> =
        prepared.into_iter().map(PreparedPrompt::submit).collect::<mlxcel::Result<_>>()?;

    // While prompts fill their memory, this keeps its turn, and so no more are prepared.
    let bytes: usize = answers.iter().map(|samples| samples[0].prompt().bytes()).sum();
    let prompt_share = wait_for(&server.prompt_bytes, bytes.min(PROMPT_BYTES)).await;
    let answers = answers.into_iter().flatten().collect();
    Ok(Started { answers, places, prompt_share, lease: lease.clone() })
}

/// Runs `work`, which only tokenizes `prompt`, within the room for preparing prompts.
pub(crate) async fn prepare<T: Send + 'static>(
    server: &Server,
    lease: Lease,
    prompt: Prompt,
    receipt: impl Send + 'static,
    work: impl FnOnce(&Model, &Prompt, &dyn Fn() -> bool) -> mlxcel::Result<T> + Send + 'static,
) -> Result<T> {
    let has_images = has_images(&prompt);
    let work = move |is_abandoned: &dyn Fn() -> bool| {
        let _receipt = receipt;
        work(lease.model(), &prompt.for_adapter(lease.defaults().adapter.as_ref()), is_abandoned)
    };
    Ok(in_turn(server, has_images, work).await?.0?)
}

/// Runs `prepare` when it is its turn, and returns the turn too. Templates, tokenizers and images
/// take too long for an async thread.
async fn in_turn<T: Send + 'static>(
    server: &Server,
    has_images: bool,
    prepare: impl FnOnce(&dyn Fn() -> bool) -> T + Send + 'static,
) -> Result<(T, OwnedSemaphorePermit)> {
    let preparers = if has_images { &server.image_preparers } else { &server.text_preparers };
    let turn = wait_for(preparers, 1).await;
    // A client that hangs up drops this future, but not the thread.
    let hung_up = CancellationToken::new();
    let _on_hang_up = hung_up.clone().drop_guard();
    tokio::task::spawn_blocking(move || (prepare(&|| hung_up.is_cancelled()), turn))
        .await
        .map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))
}

fn has_images(prompt: &Prompt) -> bool {
    matches!(prompt, Prompt::Chat(chat) if chat.messages.iter().any(Message::has_images))
}

async fn wait_for(semaphore: &Arc<Semaphore>, permits: usize) -> OwnedSemaphorePermit {
    semaphore.clone().acquire_many_owned(permits as u32).await.expect("no semaphore is ever closed")
}

fn reserve(server: &Server, sequences: usize) -> Result<OwnedSemaphorePermit> {
    if sequences > server.capacity {
        return Err(ApiError::invalid(
            "n",
            format!(
                "times the number of prompts is {sequences}, but the batch and the queue hold {}",
                server.capacity
            ),
        ));
    }
    let places = server.places.clone().try_acquire_many_owned(sequences as u32);
    places.map_err(|_| ApiError::busy("the queue is full"))
}

impl Started {
    /// Waits for the model to accept or refuse each answer, since the status line depends on that.
    pub async fn into_events(self) -> Result<Events> {
        let Self { answers, mut places, prompt_share, lease } = self;
        let (sender, events) = mpsc::unbounded_channel();
        let mut streams: Vec<AnswerStream> = answers.into_iter().map(Answer::into_stream).collect();
        for (index, stream) in streams.iter_mut().enumerate() {
            if let Some(first) = stream.next().await.transpose()? {
                _ = sender.send((index, Ok(first)));
            }
        }
        let indexed =
            |(index, events): (usize, AnswerStream)| events.map(move |event| (index, event));
        let mut all = stream::select_all(streams.into_iter().enumerate().map(indexed));
        // A place is free when the model is done with it, however slowly the client reads.
        tokio::spawn(async move {
            let _prompt_share = prompt_share;
            let _lease = lease;
            loop {
                let next = tokio::select!(next = all.next() => next, () = sender.closed() => None);
                let Some(event) = next else { break };
                if matches!(event.1, Ok(Event::Done(_)) | Err(_)) {
                    drop(places.split(1));
                }
                _ = sender.send(event);
            }
        });
        Ok(events)
    }
}
