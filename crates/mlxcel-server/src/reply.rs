//! Starts a request's answers, and sends them whole or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::http::StatusCode;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use mlxcel::{Answer, Completion, Event, Prompt};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use crate::choice::Choice;
use crate::error::{ApiError, Result};
use crate::fields::Common;
use crate::stamps::{now, random_id};
use crate::state::Server;

/// A request's answers. A client that hangs up drops this, which stops them.
struct Reply<C> {
    server: Arc<Server>,
    /// `None` after an error.
    events: Option<BoxStream<'static, (usize, mlxcel::Result<Event>)>>,
    choices: Vec<(C, Option<Completion>)>,
    samples: usize,
    /// `None` after the first token.
    arrived: Option<Instant>,
    envelope: Value,
    _places: OwnedSemaphorePermit,
}

pub(crate) async fn respond<C: Choice>(
    server: Arc<Server>,
    prompts: Vec<Prompt>,
    request: Common,
    choice: impl Fn(&Answer) -> C,
) -> Result<Response> {
    let Common { options, samples, stream, include_usage } = request;
    let arrived = Instant::now();
    let places = reserve(&server, prompts.len().saturating_mul(samples))?;
    let model = server.model.clone();
    // Templates, tokenizers and images take too long for an async thread.
    let start = move || {
        let answers: mlxcel::Result<Vec<_>> =
            prompts.into_iter().map(|prompt| model.sample(prompt, samples, &options)).collect();
        // The places stay taken while this runs, even if the client has hung up.
        (answers, places)
    };
    let (answers, places) = tokio::task::spawn_blocking(start)
        .await
        .map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;

    let mut choices = Vec::new();
    let mut streams = Vec::new();
    for (index, answer) in answers?.into_iter().flatten().enumerate() {
        choices.push((choice(&answer), None));
        let mut events = answer.into_stream();
        // The status line must wait for the model to accept or refuse.
        let first = events.next().await.transpose()?.map(Ok);
        streams.push(stream::iter(first).chain(events).map(move |event| (index, event)));
    }
    let envelope = json!({
        "id": format!("{}-{}", C::ID_PREFIX, random_id(24)), "object": C::OBJECTS[usize::from(stream)],
        "created": now(), "model": server.settings.name,
    });
    let events = Some(stream::select_all(streams).boxed());
    let reply = Reply {
        server,
        events,
        choices,
        samples,
        arrived: Some(arrived),
        envelope,
        _places: places,
    };
    if stream { Ok(reply.stream(include_usage)) } else { reply.whole().await }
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
    let full = |_| {
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again shortly")
            .with_code("rate_limit_exceeded")
    };
    server.places.clone().try_acquire_many_owned(sequences as u32).map_err(full)
}

impl<C: Choice> Reply<C> {
    /// The entries of `choices` that the next event gives, or `None` after the last.
    async fn advance(&mut self) -> Option<Result<Vec<Value>>> {
        let (index, event) = match self.events.as_mut()?.next().await? {
            (index, Ok(event)) => (index, event),
            (_, Err(error)) => {
                self.events = None;
                return Some(Err(error.into()));
            }
        };
        let (choice, outcome) = &mut self.choices[index];
        let metrics = &self.server.metrics;
        let entries =
            choice.take(&event).into_iter().map(|entry| with_index(entry, index)).collect();
        match event {
            Event::Token(_) => {
                metrics.generated_tokens.inc();
                if let Some(arrived) = self.arrived.take() {
                    metrics.first_token.observe(arrived.elapsed().as_secs_f64());
                }
            }
            Event::Done(completion) => {
                if index % self.samples == 0 {
                    metrics.prompt_tokens.inc_by(completion.prompt_token_ids.len() as u64);
                    metrics.cached_tokens.inc_by(completion.cached_tokens as u64);
                }
                *outcome = Some(completion);
            }
            _ => {}
        }
        Some(Ok(entries))
    }

    async fn whole(mut self) -> Result<Response> {
        while self.advance().await.transpose()?.is_some() {}
        let usage = self.usage();
        let entries = self.choices.drain(..).enumerate();
        let entries = entries
            .filter_map(|(index, (choice, completion))| {
                Some(with_index(choice.whole(&completion?), index))
            })
            .collect();
        Ok(Json(self.wrap(entries, Some(usage))).into_response())
    }

    /// The chunks that the next event gives, and the reply again unless they are its last.
    async fn next_chunks(mut self, include_usage: bool) -> (Vec<Value>, Option<Self>) {
        match self.advance().await {
            Some(Ok(entries)) => {
                let wrap = |entry| self.wrap(vec![entry], include_usage.then_some(Value::Null));
                (entries.into_iter().map(wrap).collect(), Some(self))
            }
            Some(Err(error)) => (vec![error.body()], None),
            None if include_usage => (vec![self.wrap(Vec::new(), Some(self.usage()))], None),
            None => (Vec::new(), None),
        }
    }

    fn stream(self, include_usage: bool) -> Response {
        let chunks = stream::unfold(Some(self), move |reply| async move {
            let (chunks, rest) = reply?.next_chunks(include_usage).await;
            Some((stream::iter(chunks), rest))
        });
        let lines = chunks
            .flatten()
            .map(|chunk| chunk.to_string())
            .chain(stream::iter(["[DONE]".to_owned()]));
        Sse::new(lines.map(|line| Ok::<_, Infallible>(sse::Event::default().data(line))))
            .keep_alive(KeepAlive::default())
            .into_response()
    }

    fn wrap(&self, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let mut body = self.envelope.clone();
        body["choices"] = choices.into();
        if let Some(usage) = usage {
            body["usage"] = usage;
        }
        body
    }

    /// A prompt counts once, however many samples it has.
    fn usage(&self) -> Value {
        let total = |step: usize, count: fn(&Completion) -> usize| -> usize {
            self.choices
                .iter()
                .step_by(step)
                .flat_map(|(_, completion)| completion)
                .map(count)
                .sum()
        };
        let prompt = total(self.samples, |done| done.prompt_token_ids.len());
        let generated = total(1, |done| done.token_ids.len());
        json!({
            "prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": total(self.samples, |done| done.cached_tokens)},
        })
    }
}

fn with_index(mut entry: Value, index: usize) -> Value {
    entry["index"] = index.into();
    entry
}
