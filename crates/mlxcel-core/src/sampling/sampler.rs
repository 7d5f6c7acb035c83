//! One sequence's side of sampling, which lives on the host and holds nothing a vocabulary wide.

use std::collections::{BTreeMap, HashMap};

use super::{LogprobsMode, Sampling};
use crate::backend::Filter;

/// A token's draw depends on the seed and on its place in the output, and on nothing before it.
pub(crate) struct Sampler {
    settings: Sampling,
    seed: u64,
    prompt_len: usize,
    /// How often each of the first `counted` tokens is in the output. Those of the prompt have 0.
    counts: HashMap<u32, u32>,
    counted: usize,
}

/// How one row of logits becomes a token.
pub(crate) struct Choice {
    /// `None` takes the likeliest.
    pub(super) temperature: Option<f32>,
    pub(super) filter: Filter,
    pub(super) min_p: f32,
    pub(super) logprobs_mode: LogprobsMode,
    pub(super) key: u64,
    pub(super) edits: BTreeMap<u32, Edit>,
    /// For each token, whether it may be chosen.
    pub allowed: Option<Vec<bool>>,
}

/// What happens to one token's logit, in this order.
#[derive(Clone, Copy)]
pub(super) struct Edit {
    pub bias: f32,
    pub repetition_penalty: f32,
    pub deduction: f32,
}

impl Default for Edit {
    fn default() -> Self {
        Self { bias: 0.0, repetition_penalty: 1.0, deduction: 0.0 }
    }
}

impl Choice {
    pub fn add_bias(&mut self, token: u32, bias: f32) {
        self.edits.entry(token).or_default().bias += bias;
    }
}

impl Sampler {
    pub fn new(settings: &Sampling, prompt_len: usize) -> Self {
        Self {
            settings: settings.clone(),
            seed: settings.seed.unwrap_or_else(|| fastrand::u64(..)),
            prompt_len,
            counts: HashMap::new(),
            counted: 0,
        }
    }

    /// How to choose the token after `tokens`, which only ever grow, and then `guesses`.
    pub fn choice(&mut self, tokens: &[u32], guesses: &[u32]) -> Choice {
        let is_greedy = self.settings.temperature < f32::MIN_POSITIVE;
        // Filters cannot change the likeliest token, and must not change its score in a batch.
        let unfiltered = Sampling::default();
        let Sampling { top_k, top_p, min_p, .. } =
            *if is_greedy { &unfiltered } else { &self.settings };
        let place = tokens.len() - self.prompt_len + guesses.len();
        let mut choice = Choice {
            temperature: (!is_greedy).then_some(self.settings.temperature),
            filter: Filter { top_k, top_p },
            min_p,
            logprobs_mode: self.settings.logprobs_mode,
            key: scramble(scramble(self.seed).wrapping_add(place as u64)),
            edits: self.penalties(tokens, guesses),
            allowed: None,
        };
        for &(token, bias) in &self.settings.logit_bias {
            choice.add_bias(token, bias);
        }
        choice
    }

    fn penalties(&mut self, tokens: &[u32], guesses: &[u32]) -> BTreeMap<u32, Edit> {
        if !self.settings.penalises() {
            return BTreeMap::new();
        }
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } =
            self.settings;
        let first = if repetition_penalty == 1.0 { self.prompt_len } else { 0 };
        for (place, &token) in tokens.iter().enumerate().skip(first.max(self.counted)) {
            *self.counts.entry(token).or_default() += u32::from(place >= self.prompt_len);
        }
        self.counted = tokens.len();
        let mut counts = self.counts.clone();
        for &guess in guesses {
            *counts.entry(guess).or_default() += 1;
        }
        let edit = |count: u32| {
            let deduction =
                if count > 0 { presence_penalty + count as f32 * frequency_penalty } else { 0.0 };
            Edit { bias: 0.0, repetition_penalty, deduction }
        };
        counts.into_iter().map(|(token, count)| (token, edit(count))).collect()
    }
}

/// Neighbouring numbers give unrelated ones.
fn scramble(number: u64) -> u64 {
    fastrand::Rng::with_seed(number).u64(..)
}
