//! Hands a request to the model, within the limits that all requests share.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream;
use mlxcel::serving::{self, PreparedRequest};
use mlxcel::{Answer, AnswerStream, Event, GenerateOptions, Model, Prompt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use super::queued::{QueuedPrompts, share_of};
use crate::error::{ApiError, Result};
use crate::models::Lease;
use crate::request::Receipt;
use crate::state::{PREPARED_BYTES, Server, TILE_BYTES};

/// The memory that the prepared prompts of one request may hold, if it has several.
const MAX_BYTES_OF_PROMPTS: usize = 512 << 20;

/// The events of a request's answers, each with its answer's index. Dropping this stops them.
pub(crate) type Events = mpsc::UnboundedReceiver<(usize, mlxcel::Result<Event>)>;

/// Answers under way, and the permits that they hold.
pub(crate) struct Started {
    pub answers: Vec<Answer>,
    sequence_permits: OwnedSemaphorePermit,
    shares: [OwnedSemaphorePermit; 2],
    lease: Lease,
}

/// Prepares and submits `prompts`. `body_share` is released once they are tokenized.
pub(crate) async fn start(
    server: &Server,
    lease: &Lease,
    prompts: Vec<Prompt>,
    samples: usize,
    options: GenerateOptions,
    body_share: OwnedSemaphorePermit,
) -> Result<Started> {
    let sequence_permits = reserve(server, prompts.len().saturating_mul(samples))?;
    let (queued, preparers) =
        QueuedPrompts::admit(server, prompts, options.bytes(), body_share.num_permits())?;
    let thread_lease = lease.clone();
    let max_tokens = options.max_tokens;
    let prepare = move |is_abandoned: &dyn Fn() -> bool| {
        let _body_share = body_share;
        (
            prepare_all(thread_lease.model(), queued, samples, &options, is_abandoned),
            sequence_permits,
        )
    };
    let ((prepared, sequence_permits), _turn) = in_turn(preparers, prepare).await?;
    let prepared = prepared?;
    let longest = prepared.iter().map(PreparedRequest::prompt_tokens).max().unwrap_or(0);
    lease.make_room(longest, max_tokens).await?;
    let bytes: usize = prepared.iter().map(PreparedRequest::bytes).sum();
    let tiles: usize = prepared.iter().map(PreparedRequest::tile_bytes).sum();
    let answers: Vec<_> =
        prepared.into_iter().map(PreparedRequest::submit).collect::<mlxcel::Result<_>>()?;

    // Backpressure: while this request waits for memory it keeps its turn, which holds back the
    // preparing of others in its class.
    let shares = [
        wait_for(&server.tile_bytes, tiles.min(TILE_BYTES)).await,
        wait_for(&server.prepared_bytes, share_of(bytes - tiles, PREPARED_BYTES)).await,
    ];
    let answers = answers.into_iter().flatten().collect();
    Ok(Started { answers, sequence_permits, shares, lease: lease.clone() })
}

fn prepare_all(
    model: &Model,
    queued: QueuedPrompts,
    samples: usize,
    options: &GenerateOptions,
    is_abandoned: &dyn Fn() -> bool,
) -> Result<Vec<PreparedRequest>> {
    let mut prepared = Vec::new();
    let mut bytes = 0;
    for prompt in queued.into_prompts() {
        if bytes > MAX_BYTES_OF_PROMPTS {
            let complaint =
                "has so many that they take over 512 MiB with their grammars and options";
            return Err(ApiError::invalid("prompt", complaint));
        }
        let next = serving::prepare(model, &prompt?, samples, options, is_abandoned)?;
        bytes += next.bytes();
        prepared.push(next);
    }
    Ok(prepared)
}

/// Runs `work`, which only tokenizes `prompt`, within the limits for preparing prompts.
pub(crate) async fn prepare<T: Send + 'static>(
    server: &Server,
    lease: Lease,
    prompt: Prompt,
    receipt: impl Send + 'static,
    work: impl FnOnce(&Model, &Prompt, &dyn Fn() -> bool) -> mlxcel::Result<T> + Send + 'static,
) -> Result<T> {
    let (queued, preparers) = QueuedPrompts::admit(server, vec![prompt], 0, 0)?;
    let work = move |is_abandoned: &dyn Fn() -> bool| {
        let _receipt = receipt;
        let prompt = queued.into_prompts().next().expect("one prompt was admitted")?;
        work(lease.model(), &prompt.for_adapter(lease.defaults().adapter.as_ref()), is_abandoned)
    };
    Ok(in_turn(preparers, work).await?.0?)
}

pub(crate) async fn count_tokens(
    server: &Server,
    lease: Lease,
    prompt: Prompt,
    receipt: Receipt,
) -> Result<usize> {
    let count = |model: &Model, prompt: &Prompt, is_abandoned: &dyn Fn() -> bool| {
        Ok(serving::tokenize(model, prompt, true, is_abandoned)?.len())
    };
    prepare(server, lease, prompt, receipt, count).await
}

/// `prompt`, without its oldest turns if it is a chat that leaves an answer too little room.
pub(crate) async fn fit(
    server: &Server,
    lease: &Lease,
    prompt: Prompt,
    max_tokens: Option<usize>,
) -> Result<Prompt> {
    let shorten = move |model: &Model, prompt: &Prompt, is_abandoned: &dyn Fn() -> bool| {
        let mut prompt = prompt.clone();
        if let Prompt::Chat(chat) = &mut prompt {
            let (tokenizer, context) = (model.tokenizer(), model.context_length());
            serving::drop_oldest_turns(tokenizer, context, chat, max_tokens, is_abandoned)?;
        }
        Ok(prompt)
    };
    prepare(server, lease.clone(), prompt, (), shorten).await
}

/// Runs `prepare` when it is its turn, and returns the turn too. Templates, tokenizers and images
/// take too long for an async thread.
async fn in_turn<T: Send + 'static>(
    preparers: &Arc<Semaphore>,
    prepare: impl FnOnce(&dyn Fn() -> bool) -> T + Send + 'static,
) -> Result<(T, OwnedSemaphorePermit)> {
    let turn = wait_for(preparers, 1).await;
    // A client that hangs up drops this future, but not the thread.
    let hung_up = CancellationToken::new();
    let _on_hang_up = hung_up.clone().drop_guard();
    Ok(tokio::task::spawn_blocking(move || (prepare(&|| hung_up.is_cancelled()), turn)).await?)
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
    let sequence_permits = server.sequence_permits.clone().try_acquire_many_owned(sequences as u32);
    sequence_permits.map_err(|_| ApiError::busy("the queue is full"))
}

impl Started {
    /// Waits for the model to accept or refuse each answer, since the status line depends on that.
    pub async fn into_events(self) -> Result<Events> {
        let Self { answers, mut sequence_permits, shares, lease } = self;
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
        // A sequence's permit is released when the model has finished it, however slowly the client reads.
        tokio::spawn(async move {
            let _shares = shares;
            let _lease = lease;
            loop {
                let next = tokio::select!(next = all.next() => next, () = sender.closed() => None);
                let Some(event) = next else { break };
                if matches!(event.1, Ok(Event::Done(_)) | Err(_)) {
                    drop(sequence_permits.split(1));
                }
                _ = sender.send(event);
            }
        });
        Ok(events)
    }
}
