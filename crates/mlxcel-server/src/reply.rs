//! Sends a request's answers, whole or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use mlxcel::{Answer, Event, Prompt};
use serde::Serialize;
use serde_json::{Value, json};

use crate::choice::{Choice, Written, finish_reason, write};
use crate::error::Result;
use crate::fields::Common;
use crate::log::LogLine;
use crate::models::Lease;
use crate::stamps::{now, random_id};
use crate::start::{Events, start};
use crate::state::Server;

/// A request's answers. A client that hangs up drops this, which stops them.
struct Reply<C> {
    server: Arc<Server>,
    events: Events,
    /// Each with its finish reason, once it has one.
    choices: Vec<(C, Option<&'static str>)>,
    samples: usize,
    /// `None` after the first token.
    arrived: Option<Instant>,
    id: String,
    object: &'static str,
    created: u64,
    tally: Tally,
    lease: Lease,
}

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: Vec<Written>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

/// A prompt counts once, however many samples it has.
struct Tally {
    prompt: usize,
    cached: usize,
    generated: usize,
    accepted_guesses: usize,
    rejected_guesses: usize,
    /// For the log.
    ending: &'static str,
    log_line: Option<Arc<LogLine>>,
}

impl Tally {
    fn usage(&self) -> Value {
        let mut usage = json!({
            "prompt_tokens": self.prompt, "completion_tokens": self.generated,
            "total_tokens": self.prompt + self.generated,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        });
        if self.accepted_guesses + self.rejected_guesses > 0 {
            usage["completion_tokens_details"] = json!({
                "accepted_prediction_tokens": self.accepted_guesses,
                "rejected_prediction_tokens": self.rejected_guesses,
            });
        }
        usage
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        let Self { prompt, cached, generated, ending, log_line, .. } = self;
        if let Some(line) = log_line {
            line.conclude(format!(
                "{prompt} prompt tokens ({cached} cached), {generated} generated, {ending}"
            ));
        }
    }
}

pub(crate) async fn respond<C: Choice>(
    server: Arc<Server>,
    lease: Lease,
    prompts: Vec<Prompt>,
    request: Common,
    choice: impl Fn(usize, &Answer) -> C,
) -> Result<Response> {
    let Common { options, samples, stream, include_usage, body_share, log_line } = request;
    let arrived = Instant::now();
    let started = start(&server, &lease, prompts, samples, options, body_share).await?;
    let answers = started.answers.iter();
    let prompt = answers.clone().step_by(samples).map(|first| first.prompt().token_ids.len()).sum();
    let reply = Reply {
        choices: answers.enumerate().map(|(index, answer)| (choice(index, answer), None)).collect(),
        events: started.into_events().await?,
        server,
        lease,
        samples,
        arrived: Some(arrived),
        id: format!("{}-{}", C::ID_PREFIX, random_id(24)),
        object: C::OBJECTS[usize::from(stream)],
        created: now(),
        tally: Tally {
            prompt,
            cached: 0,
            generated: 0,
            accepted_guesses: 0,
            rejected_guesses: 0,
            ending: "the client left",
            log_line,
        },
    };
    if stream { Ok(reply.stream(include_usage)) } else { reply.whole().await }
}

impl<C: Choice> Reply<C> {
    /// The entries of `choices` that the next event gives, or `None` after the last.
    async fn advance(&mut self) -> Option<Result<Vec<Written>>> {
        let (index, event) = match self.events.recv().await {
            Some((index, Ok(event))) => (index, event),
            Some((_, Err(error))) => {
                self.tally.ending = "failed";
                return Some(Err(error.into()));
            }
            None => {
                self.tally.ending = "finished";
                return None;
            }
        };
        let (choice, reason) = &mut self.choices[index];
        let metrics = &self.server.metrics;
        let entries = choice.take(&event);
        match event {
            Event::Token(_) => {
                self.tally.generated += 1;
                metrics.generated_tokens.inc();
                if let Some(arrived) = self.arrived.take() {
                    metrics.first_token.observe(arrived.elapsed().as_secs_f64());
                }
            }
            Event::Done(completion) => {
                self.tally.accepted_guesses += completion.accepted_draft_tokens;
                self.tally.rejected_guesses +=
                    completion.draft_tokens - completion.accepted_draft_tokens;
                metrics.draft_tokens.inc_by(completion.draft_tokens as u64);
                metrics.accepted_draft_tokens.inc_by(completion.accepted_draft_tokens as u64);
                if index % self.samples == 0 {
                    self.tally.cached += completion.cached_tokens;
                    metrics.prompt_tokens.inc_by(completion.prompt_token_ids.len() as u64);
                    metrics.cached_tokens.inc_by(completion.cached_tokens as u64);
                }
                *reason = Some(finish_reason(&completion));
            }
            _ => {}
        }
        Some(Ok(entries))
    }

    async fn whole(mut self) -> Result<Response> {
        while self.advance().await.transpose()?.is_some() {}
        let finished = self.choices.drain(..);
        let entries = finished.filter_map(|(choice, reason)| Some(choice.whole(reason?))).collect();
        Ok(Json(self.wrap(entries, Some(self.tally.usage()))).into_response())
    }

    /// The chunks that the next event gives, and the reply again unless they are its last.
    async fn next_chunks(mut self, include_usage: bool) -> (Vec<Written>, Option<Self>) {
        match self.advance().await {
            Some(Ok(entries)) => {
                let usage = include_usage.then_some(Value::Null);
                let wrap = |entry| write(&self.wrap(vec![entry], usage.clone()));
                (entries.into_iter().map(wrap).collect(), Some(self))
            }
            Some(Err(error)) => (vec![write(&error.body())], None),
            None if include_usage => {
                (vec![write(&self.wrap(Vec::new(), Some(self.tally.usage())))], None)
            }
            None => (Vec::new(), None),
        }
    }

    fn stream(self, include_usage: bool) -> Response {
        let chunks = stream::unfold(Some(self), move |reply| async move {
            let (chunks, rest) = reply?.next_chunks(include_usage).await;
            Some((stream::iter(chunks), rest))
        });
        let event = |data: &str| Ok::<_, Infallible>(sse::Event::default().data(data));
        let events = chunks.flatten().map(move |chunk| event(chunk.get()));
        Sse::new(events.chain(stream::iter([event("[DONE]")])))
            .keep_alive(KeepAlive::default())
            .into_response()
    }

    fn wrap(&self, choices: Vec<Written>, usage: Option<Value>) -> Envelope<'_> {
        let model = self.lease.name();
        Envelope { id: &self.id, object: self.object, created: self.created, model, choices, usage }
    }
}
