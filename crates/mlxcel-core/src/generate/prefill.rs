//! Reads a prompt a chunk at a time, computing logits only where someone will read them.

use mlx_rs::Array;

use super::Options;
use crate::kernels::Kernels;
use crate::model::wanted_hidden_states;
use crate::ops::{narrow, token_row};
use crate::{Cache, Error, LanguageModel, Layout, Result, SequenceId};

/// Rows that go through the head at once when a prompt is scored.
const SCORED_ROWS: usize = 64;

pub(super) struct Prefill {
    step_size: usize,
    kernels: &'static dyn Kernels,
    /// The log-probabilities of the prompt's tokens from the second on, if they are wanted.
    scores: Option<Vec<f32>>,
}

impl Prefill {
    pub fn new(options: &Options, scored: bool) -> Result<Self> {
        let (step_size, kernels) = (options.prefill_step_size, options.kernels.kernels());
        if step_size == 0 {
            return Err(Error::input("the prefill step size is 0, but must be at least 1"));
        }
        Ok(Self { step_size, kernels, scores: scored.then(Vec::new) })
    }

    pub fn scores(&self) -> Option<&[f32]> {
        self.scores.as_deref()
    }

    /// Cuts a cached sequence back to what it shares with `prompt`, and returns that length.
    pub fn reuse(
        &self,
        cache: &mut Cache,
        id: SequenceId,
        prompt: &[u32],
        layout: &Layout,
    ) -> usize {
        let sequence = cache.sequence(id);
        // The last token is always read, since its logits were not kept.
        let shared = sequence
            .tokens
            .iter()
            .zip(&prompt[..prompt.len() - 1])
            .take_while(|(a, b)| a == b)
            .count();
        let same_table =
            layout.rope_switch().is_none_or(|limit| sequence.long_rope == (prompt.len() > limit));
        if self.scores.is_some() || !same_table || !sequence.rewind(shared) {
            cache.remove(id);
        }
        cache.len(id)
    }

    /// Reads the next chunk of `prompt`. The last one returns the logits of the next token; for
    /// the others no head runs, and the caller evaluates only the cache.
    pub fn read_chunk(
        &mut self,
        model: &dyn LanguageModel,
        cache: &mut Cache,
        id: SequenceId,
        prompt: &[u32],
    ) -> Result<Option<Array>> {
        let start = cache.len(id);
        // Scoring reads every row but the last, which then makes a chunk of its own.
        let stop =
            if self.scores.is_some() { (prompt.len() - 1).max(start + 1) } else { prompt.len() };
        let end = stop.min(start.saturating_add(self.step_size));
        let (ids, length) = (token_row(&prompt[start..end]), end - start);
        cache.expect_len(id, prompt.len());
        cache.sequence(id).tokens.extend(&prompt[start..end]);
        if end == prompt.len() {
            return model.forward_last_logits(&ids, cache, length - 1).map(Some);
        }
        let embeddings = model.embed(&ids)?;
        let first_wanted = if self.scores.is_some() { 0 } else { length - 1 };
        let hidden = wanted_hidden_states(
            model,
            &embeddings,
            &mut cache.step(id, &embeddings, first_wanted..length)?,
        )?;
        if let Some(scores) = &mut self.scores {
            for (slice, targets) in prompt[start + 1..=end].chunks(SCORED_ROWS).enumerate() {
                let (first, count) = ((slice * SCORED_ROWS) as i32, targets.len() as i32);
                let logits = model.head(&narrow(&hidden, 1, first..first + count)?)?;
                scores.extend(
                    self.kernels
                        .logprobs_of(&logits, &Array::from_slice(targets, &[1, count, 1]))?
                        .to_vec_exact::<f32>()?,
                );
            }
        }
        Ok(None)
    }
}
