//! One answer, from the prompt's tokens to streamed text.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Instant;

use mlx_rs::memory;
use mlxcel_core::Result;
use mlxcel_core::generate::{Event, Generation};

use super::{Worker, rate};
use crate::answer::Update;
use crate::detokenizer::Detokenizer;
use crate::stop::StopStrings;
use crate::{Canceller, Completion, FinishReason, GenerateOptions, Tokenizer};

pub(crate) struct Request {
    pub prompt: Vec<u32>,
    pub options: GenerateOptions,
    pub tokenizer: Arc<Tokenizer>,
    pub canceller: Canceller,
    pub updates: Sender<Update>,
}

impl Request {
    pub fn answer(self, worker: &mut Worker) {
        // Sending fails only if the answer was dropped, which also cancels it.
        _ = self.updates.send(Update::Done(self.run(worker)));
    }

    fn run(&self, worker: &mut Worker) -> Result<Completion> {
        let mut options = worker.options(self.options.prefill_step_size);
        options.max_tokens = self.options.max_tokens;
        options.sampling = self.options.sampling.clone();
        options.logprobs = self.options.logprobs;
        options.prompt_logprobs = self.options.prompt_logprobs;
        if !self.options.ignore_eos {
            options.stop_tokens = self.tokenizer.end_tokens().to_vec();
        }
        let mut stops = StopStrings::new(&self.options.stop)?;
        let mut detokenizer = Detokenizer::new(|ids: &[u32]| self.tokenizer.decode(ids));
        let mut generation =
            Generation::new(worker.model.as_ref(), &mut worker.cache, &self.prompt, &options)?;

        let (mut text, mut tokens) = (String::new(), Vec::new());
        let mut show = |piece: String| {
            if !piece.is_empty() {
                text += &piece;
                _ = self.updates.send(Update::Text(piece));
            }
        };
        memory::reset_peak_memory()?;
        let (started, cached_tokens) = (Instant::now(), generation.cached_tokens());
        let (mut prefilled, mut prefill_time) = (cached_tokens, started.elapsed());
        while !stops.found() && !self.canceller.is_cancelled() {
            match generation.next().transpose()? {
                Some(Event::Prefilled(count)) => {
                    (prefilled, prefill_time) = (count, started.elapsed())
                }
                Some(Event::Token(token)) => {
                    tokens.push(token);
                    if !options.stop_tokens.contains(&token.id) {
                        show(stops.push(&detokenizer.push(token.id)?));
                    }
                }
                _ => break,
            }
        }
        let decode_time = started.elapsed() - prefill_time;
        show(stops.push(&detokenizer.unshown()?) + &stops.flush());

        Ok(Completion {
            text,
            prompt_token_ids: self.prompt.clone(),
            token_ids: tokens.iter().map(|token| token.id).collect(),
            finish_reason: if stops.found() {
                FinishReason::Stop
            } else {
                generation.finish_reason().unwrap_or(FinishReason::Cancelled)
            },
            logprobs: options
                .logprobs
                .then(|| tokens.iter().filter_map(|token| token.logprob).collect()),
            prompt_logprobs: generation
                .prompt_logprobs()
                .map(|scores| [None].into_iter().chain(scores.iter().copied().map(Some)).collect()),
            cached_tokens,
            prefill_tps: rate(prefilled - cached_tokens, prefill_time),
            decode_tps: rate(tokens.len().saturating_sub(1), decode_time),
            peak_memory_bytes: memory::peak_memory()? as u64,
        })
    }
}
