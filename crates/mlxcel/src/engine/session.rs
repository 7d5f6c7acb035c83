//! One answer, from the scheduler's tokens to streamed text.

use std::sync::Arc;
use std::time::{Duration, Instant};

use mlx_rs::memory;
use mlxcel_core::{Result, generate};
use mlxcel_text::grammar::Check;
use mlxcel_text::reply::Transcript;
use mlxcel_text::tokenizer::Detokenizer;

use super::submission::Submission;
use crate::request::{Rules, conclude};
use crate::{Canceller, Completion, EncodedPrompt, Event, FinishReason, Token, Tokenizer};

type Decode = Box<dyn Fn(&[u32]) -> Result<String>>;

pub(super) struct Session {
    listener: flume::Sender<Result<Event>>,
    canceller: Canceller,
    prompt: Arc<EncodedPrompt>,
    options: Arc<generate::Options>,
    detokenizer: Detokenizer<Decode>,
    transcript: Transcript,
    check: Option<Arc<Check>>,
    includes_stop: bool,
    /// The tokenizer, if its special tokens are left out of the text.
    skipping: Option<Arc<Tokenizer>>,
    tokens: Vec<Token>,
    prompt_logprobs: Option<Vec<Option<f32>>>,
    prompt_scores: Option<Vec<Token>>,
    /// Prompt tokens that were cached, and those that are read by now.
    cached: usize,
    prefilled: usize,
    /// Guesses that were made, and those that were kept.
    drafted: usize,
    accepted: usize,
    started: Instant,
    prefill_time: Duration,
}

impl Session {
    pub fn new(submission: &Submission, sample: usize) -> Self {
        let (listener, canceller) = submission.listeners[sample].clone();
        let tokenizer = submission.tokenizer.clone();
        let decode: Decode = Box::new(move |ids| tokenizer.decode(ids));
        let session = Self {
            listener,
            canceller,
            prompt: submission.prompt.clone(),
            options: submission.resolved.clone(),
            detokenizer: Detokenizer::after(submission.lead_in.clone(), decode),
            transcript: Transcript::new(
                submission.reading.as_ref(),
                submission.options.for_stops(),
            ),
            check: submission.rules.as_ref().and_then(Rules::check),
            includes_stop: submission.options.include_stop,
            skipping: submission.options.skip_special_tokens.then(|| submission.tokenizer.clone()),
            tokens: Vec::new(),
            prompt_logprobs: None,
            prompt_scores: None,
            cached: 0,
            prefilled: 0,
            drafted: 0,
            accepted: 0,
            started: Instant::now(),
            prefill_time: Duration::ZERO,
        };
        session.send(Event::Accepted);
        session
    }

    pub fn is_cancelled(&self) -> bool {
        self.canceller.is_cancelled()
    }

    /// Returns a reason if `event` ends the answer by completing a stop string, or its only call.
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
                self.prompt_scores = self.options.prompt_top_logprobs.map(|_| scores.clone());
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
        let has_logprobs = self.options.logprobs;
        Ok(Completion {
            text: self.transcript.text().into(),
            parts: std::mem::take(&mut self.transcript.parts),
            prompt_token_ids: self.prompt.token_ids.clone(),
            token_ids: tokens.iter().map(|token| token.id).collect(),
            finish_reason: if self.transcript.has_ended() { FinishReason::Stop } else { reason },
            stop_string: self.transcript.stop_string().map(String::from),
            reasoning_tokens: self.transcript.reasoning_tokens,
            logprobs: has_logprobs
                .then(|| tokens.iter().filter_map(|token| token.logprob).collect()),
            prompt_logprobs: self.prompt_logprobs.take(),
            prompt_scores: self.prompt_scores.take(),
            top_logprobs: (has_logprobs && self.options.top_logprobs > 0)
                .then(|| tokens.iter().map(|token| token.top_logprobs.clone()).collect()),
            cached_tokens: self.cached,
            draft_tokens: self.drafted,
            accepted_draft_tokens: self.accepted,
            prefill_tps: rate(self.prefilled.saturating_sub(self.cached), self.prefill_time),
            decode_tps: rate(tokens.len().saturating_sub(1), decode_time),
            peak_memory_bytes: memory::peak_memory()? as u64,
        })
    }

    fn shows(&self, id: u32) -> bool {
        let is_special =
            self.skipping.as_ref().is_some_and(|tokenizer| tokenizer.vocabulary().is_special(id));
        let is_skipped = is_special && !self.transcript.is_marker(id);
        !is_skipped && (self.includes_stop || !self.options.stop_tokens.contains(&id))
    }

    /// Sending fails only if the answer was dropped, which also cancels it.
    fn send(&self, event: Event) {
        _ = self.listener.send(Ok(event));
    }
}

/// `count` things in `time`, a second. Nothing in no time is a rate of zero.
pub(crate) fn rate(count: usize, time: Duration) -> f64 {
    if count == 0 { 0.0 } else { count as f64 / time.as_secs_f64() }
}
