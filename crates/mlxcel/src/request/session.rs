//! One answer, from the scheduler's tokens to streamed text.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use mlx_rs::memory;
use mlxcel_core::{Error, ErrorKind, ExpertCounts, Result, generate};
use mlxcel_text::grammar::Check;
use mlxcel_text::reply::Transcript;
use mlxcel_text::tokenizer::Detokenizer;

use super::canceller::Canceller;
use super::event::{Completion, Event};
use super::options::GenerateOptions;
use super::reply_plan::ReplyPlan;
use crate::{EncodedPrompt, FinishReason, ReplyPart, Token, Tokenizer};

type Decode = Box<dyn Fn(&[u32]) -> Result<String> + Send>;

/// The engine's end of an answer. It is made on the caller's thread, and runs on the engine's.
pub(crate) struct Session {
    listener: flume::Sender<Result<Event>>,
    canceller: Canceller,
    prompt: Arc<EncodedPrompt>,
    detokenizer: Detokenizer<Decode>,
    transcript: Transcript,
    check: Option<Arc<Check>>,
    /// The stop tokens, unless the request wants them in its text.
    hidden_stop_tokens: Arc<[u32]>,
    /// The tokenizer, if its special tokens are left out of the text.
    skipping: Option<Arc<Tokenizer>>,
    has_logprobs: bool,
    has_top_logprobs: bool,
    has_prompt_scores: bool,
    tokens: Vec<Token>,
    prompt_logprobs: Option<Vec<Option<f32>>>,
    prompt_scores: Option<Vec<Token>>,
    /// The prompt tokens that came from the prefix cache.
    cached: usize,
    /// The prompt tokens that are prefilled by now, the cached ones included.
    prefilled: usize,
    drafted: usize,
    accepted: usize,
    /// The model's counts when the answer began, and then those of the answer.
    experts: Option<ExpertCounts>,
    started: Instant,
    prefill_time: Duration,
}

impl Session {
    /// Also returns the caller's end: the channel of events, and the handle that cancels.
    pub fn new(
        prompt: &Arc<EncodedPrompt>,
        options: &GenerateOptions,
        plan: &ReplyPlan,
        tokenizer: &Arc<Tokenizer>,
    ) -> (Self, flume::Receiver<Result<Event>>, Canceller) {
        let (listener, events) = flume::unbounded();
        let canceller = Canceller::new();
        let decoder = tokenizer.clone();
        let decode: Decode = Box::new(move |ids| decoder.decode(ids));
        let session = Self {
            listener,
            canceller: canceller.clone(),
            prompt: prompt.clone(),
            detokenizer: Detokenizer::after(plan.lead_in.clone(), decode),
            transcript: Transcript::new(plan.format.as_ref(), options.for_stops()),
            check: plan.check.clone(),
            hidden_stop_tokens: if options.include_stop {
                [].into()
            } else {
                plan.stop_tokens.clone()
            },
            skipping: options.skip_special_tokens.then(|| tokenizer.clone()),
            has_logprobs: options.logprobs,
            has_top_logprobs: options.logprobs && options.top_logprobs > 0,
            has_prompt_scores: options.prompt_top_logprobs.is_some(),
            tokens: Vec::new(),
            prompt_logprobs: None,
            prompt_scores: None,
            cached: 0,
            prefilled: 0,
            drafted: 0,
            accepted: 0,
            experts: None,
            started: Instant::now(),
            prefill_time: Duration::ZERO,
        };
        (session, events, canceller)
    }

    /// Tells the caller that the scheduler has taken the request.
    pub fn begin(&mut self, experts: Option<ExpertCounts>) {
        (self.started, self.experts) = (Instant::now(), experts);
        self.send(Event::Accepted);
    }

    /// Takes the model's counts at the end of the answer.
    pub fn count_experts(&mut self, now: Option<ExpertCounts>) {
        self.experts = now.zip(self.experts).map(|(now, began)| now.since(began));
    }

    /// The tokens of the prompt, and of the answer so far.
    pub fn length(&self) -> usize {
        self.prompt.token_ids.len() + self.tokens.len()
    }

    pub fn is_cancelled(&self) -> bool {
        self.canceller.is_cancelled()
    }

    /// Passes on an event of the scheduler. Returns a reason if the event ends the answer, by
    /// completing a stop string or the only tool call that is allowed.
    pub fn take(&mut self, event: generate::Event) -> Result<Option<FinishReason>> {
        match event {
            generate::Event::Reused(count) => {
                self.cached = count;
                self.canceller.record_progress(count);
                self.started = Instant::now();
            }
            generate::Event::Prefilled(count) => {
                self.prefilled = count;
                self.canceller.record_progress(count);
                self.prefill_time = self.started.elapsed();
            }
            generate::Event::Verified { drafted, accepted } => {
                self.drafted += drafted;
                self.accepted += accepted;
            }
            generate::Event::Scored(scores) => {
                self.prompt_logprobs = Some(
                    [None].into_iter().chain(scores.iter().map(|token| token.logprob)).collect(),
                );
                self.prompt_scores = self.has_prompt_scores.then(|| scores.clone());
                self.send(Event::PromptScores(scores));
            }
            generate::Event::Token(token) => {
                let id = token.id;
                self.tokens.push(token.clone());
                self.send(Event::Token(token));
                if self.shows(id) {
                    let piece = self.detokenizer.push(id)?;
                    for event in Event::from_delta(self.transcript.push(id, &piece)) {
                        self.send(event);
                    }
                }
            }
            _ => {}
        }
        Ok(self.transcript.has_ended().then_some(FinishReason::Stop))
    }

    /// Ends the answer, with its completion or with an error.
    pub fn close(mut self, outcome: Result<FinishReason>) {
        let completion = outcome.and_then(|reason| self.complete(reason));
        conclude(completion, self.check, self.listener);
    }

    fn complete(&mut self, reason: FinishReason) -> Result<Completion> {
        let decode_time = self.started.elapsed().saturating_sub(self.prefill_time);
        let rest = self.detokenizer.unshown()?;
        for event in Event::from_delta(self.transcript.finish(&rest, reason != FinishReason::Stop))
        {
            self.send(event);
        }
        let tokens = &self.tokens;
        Ok(Completion {
            text: self.transcript.text().into(),
            parts: std::mem::take(&mut self.transcript.parts),
            prompt_token_ids: self.prompt.token_ids.clone(),
            token_ids: tokens.iter().map(|token| token.id).collect(),
            finish_reason: if self.transcript.has_ended() { FinishReason::Stop } else { reason },
            stop_string: self.transcript.stop_string().map(String::from),
            reasoning_tokens: self.transcript.reasoning_tokens,
            logprobs: self
                .has_logprobs
                .then(|| tokens.iter().filter_map(|token| token.logprob).collect()),
            prompt_logprobs: self.prompt_logprobs.take(),
            prompt_scores: self.prompt_scores.take(),
            top_logprobs: self
                .has_top_logprobs
                .then(|| tokens.iter().map(|token| token.top_logprobs.clone()).collect()),
            cached_tokens: self.cached,
            draft_tokens: self.drafted,
            accepted_draft_tokens: self.accepted,
            expert_hits: self.experts.map(|counts| counts.hits),
            expert_misses: self.experts.map(|counts| counts.misses),
            prefill_tps: rate(self.prefilled.saturating_sub(self.cached), self.prefill_time),
            decode_tps: rate(tokens.len().saturating_sub(1), decode_time),
            peak_memory_bytes: memory::peak_memory()? as u64,
        })
    }

    /// Whether the token's text is a part of the answer.
    fn shows(&self, id: u32) -> bool {
        let is_special =
            self.skipping.as_ref().is_some_and(|tokenizer| tokenizer.vocabulary().is_special(id));
        let is_skipped = is_special && !self.transcript.is_marker(id);
        !is_skipped && !self.hidden_stop_tokens.contains(&id)
    }

    /// Sending fails only if the answer was dropped, which also cancels it.
    fn send(&self, event: Event) {
        _ = self.listener.send(Ok(event));
    }
}

/// Sends an answer's last event, which is an error if the answer fails its schema's `check`. A check
/// may take long, so it runs on a thread of its own.
fn conclude(
    outcome: Result<Completion>,
    check: Option<Arc<Check>>,
    listener: flume::Sender<Result<Event>>,
) {
    let Some((check, json)) =
        check.and_then(|check| Some((check, json_in(outcome.as_ref().ok()?)?)))
    else {
        _ = listener.send(outcome.map(Event::Done));
        return;
    };
    let checked_listener = listener.clone();
    let send_checked =
        move || _ = checked_listener.send(check.run(json).and(outcome).map(Event::Done));
    if let Err(error) = thread::Builder::new().name("mlxcel-check".into()).spawn(send_checked) {
        let message = format!("cannot check the answer against its schema: {error}");
        _ = listener.send(Err(Error::new(ErrorKind::Backend, message)));
    }
}

/// The answer's JSON text. `None` if the answer was cancelled, or calls a tool instead.
fn json_in(completion: &Completion) -> Option<String> {
    let text_of = |part: &ReplyPart| match part {
        ReplyPart::Text(text) => Some(text.clone()),
        ReplyPart::Reasoning(_) => Some(String::new()),
        _ => None,
    };
    match &completion.parts[..] {
        _ if completion.finish_reason == FinishReason::Cancelled => None,
        [] => Some(completion.text.clone()),
        parts => parts.iter().map(text_of).collect(),
    }
}

/// Tokens a second. No tokens give a rate of 0, even in no time.
pub(crate) fn rate(count: usize, time: Duration) -> f64 {
    if count == 0 { 0.0 } else { count as f64 / time.as_secs_f64() }
}
